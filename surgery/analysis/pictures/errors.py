"""Where an output is wrong."""

import math
from typing import TYPE_CHECKING

import torch.nn.functional as F

from surgery.analysis.pictures.canvas import new_figure
from surgery.analysis.verification.result import Verification

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Fewer than the picture has pixels, so that drawing can't drop a seam that is one element wide.
_MOST_CELLS = 160, 320


def errors(verification: Verification) -> "Figure":
    """A heat map of an output's error over its last two dims, where a seam shows as a line.

    The output is the first that differs, or else the first. Each cell shows the worst element behind it.
    """
    if not isinstance(verification, Verification):
        raise TypeError(f"expected the result of surgery.verify, not a {type(verification).__name__}")
    if verification.error_map is None:
        raise ValueError(f"no output has the original's shape and dtype, so there is no map:\n{verification}")
    name, values = verification.error_map
    difference = next(d for d in verification.differences if (d.kind, d.name) == ("output", name))
    height, width = values.shape
    verdict = f"{'within' if difference.ok else 'above'} the tolerance of {difference.tolerance:.0e}"
    figure = new_figure(7.5, 3.8, f"{name}: largest error {difference.error:.1e}, {verdict}")
    from matplotlib.colors import LogNorm

    tolerance = difference.tolerance or 1e-7
    least, most = (end.item() for end in values.nan_to_num(posinf=1).aminmax())
    high = max(most, 10 * tolerance)
    low = min(max(least, tolerance / 1000), high / 10)
    down, across = (math.ceil(size / cells) for size, cells in zip(values.shape, _MOST_CELLS))
    cells = F.max_pool2d(values.clamp(low, high)[None], (down, across), ceil_mode=True)[0]
    axes = figure.subplots()
    image = axes.imshow(
        cells.numpy(),
        norm=LogNorm(low, high),
        cmap="inferno",
        interpolation="nearest",
        aspect="equal" if 1 / 2 <= width / height <= 4 else "auto",
        extent=(0, cells.size(1) * across, cells.size(0) * down, 0),
    )
    axes.set(xlim=(0, width), ylim=(height, 0), xlabel="last dim", ylabel="dim before it")
    axes.locator_params(integer=True)
    bar = figure.colorbar(image, ax=axes, label="error / largest magnitude")
    if low < tolerance:
        bar.ax.axhline(tolerance, color="cyan", linewidth=2)
        bar.set_label("error / largest magnitude\n(line: tolerance)")
    return figure
