"""The model that turns counts into times."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from numbers import Real

from surgery.analysis.planning.costs import Estimate, RankCost

# A smaller figure is a mistake, such as gigabytes given for bytes.
_LEAST = 1e5
_UNITS = {"memory": "bytes, as in 80e9", "speed": "FLOP/s, as in 400e12", "bandwidth": "bytes/s, as in 50e9"}


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One device of a cluster, and its link to the others.

    Args:
        memory: The bytes that tensors and the kernels' workspace may take.
        speed: The FLOP/s that it sustains in the model's dtype.
        bandwidth: The bytes a second that it can send, and at the same time receive.
        latency: The seconds that each message adds.
    """

    memory: float
    speed: float
    bandwidth: float
    latency: float = 5e-6

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"{name} must be a number, not {value!r}")
            if name in _UNITS and not _LEAST <= float(value) < math.inf:
                raise ValueError(f"{name} is in {_UNITS[name]}; it can't be {value}")
            object.__setattr__(self, name, float(value))
        if not 0 <= self.latency < 1:
            raise ValueError(f"latency is in seconds, as in 5e-6; it can't be {self.latency}")

    def estimate(self, ranks: Sequence[RankCost]) -> Estimate:
        """A rank computes and communicates in turn, and the job is as slow as its slowest rank."""
        fits = all(rank.peak_bytes <= self.memory for rank in ranks)
        estimates = (Estimate(rank.flops / self.speed, self._link_seconds(rank), fits) for rank in ranks)
        return max(estimates, key=lambda estimate: estimate.seconds)

    def _link_seconds(self, rank: RankCost) -> float:
        return max(
            rank.bytes_sent / self.bandwidth + rank.messages_sent * self.latency,
            rank.bytes_received / self.bandwidth + rank.messages_received * self.latency,
        )
