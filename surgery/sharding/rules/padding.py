"""Padding."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._torch import native_pad, suggest_memory_format
from surgery.local.blocks import by_channels, check_channels
from surgery.local.mosaic import Mosaic
from surgery.sharding.layout import Layout
from surgery.sharding.pieces import autocast_dtype, may_defer, on_piece
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import ShardedTensor, defer, piece, wrap

# The modes in which the ranks at the ends need nothing from the others.
_LOCAL_MODES = ("constant", "replicate")


@rule(F.pad, native_pad)
def pad(
    call: Call, input: ShardedTensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor | None:
    """The ranks at the two ends grow; the next convolution evens the pieces out."""
    layout, pads = input.cut, list(pad)
    like = call.like(suggest_memory_format(input) if mode in ("reflect", "replicate") else None)
    at = 2 * (input.ndim - 1 - layout.dim)
    before, after = pads[at : at + 2] or (0, 0)
    if before or after:
        cropped = layout.size + min(before, 0) + min(after, 0)
        if layout.outer > 1 or cropped < 1 or (mode != "constant" and cropped < layout.size):
            return None

    is_local = min(pads, default=0) >= 0 and (mode in _LOCAL_MODES or before == after == 0)
    if is_local and not value and may_defer(input, like):
        if before or after:
            layout, pads[at : at + 2] = _grown(layout, before, after)
        return defer(_padded_mosaic(input, pads, mode), layout, like, input)

    lead = input.ndim - len(pads) // 2
    check_channels(input.shape[lead:], like.shape[lead:])
    local = piece(input, layout)
    if before or after:
        if cropped < layout.size:
            kept = layout.window(-min(before, 0), cropped)
            local = layout.fetch(local, [(a - min(before, 0), b - min(before, 0)) for a, b in kept.intervals])
            layout, before, after = kept, max(before, 0), max(after, 0)
        if mode not in _LOCAL_MODES:
            local = _extended(local, layout, before, after, mode)
        layout, own = _grown(layout, before, after)
        pads[at : at + 2] = own if mode in _LOCAL_MODES else (0, 0)

    def padded(x: Tensor) -> Tensor:
        tail = [size + a + b for size, a, b in zip(reversed(x.shape), pads[::2], pads[1::2])]
        return by_channels(lambda block: F.pad(block, pads, mode, value), x, tail[::-1])

    return wrap(on_piece(padded, local, layout.dim), layout, like, call.context)


def _padded_mosaic(x: ShardedTensor, pads: list[int], mode: str) -> Mosaic:
    mosaic = x.mosaic.to(autocast_dtype(lambda probe: F.pad(probe, [0] * len(pads), mode), x))
    for dim, before, after in zip(reversed(range(x.ndim)), pads[::2], pads[1::2]):
        mosaic = mosaic.pad(dim, before, after, mode)
    return mosaic


def _grown(layout: Layout, before: int, after: int) -> tuple[Layout, tuple[int, int]]:
    """The layout with both margins, and the ones that are this rank's."""
    rank, first, last = layout.group.rank, layout.holders[0], layout.holders[-1]
    bounds = (bound + before * (r > first) + after * (r > last) for r, bound in enumerate(layout.bounds))
    return replace(layout, bounds=tuple(bounds)), (before * (rank == first), after * (rank == last))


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
