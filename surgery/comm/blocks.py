"""Moving blocks of (heads, tokens) between ranks, several tensors in one all-to-all."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery._meta import stride_order
from surgery.comm.collectives import Interval, overlap, part_of, start_exchange, tracks_grad
from surgery.comm.group import Group


class Block(NamedTuple):
    """Part of the tensor called ``name``, whose last dims are heads, tokens and features."""

    name: str
    heads: Interval
    tokens: Interval

    @property
    def shape(self) -> tuple[int, int]:
        return self.heads[1] - self.heads[0], self.tokens[1] - self.tokens[0]

    @property
    def area(self) -> int:
        return self.shape[0] * self.shape[1]

    def within(self, tensor: Tensor, held: "Block") -> Tensor:
        return part_of(part_of(tensor, -3, held.heads, self.heads), -2, held.tokens, self.tokens)


#: Each rank's blocks. A rank lists at least one block of each name, if need be an empty one.
Holdings = tuple[tuple[Block, ...], ...]


def fetch_blocks(tensors: Sequence[Tensor], have: Holdings, want: Holdings, group: Group) -> Sequence[Tensor]:
    """The blocks ``want[rank]``, given ``tensors`` as the blocks ``have[rank]``. Differentiable.

    As in ``fetch``, a part that several ranks hold is summed, and one that none holds is zero.
    """
    if have == want:
        return tensors
    if tracks_grad(*tensors):
        fetched: Sequence[Tensor] = _FetchBlocks.apply(have, want, group, *tensors)
        return fetched
    return _fetch_blocks(tensors, have, want, group)


@lru_cache(maxsize=4096)
def _transfers(held: tuple[Block, ...], wanted: tuple[Block, ...]) -> list[tuple[int, int, Block]]:
    """What one rank sends another: the indices of the two blocks, and their common part."""
    pairs = (
        (source, target, Block(a.name, overlap(a.heads, b.heads), overlap(a.tokens, b.tokens)))
        for source, a in enumerate(held)
        for target, b in enumerate(wanted)
        if a.name == b.name
    )
    return [transfer for transfer in pairs if transfer[2].area]


def _fetch_blocks(tensors: Sequence[Tensor], have: Holdings, want: Holdings, group: Group) -> list[Tensor]:
    held, wanted = have[group.rank], want[group.rank]
    likes = {block.name: tensor for block, tensor in zip(held, tensors)}

    def shape_of(block: Block) -> tuple[int, ...]:
        return (*likes[block.name].shape[:-3], *block.shape, likes[block.name].size(-1))

    sends = [[part.within(tensors[i], held[i]) for i, _, part in _transfers(held, theirs)] for theirs in want]
    incoming = [_transfers(theirs, wanted) for theirs in have]
    shapes = [[shape_of(part) for _, _, part in transfers] for transfers in incoming]
    arrivals: list[list[tuple[Block, Tensor]]] = [[] for _ in wanted]
    for transfers, received in zip(incoming, start_exchange(sends, shapes, tensors[0], group)()):
        for (_, target, part), tensor in zip(transfers, received):
            arrivals[target].append((part, tensor))

    outs = []
    for block, parts in zip(wanted, arrivals):
        like = likes[block.name]
        out = torch.empty_permuted(shape_of(block), stride_order(like), dtype=like.dtype, device=like.device)
        if _tile(block, tuple(part for part, _ in parts)):
            for part, tensor in parts:
                part.within(out, block).copy_(tensor)
        else:
            out.zero_()
            for part, tensor in parts:
                part.within(out, block).add_(tensor)
        outs.append(out)
    return outs


@lru_cache(maxsize=4096)
def _tile(block: Block, parts: tuple[Block, ...]) -> bool:
    """Whether ``parts`` cover ``block`` exactly once."""
    reaching: list[Block] = []  # the earlier parts that reach as far as this one's first token
    for part in sorted(parts, key=lambda part: part.tokens):
        reaching = [other for other in reaching if other.tokens[1] > part.tokens[0]]
        if any(other.heads[0] < part.heads[1] and part.heads[0] < other.heads[1] for other in reaching):
            return False
        reaching.append(part)
    return sum(part.area for part in parts) == block.area


class _FetchBlocks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, have: Holdings, want: Holdings, group: Group, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.route = want, have, group
        return tuple(_fetch_blocks(tensors, have, want, group))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *fetch_blocks(grads, *ctx.route)
