"""The all-to-all from sharded tokens to each rank's share of an attention, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surgery._meta import dense_like, infer, stride_order
from surgery.comm.blocks import Block, fetch_blocks
from surgery.sharding.attention.grid import AttentionGrid, Share
from surgery.sharding.layout import Layout
from surgery.sharding.tensor import ShardedTensor, piece


def token_cut(tensor: Tensor, grid: AttentionGrid) -> Layout:
    """The cut of the second last dim that ``tensor`` has, or else an even one."""
    dim = tensor.ndim - 2
    if isinstance(tensor, ShardedTensor):
        cut = tensor.cut
        if (cut.group, cut.dim, cut.outer) == (grid.group, dim, 1):
            return cut
    return Layout.even(grid.group, dim, tensor.size(dim))


class Reshard:
    """Moves the operands of one attention, whose last dims are heads, tokens and features."""

    def __init__(
        self,
        grid: AttentionGrid,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        causal: bool,
        split_queries: bool = True,
    ) -> None:
        self.group, self.operands = grid.group, (query, key, value)
        self.query_cut, self.key_cut = token_cut(query, grid), token_cut(key, grid)
        self.heads, self.key_heads = query.size(-3), key.size(-3)
        self.shares = grid.shares(
            self.heads,
            self.key_heads,
            self.query_cut.intervals,
            self.key_cut.intervals,
            causal=causal,
            split_queries=split_queries,
        )
        self.share: Share = self.shares[self.group.rank]

    def to_heads(self) -> tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]:
        """This rank's queries, keys and values, with a tensor for each interval of tokens."""
        query, key, value = self.operands
        have = tuple(
            (Block("q", (0, self.heads), queries), *(Block(name, (0, self.key_heads), keys) for name in "kv"))
            for queries, keys in zip(self.query_cut.intervals, self.key_cut.intervals)
        )
        want = tuple(
            (
                *_query_blocks(share),
                *(Block(name, share.key_heads, span) for name in "kv" for span in share.keys),
            )
            for share in self.shares
        )
        pieces = piece(query, self.query_cut), piece(key, self.key_cut), piece(value, self.key_cut)
        blocks = fetch_blocks(pieces, have, want, self.group)
        count, keys = len(self.share.queries), len(self.share.keys)
        return blocks[:count], blocks[count : count + keys], blocks[count + keys :]

    def to_tokens(self, outputs: Sequence[Tensor]) -> Tensor:
        """This rank's piece of the result under ``query_cut``, from an output for each of its queries."""
        have = tuple(_query_blocks(share) for share in self.shares)
        want = tuple((Block("q", (0, self.heads), span),) for span in self.query_cut.intervals)
        return fetch_blocks(outputs, have, want, self.group)[0]

    def key_head_index(self, device: torch.device) -> Tensor | None:
        """For each of this rank's heads, which of its key heads it uses. None if they pair off."""
        if self.heads == self.key_heads:
            return None
        return (
            torch.arange(*self.share.heads, device=device) // (self.heads // self.key_heads)
            - self.share.key_heads[0]
        )

    def has_whole_groups(self) -> bool:
        """Whether each of this rank's key heads serves equally many heads, as the kernels assume."""
        (start, stop), group_size = self.share.heads, self.heads // self.key_heads
        return start % group_size == stop % group_size == 0 or start // group_size == (stop - 1) // group_size


def _query_blocks(share: Share) -> tuple[Block, ...]:
    return tuple(Block("q", share.heads, span) for span in share.queries)


def attention_like(query: Tensor, features: int) -> Tensor:
    """The geometry of an attention's result. Fused kernels give it the query's stride order."""
    shape = (*query.shape[:-1], features)
    order = sorted(stride_order(dense_like(query)), key=lambda dim: dim == query.ndim - 1)
    like: Tensor = infer(torch.empty_permuted, (shape, order), {"device": torch.device("meta")})
    return like
