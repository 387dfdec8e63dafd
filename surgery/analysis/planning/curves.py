"""Memory and time against the number of devices."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from surgery.analysis.pictures.canvas import new_figure
from surgery.analysis.planning.costs import Candidate
from surgery.analysis.planning.forecast import Forecast
from surgery.display.units import quantity, seconds

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TOTAL = {"color": "#1f3b57", "marker": "o", "linewidth": 2}
_FIRST = {"color": "#3b82f6", "marker": ".", "linewidth": 1}
_SECOND = {"color": "#e8a317", "marker": ".", "linewidth": 1}
_THIRD = {"color": "#2f9e6e", "marker": ".", "linewidth": 1}
_FOURTH = {"color": "#9061c2", "marker": ".", "linewidth": 1}
_GUIDE = {"color": "#8a8a8a", "linestyle": ":", "linewidth": 1}
_LIMIT = {"color": "#e0443e", "linestyle": "--", "linewidth": 1}
_TOO_LARGE = {"color": "#e0443e", "marker": "x", "markersize": 11, "linestyle": "none"}


def memory(forecast: Forecast) -> "Figure":
    """The busiest rank's memory against the number of devices, from the result of ``surgery.plan``."""
    chart = _Chart(forecast, "Memory of the busiest rank")
    chart.line("total (modelled)", lambda c: c.most("peak_bytes"), _TOTAL)
    chart.line("activations (counted)", lambda c: c.most("peak_activation_bytes"), _FIRST)
    chart.line("weights (counted)", lambda c: c.most("weight_bytes"), _SECOND)
    chart.line("gradients (counted)", lambda c: c.most("gradient_bytes"), _THIRD)
    chart.line("optimizer state (counted)", lambda c: c.most("optimizer_bytes"), _FOURTH)
    if hardware := forecast.hardware:
        chart.line("device memory", lambda _: hardware.memory, _LIMIT)
    return chart.finished(partial(quantity, unit="B"))


def scaling(forecast: Forecast) -> "Figure":
    """The modelled time against the number of devices; for a plan without hardware, the arithmetic."""
    chart = _Chart(forecast, "Modelled time of the best mesh")
    if (alone := forecast.alone.estimate) is None:
        chart.figure.suptitle("Counted arithmetic of the busiest rank")
        chart.line("arithmetic", lambda c: c.most("flops"), _TOTAL)
        chart.line("ideal", lambda c: forecast.alone.most("flops") * c.replicas / c.world_size, _GUIDE)
        return chart.finished(partial(quantity, unit="FLOP"))
    time = attrgetter("estimate.seconds")
    chart.line("total", time, _TOTAL)
    chart.line("compute", attrgetter("estimate.compute_seconds"), _FIRST)
    chart.line("communication", attrgetter("estimate.communication_seconds"), _SECOND)
    chart.line("host", attrgetter("estimate.host_seconds"), _THIRD)
    chart.line("bubble", attrgetter("estimate.bubble_seconds"), _FOURTH)
    chart.line("ideal", lambda c: alone.seconds * c.replicas / c.world_size, _GUIDE)
    chart.line("does not fit", lambda c: 0 if c.estimate and c.estimate.fits else time(c), _TOO_LARGE)
    return chart.finished(seconds)


class _Chart:
    """Logarithmic both ways, with a point for each world size."""

    def __init__(self, forecast: Forecast, title: str) -> None:
        if not isinstance(forecast, Forecast):
            raise TypeError(f"expected the result of surgery.plan, not a {type(forecast).__name__}")
        self.leaders: Sequence[Candidate] = forecast.by_world_size
        self.figure = new_figure(6.5, 3.4, title)
        self.axes = self.figure.subplots()

    def line(self, label: str, value: Callable[[Candidate], float], style: dict[str, Any]) -> None:
        """Zeros are left out."""
        if points := [(c.world_size, value(c)) for c in self.leaders if value(c) > 0]:
            self.axes.plot(*zip(*points), label=label, **style)

    def finished(self, label: Callable[[float], str]) -> "Figure":
        from matplotlib import ticker

        axes, sizes = self.axes, [candidate.world_size for candidate in self.leaders]
        axes.set(xscale="log", yscale="log", xlabel="devices")
        axes.set_xticks(sizes, map(str, sizes))
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
        axes.yaxis.set_major_formatter(lambda value, _: label(value))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if axes.lines:
            self.figure.legend(loc="outside right center", frameon=False)
        return self.figure
