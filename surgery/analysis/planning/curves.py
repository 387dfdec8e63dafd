"""Memory and time against the number of devices."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from surgery.analysis.planning.costs import Candidate
from surgery.analysis.planning.units import quantity, seconds

if TYPE_CHECKING:
    from surgery.analysis.planning.forecast import Forecast

_TOTAL = {"color": "#1f3b57", "marker": "o", "linewidth": 2, "zorder": 3}
_FIRST = {"color": "#3b82f6", "marker": ".", "linewidth": 1}
_SECOND = {"color": "#e8a317", "marker": ".", "linewidth": 1}
_GUIDE = {"color": "#8a8a8a", "linestyle": ":", "linewidth": 1}


def memory(forecast: "Forecast", ax: Any) -> Any:
    leaders = forecast.by_world_size
    ax = _axes(ax, leaders, "Counted memory of the busiest rank", lambda value: quantity(value, "B"))
    _line(ax, leaders, lambda c: c.most("peak_bytes"), "total", _TOTAL)
    _line(ax, leaders, lambda c: c.most("peak_activation_bytes"), "peak activations", _FIRST)
    _line(ax, leaders, lambda c: c.most("weight_bytes"), "weights", _SECOND)
    if forecast.hardware:
        ax.axhline(
            forecast.hardware.memory, color="#e0443e", linestyle="--", linewidth=1, label="device memory"
        )
    return _finished(ax)


def scaling(forecast: "Forecast", ax: Any) -> Any:
    leaders = forecast.by_world_size
    if forecast.hardware is None:
        ax = _axes(
            ax, leaders, "Counted arithmetic of the busiest rank", lambda value: quantity(value, "FLOP")
        )
        _line(ax, leaders, lambda c: c.most("flops"), "arithmetic", _TOTAL)
        _line(ax, leaders, lambda c: forecast.alone.most("flops") / c.world_size, "ideal", _GUIDE)
        return _finished(ax)

    def time(name: str) -> Callable[[Candidate], float]:
        return lambda candidate: getattr(candidate.estimate, name)

    ax = _axes(ax, leaders, "Modelled time of the best mesh", seconds)
    _line(ax, leaders, time("seconds"), "total", _TOTAL)
    _line(ax, leaders, time("compute_seconds"), "compute", _FIRST)
    _line(ax, leaders, time("communication_seconds"), "communication", _SECOND)
    _line(ax, leaders, lambda c: time("seconds")(forecast.alone) / c.world_size, "ideal", _GUIDE)
    too_large = [c for c in leaders if c.estimate and not c.estimate.fits]
    crosses = {"color": "#e0443e", "marker": "x", "markersize": 11, "linestyle": "none", "zorder": 4}
    _line(ax, too_large, time("seconds"), "does not fit", crosses)
    return _finished(ax)


def _axes(ax: Any, leaders: Sequence[Candidate], title: str, label: Callable[[float], str]) -> Any:
    try:
        from matplotlib import pyplot, ticker
    except ImportError as error:
        raise ImportError("pictures need matplotlib: pip install matplotlib") from error
    if ax is None:
        _, ax = pyplot.subplots(figsize=(5.5, 3.6), layout="constrained")
    ax.set(xscale="log", yscale="log", xlabel="devices", title=title)
    sizes = [candidate.world_size for candidate in leaders]
    ax.set_xticks(sizes, map(str, sizes))
    ax.yaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: label(value)))
    ax.minorticks_off()
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _line(
    ax: Any,
    candidates: Sequence[Candidate],
    figure: Callable[[Candidate], float],
    label: str,
    style: dict[str, Any],
) -> None:
    """Zeros have no place on a logarithmic axis."""
    if points := [(c.world_size, figure(c)) for c in candidates if figure(c) > 0]:
        ax.plot(*zip(*points), label=label, **style)


def _finished(ax: Any) -> Any:
    """A range of few decades gets ticks between them."""
    from matplotlib import ticker

    low, high = ax.get_ylim()
    ax.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
    if ax.lines:
        ax.legend(fontsize="small", framealpha=0.8)
    return ax
