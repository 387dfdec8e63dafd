"""Padding."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._torch import native_pad, suggest_memory_format
from surgery.local.blocks import by_channels, check_channels
from surgery.local.idle import on_shard
from surgery.sharding.layout import Layout
from surgery.sharding.plan import Call, Input, OpPlan, Sharded, rule
from surgery.sharding.rules.common import as_parts, autocast_dtype, may_be_lazy

# The modes in which the ranks at the ends need nothing from the others.
_LOCAL_MODES = ("constant", "replicate")


@rule(F.pad, native_pad)
def padding(
    call: Call, input: Sharded, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> OpPlan | None:
    """The ranks at the two ends grow; the next convolution evens the shards out."""
    layout, pads = input.layout, list(pad)
    like = call.in_format(suggest_memory_format(input.meta) if mode in ("reflect", "replicate") else None)
    dim, at = layout.dim, 2 * (input.ndim - 1 - layout.dim)
    before, after = pads[at : at + 2] or (0, 0)
    cropped = layout.size + min(before, 0) + min(after, 0)
    if (before or after) and (
        layout.outer > 1 or cropped < 1 or (mode != "constant" and cropped < layout.size)
    ):
        return None

    is_local = min(pads, default=0) >= 0 and (
        before == after == 0 or (mode in _LOCAL_MODES and layout.is_contiguous)
    )
    if is_local and not value and may_be_lazy(input, like):
        if before or after:
            layout, pads[at : at + 2] = _grown(layout, before, after)
        view, dtype = input.view, autocast_dtype(lambda probe: F.pad(probe, [0] * len(pads), mode), input)
        for other, *ends in zip(reversed(range(input.ndim)), pads[::2], pads[1::2]):
            view = view.pad(other, ends[0], ends[1], mode)
        return OpPlan(as_parts(dtype), [input.parts], call.sharded(layout, like, lazy=view))

    lead, inputs = input.ndim - len(pads) // 2, [input.local]
    check_channels(input.shape[lead:], like.shape[lead:])
    if before or after:
        layout = layout.in_one_segment().window(skipped := -min(before, 0), cropped)
        inputs = [input.fetch([(start + skipped, stop + skipped) for start, stop in layout.intervals])]
        if mode not in _LOCAL_MODES:
            inputs += _margins(input, layout, before, after, mode)
        layout, own = _grown(layout, max(before, 0), max(after, 0))
        pads[at : at + 2] = own if mode in _LOCAL_MODES else (0, 0)
    return OpPlan(partial(_padded, dim, pads, mode, value), inputs, call.sharded(layout, like))


@rule(torch.constant_pad_nd, torch.ops.aten.constant_pad_nd.default)
def constant_pad(call: Call, input: Sharded, pad: Sequence[int], value: float = 0) -> OpPlan | None:
    return padding(call, input, pad, "constant", value)


def _padded(
    dim: int, pads: list[int], mode: str, value: float | None, local: Tensor, *margins: Tensor
) -> Tensor:
    def padded(x: Tensor) -> Tensor:
        tail = [size + a + b for size, a, b in zip(reversed(x.shape), pads[::2], pads[1::2])]
        return by_channels(lambda block: F.pad(block, pads, mode, value), x, tail[::-1])

    if margins:
        first, last = (margin.flip(dim) if mode == "reflect" else margin for margin in margins)
        local = torch.cat([first, local, last], dim)
    return on_shard(padded, local, dim)


def _grown(layout: Layout, before: int, after: int) -> tuple[Layout, tuple[int, int]]:
    """The layout with both margins, and the ones that are this rank's."""
    rank, first, last = layout.group.rank, layout.holders[0], layout.holders[-1]
    bounds = (bound + before * (r > first) + after * (r > last) for r, bound in enumerate(layout.bounds))
    return replace(layout, bounds=tuple(bounds)), (before * (rank == first), after * (rank == last))


def _margins(x: Sharded, layout: Layout, before: int, after: int, mode: str) -> list[Input]:
    """For the ranks at the ends, what is reflected or wrapped around, which may come from any rank."""
    size = layout.size
    if mode == "reflect":
        sources = (1, 1 + before), (size - 1 - after, size - 1)
    else:
        sources = (size - before, size), (0, after)
    return [
        x.fetch([source if rank == end else (0, 0) for rank in range(layout.group.size)])
        for source, end in zip(sources, (layout.holders[0], layout.holders[-1]))
    ]
