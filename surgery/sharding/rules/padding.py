"""Padding."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._torch import suggest_memory_format
from surgery.sharding.layout import Layout
from surgery.sharding.pieces import on_piece
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import ShardedTensor, piece


@rule(F.pad)
def pad(
    call: Call, input: ShardedTensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor | None:
    """The ranks at the two ends grow; the next convolution evens the pieces out."""
    layout, pads = input.cut, list(pad)
    dim, rank = layout.dim, layout.group.rank
    local = piece(input, layout)
    at = 2 * (input.ndim - 1 - dim)
    before, after = pads[at : at + 2] or (0, 0)
    if before or after:
        cropped = layout.size + min(before, 0) + min(after, 0)
        if layout.outer > 1 or cropped < 1 or (mode != "constant" and cropped < layout.size):
            return None
        if cropped < layout.size:
            kept = layout.window(-min(before, 0), cropped)
            local = layout.fetch(local, [(a - min(before, 0), b - min(before, 0)) for a, b in kept.intervals])
            layout, before, after = kept, max(before, 0), max(after, 0)
        first, last = layout.holders[0], layout.holders[-1]
        if mode in ("constant", "replicate"):
            pads[at : at + 2] = before * (rank == first), after * (rank == last)
        else:
            local = _extended(local, layout, before, after, mode)
            pads[at : at + 2] = 0, 0
        bounds = (bound + before * (r > first) + after * (r > last) for r, bound in enumerate(layout.bounds))
        layout = replace(layout, bounds=tuple(bounds))
    local = on_piece(lambda local: F.pad(local, pads, mode, value), local, dim)
    keeps_format = mode in ("reflect", "replicate")
    return call.wrap(local, layout, suggest_memory_format(input) if keeps_format else None)


def _extended(local: Tensor, layout: Layout, before: int, after: int, mode: str) -> Tensor:
    """Add the reflected or wrapped-around margins, which may come from any rank, to the end pieces."""
    size = layout.size
    if mode == "reflect":
        sources = (1, 1 + before), (size - 1 - after, size - 1)
    else:
        sources = (size - before, size), (0, after)
    margins = [
        layout.fetch(local, [source if rank == end else (0, 0) for rank in range(layout.group.size)])
        for source, end in zip(sources, (layout.holders[0], layout.holders[-1]))
    ]
    if mode == "reflect":
        margins = [margin.flip(layout.dim) for margin in margins]
    return torch.cat([margins[0], local, margins[1]], layout.dim)
