"""Learning from the use of a layer's output where it is best cut."""

import math
from dataclasses import dataclass

from surgery.sharding.layout import Layout

# More parts than this are not a fused projection.
_MOST_PERIODS = 16


@dataclass(eq=False)
class Advice:
    """Travels with the cut of a layer's output features, and is told what is done along that dim.

    It changes no result. A cut that follows it only saves moving the output afterwards.

    Attributes:
        given: The features in one period of the cut that the output had.
        period: The features in each of the parts that it was taken apart into, such as q, k and v.
        unit: The features that were kept together, such as a head's.
    """

    size: int
    given: int
    period: int
    unit: int

    @staticmethod
    def following(layout: Layout, unit: int) -> "Advice":
        return Advice(layout.size, layout.period, layout.period, unit)

    def viewed(self, layout: Layout) -> None:
        """The features were regrouped into the positions of ``layout``."""
        if self.given % layout.period == 0:
            self.unit = math.lcm(self.unit, self.given // layout.period)

    def sliced(self, layout: Layout, start: int, stop: int) -> None:
        """These positions of ``layout`` were taken by themselves."""
        if self.given % layout.period == 0:
            features = self.given // layout.period
            period = math.gcd(self.period, start * features, stop * features)
            if period < self.period and self.size // period <= _MOST_PERIODS:
                self.period, self.unit = period, 1

    def layout(self, current: Layout) -> Layout:
        """The cut to use. Units stay whole, unless that would leave a rank with none."""
        group = current.group
        period = self.period if self.period >= group.size else self.size
        unit = self.unit if period % self.unit == 0 and period // self.unit >= group.size else 1
        return Layout.even(group, current.dim, period, unit=unit, outer=self.size // period)
