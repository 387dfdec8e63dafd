"""The modelled time of a simulated rank as it goes, for what depends on the order of events."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from surgery.analysis.planning.costs import RankCost
from surgery.analysis.planning.hardware import Hardware


class Clock:
    """Follows the work in ``counts``. Without hardware, arithmetic stands for time.

    Args:
        overlaps: Whether messages travel while the rank computes. Otherwise it does the two in turn.

    Attributes:
        idle: How long the rank has waited for other ranks to catch up.
    """

    def __init__(self, counts: Counter[str], hardware: Hardware | None, overlaps: bool) -> None:
        self._counts, self._hardware, self._overlaps = counts, hardware, overlaps and hardware is not None
        self.restart()

    def restart(self) -> None:
        self._counts.clear()
        self.idle = self._exposed = 0.0
        #: When the link has finished with what it was given: outwards, and inwards.
        self._free_at = [0.0, 0.0]

    @property
    def exposed(self) -> float | None:
        """How long the device has waited for its link, if messages overlap with arithmetic."""
        return self._exposed if self._overlaps else None

    @property
    def busy(self) -> float:
        if self._hardware is None:
            return self._counts["flops"]
        figures: dict[str, Any] = {**self._counts, "exposed_seconds": self.exposed}
        return self._hardware.estimate([RankCost(0, 0, 0, 0, Counter(), **figures)]).seconds

    def start(self, sent: Sequence[int], received: Sequence[int]) -> Callable[[], None]:
        """Queue messages of these sizes on the link. The result waits for them."""
        done_at = 0.0
        for way, sizes in enumerate((sent, received)):
            if self._hardware and any(sizes):
                duration = self._hardware.transfer_seconds(sum(sizes), sum(map(bool, sizes)))
                self._free_at[way] = max(self._free_at[way], self._on_device()) + duration
                done_at = max(done_at, self._free_at[way])
        return partial(self._wait_until, done_at)

    def _wait_until(self, moment: float) -> None:
        self._exposed += max(moment - self._on_device(), 0)

    def _on_device(self) -> float:
        return (
            self._counts["flops"] / self._hardware.speed + self._exposed + self.idle if self._hardware else 0
        )
