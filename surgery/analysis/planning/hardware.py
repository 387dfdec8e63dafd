"""The model that turns counts into times."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from numbers import Real

from surgery.analysis.planning.costs import Estimate, RankCost

# A smaller figure is a mistake, such as gigabytes given for bytes.
_LEAST = 1e5
_UNITS = {"memory": "bytes, as in 80e9", "speed": "FLOP/s, as in 400e12", "bandwidth": "bytes/s, as in 50e9"}
_TIMES = {"latency": "5e-6", "call_time": "15e-6", "collective_time": "50e-6"}
# A call on a sharded tensor goes through a subclass, and then makes the plain call.
_SHARDED_CALL = 2


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One device of a cluster, and its link to the others.

    Args:
        memory: The bytes that tensors and the kernels' workspace may take.
        speed: The FLOP/s that it sustains in the model's dtype.
        bandwidth: The bytes a second that it can send, and at the same time receive.
        latency: The seconds that each message adds.
        call_time: The seconds that the host takes for one torch call, with the model's Python around it.
        collective_time: The seconds that the host takes to start a collective, a send or a receive.
        communicator_memory: The bytes of device memory that each process group takes. The default is HCCL's.
    """

    memory: float
    speed: float
    bandwidth: float
    latency: float = 5e-6
    call_time: float = 15e-6
    collective_time: float = 50e-6
    communicator_memory: float = 400e6

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"{name} must be a number, not {value!r}")
            if name in _UNITS and not _LEAST <= float(value) < math.inf:
                raise ValueError(f"{name} is in {_UNITS[name]}; it can't be {value}")
            if name in _TIMES and not 0 <= float(value) < 1:
                raise ValueError(f"{name} is in seconds, as in {_TIMES[name]}; it can't be {value}")
            object.__setattr__(self, name, float(value))
        if (size := self.communicator_memory) and not _LEAST <= size < math.inf:
            raise ValueError(f"communicator_memory is in bytes, as in 400e6, or 0; it can't be {size:g}")

    def estimate(self, ranks: Sequence[RankCost]) -> Estimate:
        """A rank computes and waits for its link in turn, and the job is as slow as its slowest rank."""
        fits = all(with_communicators(rank, self).peak_bytes <= self.memory for rank in ranks)
        estimates = [
            Estimate(rank.flops / self.speed, self._link_seconds(rank), fits, self._host_seconds(rank))
            for rank in ranks
        ]
        busiest = max(estimates, key=lambda estimate: estimate.busy_seconds)
        end = max(estimate.busy_seconds + rank.bubble_seconds for estimate, rank in zip(estimates, ranks))
        return replace(busiest, bubble_seconds=end - busiest.busy_seconds)

    def transfer_seconds(self, nbytes: int, messages: int) -> float:
        return nbytes / self.bandwidth + messages * self.latency

    def _host_seconds(self, rank: RankCost) -> float:
        calls = rank.torch_calls + (_SHARDED_CALL - 1) * rank.sharded_calls
        return calls * self.call_time + rank.collectives * self.collective_time

    def _link_seconds(self, rank: RankCost) -> float:
        if rank.exposed_seconds is not None:
            return rank.exposed_seconds
        return max(
            self.transfer_seconds(rank.bytes_sent, rank.messages_sent),
            self.transfer_seconds(rank.bytes_received, rank.messages_received),
        )


def with_communicators(rank: RankCost, hardware: Hardware | None) -> RankCost:
    """``rank`` with the memory that its process groups take on ``hardware``."""
    each = hardware.communicator_memory if hardware else 0
    return replace(rank, communicator_bytes=round(rank.communicators * each))
