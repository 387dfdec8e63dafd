"""What the pictures have in common."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Color = tuple[float, float, float]

#: How many there are before they repeat.
COLORS = 20


def require_matplotlib() -> None:
    if find_spec("matplotlib") is None:
        raise ImportError("pictures need matplotlib: install it, or this package with its 'plot' extra")


def new_figure(width: float, height: float, title: str) -> "Figure":
    """It shows as a notebook cell's value, and pyplot keeps no hold on it."""
    require_matplotlib()
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    pyplot.close(figure)
    figure.suptitle(literal(title))
    return figure


def literal(text: str) -> str:
    """matplotlib reads a formula between dollar signs."""
    return text.replace("$", r"\$")


def color(index: int) -> Color:
    """A rank has the same color in every picture. All are light enough for black text."""
    from matplotlib import colormaps

    red, green, blue, _ = colormaps["tab20"](2 * index % COLORS + index // 10 % 2)
    return 0.3 + 0.7 * red, 0.3 + 0.7 * green, 0.3 + 0.7 * blue
