"""Computing a result in blocks that keep within the budget."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from surgery._meta import stride_order
from surgery.comm.intervals import even_intervals
from surgery.local.device import block_bytes
from surgery.local.tuning import current_tuning

Block = tuple[range, ...]


def split(shape: Sequence[int], dims: Sequence[int], fits: Callable[[list[int]], bool]) -> Iterator[Block]:
    """Blocks of ``shape``, split along ``dims`` until their shape ``fits`` or they can't shrink.

    The longest side is split first, which keeps the blocks' overlapping borders small.
    """
    counts, sides = [1] * len(shape), list(shape)
    while not fits(sides) and any(sides[dim] > 1 for dim in dims):
        dim = max(dims, key=sides.__getitem__)
        counts[dim] = math.ceil(shape[dim] / (sides[dim] - 1))
        sides[dim] = math.ceil(shape[dim] / counts[dim])
    return product(*([range(*ends) for ends in even_intervals((0, n), c)] for n, c in zip(shape, counts)))


def grid(shape: Sequence[int], sides: Sequence[int]) -> Iterator[Block]:
    """Blocks with these ``sides``, but for the last ones."""
    return product(*([range(n)[at : at + side] for at in range(0, n, side)] for n, side in zip(shape, sides)))


def within_budget(dtype: torch.dtype, device: torch.device, inputs: int, outputs: int) -> bool:
    """Whether a kernel may read and write that many elements."""
    if (budget := current_tuning().budget) is None:
        return True
    limit = block_bytes(device) if budget.bytes is None else budget.bytes
    return max(inputs, outputs) <= budget.elements and (inputs + outputs) * dtype.itemsize <= limit


def assemble(shape: Sequence[int], order: Sequence[int], blocks: Iterable[tuple[Block, Tensor]]) -> Tensor:
    """A tensor from its blocks. Only one of them is alive at a time, and a sole one is not copied.

    A block's values may come with dims that are split in several, as tiles are.
    """
    out = None
    for block, values in blocks:
        if values.shape == tuple(shape):
            return values
        if out is None:
            out = torch.empty_permuted(shape, list(order), dtype=values.dtype, device=values.device)
        if values.ndim == len(shape):
            out[slices(block)] = values
        else:
            out[slices(block)].view(values.shape).copy_(values)
        del values
    assert out is not None
    return out


def check_channels(before: Sequence[int], after: Sequence[int]) -> None:
    """Refuse what ``by_channels`` can't split. The sizes are global, so that all ranks raise or none."""
    budget, each = current_tuning().budget, math.prod(map(max, before, after))
    if budget is not None and each > budget.elements:
        raise RuntimeError(
            f"chunk can't keep this pad or resize below {budget.elements} elements: one channel has {each}"
        )


def by_channels(function: Callable[[Tensor], Tensor], x: Tensor, tail: Sequence[int]) -> Tensor:
    """``function(x)``, which gives the last dims the sizes ``tail`` and treats the others as a batch.

    Such a kernel needs no memory beside its result, so only the limit on elements splits it. A shard that is
    sharded again comes back here in its parts.
    """
    budget, lead = current_tuning().budget, x.ndim - len(tail)
    each = max(math.prod(tail), math.prod(x.shape[lead:]))
    if budget is None or each * math.prod(x.shape[:lead]) <= budget.elements or hasattr(x, "placements"):
        return function(x)
    shape = (*x.shape[:lead], *tail)
    blocks = split(shape, range(lead), lambda sides: each * math.prod(sides[:lead]) <= budget.elements)
    return assemble(shape, stride_order(x), ((b, function(x[slices(b[:lead])])) for b in blocks))


def slices(block: Block) -> tuple[slice, ...]:
    return tuple(slice(side.start, side.stop, side.step) for side in block)
