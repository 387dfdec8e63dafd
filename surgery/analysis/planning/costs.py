"""The figures of a plan. ``RankCost`` is counted, and ``Estimate`` is modelled."""

from collections import Counter
from dataclasses import dataclass

from surgery.analysis.text import counted


@dataclass(frozen=True)
class RankCost:
    """What one rank computes, holds and sends in one call."""

    rank: int
    flops: int
    weight_bytes: int
    #: The most that all other tensors take at once, inputs and results included.
    peak_activation_bytes: int
    bytes_sent: int
    messages_sent: int
    bytes_received: int
    messages_received: int
    #: (Module path, operation) -> how often the rank gathers for lack of a rule.
    gathers: Counter[tuple[str, str]]

    @property
    def peak_bytes(self) -> int:
        return self.weight_bytes + self.peak_activation_bytes


@dataclass(frozen=True)
class Estimate:
    """The slowest rank's time on some hardware, and whether every rank's tensors fit."""

    compute_seconds: float
    communication_seconds: float
    fits: bool

    @property
    def seconds(self) -> float:
        return self.compute_seconds + self.communication_seconds


@dataclass(frozen=True)
class Candidate:
    """One way to run the job."""

    world_size: int
    #: For ``apply_passes``. None if the passes share out the ranks.
    mesh: dict[str, int] | None
    #: The ranks that were simulated, which may be a sample.
    ranks: tuple[RankCost, ...]
    #: What the passes report of how they spread the call.
    notes: tuple[str, ...]
    estimate: Estimate | None = None

    @property
    def gathers(self) -> Counter[tuple[str, str]]:
        """For each fallback, the most times that any rank takes it."""
        most = Counter[tuple[str, str]]()
        for rank in self.ranks:
            most |= rank.gathers
        return most

    def most(self, figure: str) -> int:
        """The largest value on any rank of an attribute of ``RankCost``."""
        return max(int(getattr(rank, figure)) for rank in self.ranks)

    def __str__(self) -> str:
        return mesh_name(self.world_size, self.mesh)


def mesh_name(world_size: int, mesh: dict[str, int] | None) -> str:
    if mesh is None or world_size == 1:
        return counted(world_size, "device")
    return " x ".join(f"{axis}={size}" for axis, size in mesh.items())
