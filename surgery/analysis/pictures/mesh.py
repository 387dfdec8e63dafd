"""Which ranks work together."""

import math
from collections.abc import Mapping
from itertools import product
from typing import TYPE_CHECKING

from surgery.analysis.pictures.canvas import COLORS, color, literal, new_figure
from surgery.comm.world import MOST_RANKS
from surgery.display.text import counted
from surgery.launch.pool import check_count
from surgery.mesh.mesh import Mesh, MeshLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELLED = 16
_OTHERS = 0.93, 0.93, 0.93


def mesh(sizes: MeshLike) -> "Figure":
    """The ranks as a grid, once for each axis. Ranks of one color form a group along that axis.

    ``sizes`` is what ``apply_passes`` takes as ``mesh``. A dict needs no ranks, however many it describes.
    Groups after the first 20 are grey.
    """
    if isinstance(sizes, Mapping):
        for axis, size in sizes.items():
            check_count(f"the size of the mesh axis {axis!r}", size, MOST_RANKS)
        check_count("the number of ranks", math.prod(sizes.values()), MOST_RANKS)
        grid = Mesh(dict(sizes), tuple(range(math.prod(sizes.values()))))
    else:
        grid = Mesh.of(sizes)
    if grid.automatic:
        raise ValueError("the mesh has no axes: give their sizes, as in {'tile': 2, 'width': 4}")

    names, lengths = list(grid.sizes), list(grid.sizes.values())
    split = min(range(len(names)), key=lambda n: abs(math.log(len(grid.ranks) / math.prod(lengths[:n]) ** 2)))
    height, width = math.prod(lengths[:split]), math.prod(lengths[split:])
    rows = [grid.ranks[start : start + width] for start in range(0, len(grid.ranks), width)]
    cell = min(0.5, 4 / max(height, width))
    figure = new_figure(
        max(5, len(names) * (cell * width + 1.1)),
        cell * height + 1.5,
        f"{grid}: {counted(len(grid.ranks), 'rank')}",
    )
    for axis, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0]):
        groups = grid.partition(axis)
        colors = {rank: color(index) for index, group in enumerate(groups[:COLORS]) for rank in group}
        cells = [[colors.get(rank, _OTHERS) for rank in row] for row in rows]
        axes.pcolormesh(cells, edgecolors="white", linewidth=2 * cell)
        for y, x in product(range(height), range(width)) if max(height, width) <= _MOST_LABELLED else ():
            axes.text(x + 0.5, y + 0.5, rows[y][x], ha="center", va="center", fontsize=min(10, 28 * cell))
        for side, part in (axes.yaxis, slice(split)), (axes.xaxis, slice(split, None)):
            labels = [",".join(map(str, at)) for at in product(*map(range, lengths[part]))]
            shown = range(0, len(labels), math.ceil(0.4 / cell))
            side.set_ticks([at + 0.5 for at in shown], [labels[at] for at in shown], fontsize=8)
            side.set_label_text(literal(", ".join(names[part])))
        axes.set_title(literal(f"{axis}: {counted(len(groups), 'group')} of {grid.sizes[axis]}"), fontsize=10)
        axes.set(aspect="equal", ylim=(height, 0), frame_on=False)
        axes.tick_params(length=0)
    return figure
