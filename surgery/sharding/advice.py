"""Learning from the use of a layer's output where it is best sharded."""

import math
from dataclasses import dataclass

# More parts than this are not a fused projection.
_MOST_PERIODS = 16


@dataclass(eq=False)
class Advice:
    """Travels with the layout of a layer's output features, and is told what is planned along that dim.

    It changes no result. A weight that is split as it says only saves moving the output afterwards.

    Attributes:
        given: The features in one period of the layout that the output had.
        period: The features in each of the parts that it was taken apart into, such as q, k and v.
        unit: The features that were kept together, such as a head's.
    """

    size: int
    given: int
    period: int
    unit: int

    def viewed(self, positions: int) -> None:
        """The features of a period were regrouped into that many positions."""
        if self.given % positions == 0:
            self.unit = math.lcm(self.unit, self.given // positions)

    def sliced(self, positions: int, start: int, stop: int) -> None:
        """Some were taken by themselves, from a dim whose periods have that many positions."""
        if self.given % positions == 0:
            features = self.given // positions
            period = math.gcd(self.period, start * features, stop * features)
            if period < self.period and self.size // period <= _MOST_PERIODS:
                self.period, self.unit = period, 1
