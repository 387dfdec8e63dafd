"""Which of the simulated meshes to use, and what to warn of."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from surgery.analysis.planning.costs import Candidate, Estimate, RankCost
from surgery.analysis.planning.hardware import Hardware
from surgery.display.units import quantity, seconds

# The model is too rough to tell times apart that are within this factor. Then fewer devices win.
TIE = 1.05


@dataclass(frozen=True, repr=False)
class Comparison:
    """Several ways to run one job.

    Attributes:
        alone: The same passes on one device.
        candidates: The meshes that were asked for. With hardware, those that fit come first, by time.
        refused: Why other meshes could not be simulated, by name.
        is_training: Whether the figures are those of a training step.
    """

    title: str
    hardware: Hardware | None
    alone: Candidate
    candidates: tuple[Candidate, ...]
    refused: dict[str, str]
    is_training: bool = False

    @property
    def best(self) -> Candidate | None:
        """The one to use, which may be ``alone``. None without hardware, or if nothing fits."""
        fitting = [c for c in (self.alone, *self.candidates) if c.estimate and c.estimate.fits]
        least = min(map(_pace, fitting), default=0.0)
        tied = (c for c in fitting if _pace(c) <= TIE * least)
        return min(tied, key=lambda candidate: candidate.world_size, default=None)

    @property
    def featured(self) -> Candidate:
        """The candidate that is shown rank by rank: the best, unless that is not to split."""
        return self.candidates[0] if (best := self.best) is None or best is self.alone else best

    @property
    def ranks(self) -> tuple[RankCost, ...]:
        return self.featured.ranks

    @property
    def by_world_size(self) -> list[Candidate]:
        """The leading candidate of each size, from one device up."""
        leaders = {candidate.world_size: candidate for candidate in reversed((self.alone, *self.candidates))}
        return [leaders[size] for size in sorted(leaders)]

    def speed_up(self, candidate: Candidate) -> float:
        """Modelled, against one device, in batches a second."""
        time = _pace(candidate)
        return _estimate(self.alone).seconds / time if time else 1.0

    @property
    def advice(self) -> str | None:
        if self.hardware is None:
            return None
        if (best := self.best) is None:
            least = min((self.alone, *self.candidates), key=lambda candidate: candidate.most("peak_bytes"))
            need, have = quantity(least.most("peak_bytes"), "B"), quantity(self.hardware.memory, "B")
            return f"Nothing fits in {have}. The least is {need} a rank, on {least}."
        time = seconds(_estimate(best).seconds)
        if best is self.alone:
            return f"Do not split: the job fits on one device and takes {time}. No mesh is clearly faster."
        alone = "" if _estimate(self.alone).fits else ", which the job does not fit on"
        return f"Use {best}: {time}, {self.speed_up(best):.3g}x the speed of one device{alone}."

    @property
    def warnings(self) -> list[str]:
        return [] if self.hardware is None else list(_warnings(self.by_world_size))


def _estimate(candidate: Candidate) -> Estimate:
    if candidate.estimate is None:
        raise ValueError("times need hardware: call plan with hardware=surgery.Hardware(...)")
    return candidate.estimate


def _pace(candidate: Candidate) -> float:
    """The seconds for each batch."""
    return _estimate(candidate).seconds / candidate.replicas


def _warnings(leaders: Iterable[Candidate]) -> Iterator[str]:
    fastest = None
    for candidate in leaders:
        estimate = _estimate(candidate)
        if estimate.host_seconds > estimate.device_seconds:
            host, device = seconds(estimate.host_seconds), seconds(estimate.device_seconds)
            yield f"The host is the limit on {candidate}: its Python takes {host}, and the device {device}."
        elif estimate.communication_seconds > estimate.compute_seconds:
            share = estimate.communication_seconds / estimate.seconds
            yield f"Communication dominates on {candidate}: {share:.0%} of the modelled time."
        if estimate.bubble_seconds > estimate.busy_seconds / 2:
            share = estimate.bubble_seconds / estimate.seconds
            yield f"The busiest stage of {candidate} waits {share:.0%} of the time: use more micro-batches."
        if fastest is not None and _pace(candidate) > _pace(fastest):
            yield f"More devices are slower: {candidate} takes longer than {fastest}."
        elif estimate.fits:
            fastest = candidate
