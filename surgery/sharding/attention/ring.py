"""Attention in which blocks of keys and values travel round a ring of ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from surgery._symbols import remembered
from surgery.comm.intervals import Spans, merged, total_length, with_offsets
from surgery.comm.redistribute import start
from surgery.comm.route import Method, Route
from surgery.comm.schedule import Schedule, Transfer
from surgery.local.attention import AttentionKernel
from surgery.local.blockwise import BlockwiseAttention, Mask, Pair, aligned_width, prepared
from surgery.local.mask_blocks import MaskBlocks
from surgery.sharding.attention.grid import AttentionGrid
from surgery.sharding.attention.masks import levelling, mask_part, rows_of
from surgery.sharding.attention.reshard import Reshard
from surgery.sharding.attention.rounds import attend_in_rounds
from surgery.sharding.masks.tensor import LazyMask

#: The mask of a rank's heads and queries, after what it needs done to the query.
_OwnMask = tuple[Callable[[Tensor], Tensor] | None, Mask]
_NO_MASK: _OwnMask = None, None


@dataclass(frozen=True)
class Ring:
    """One rank's steps for one attention. Calling it on the local shards gives that of the result."""

    reshard: Reshard
    grid: AttentionGrid
    kernel: AttentionKernel
    masked: bool
    causal: bool
    scale: float

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        reshard, group, shards = self.reshard, self.grid.group, (query, key, value)
        if reshard.most_heads and reshard.has_rounds():
            return self._in_rounds(shards, mask)
        own = _NO_MASK if mask is None else self._own_part(mask)
        return reshard.to_tokens(self._attend(own, *reshard.to_heads(shards, group)), group)

    def _in_rounds(self, shards: Sequence[Tensor], mask: Tensor | None) -> Tensor:
        """The backward pass holds each round's mask, so they share one that is the same for all heads."""
        rings, shared = iter(self._rounds), _NO_MASK
        if mask is not None and (mask.ndim < 3 or mask.size(-3) == 1):
            shared = self._own_part(mask)
            mask = None

        def attend(_: Reshard, *tensors: Tensor) -> Tensor:
            ring = next(rings)
            return ring._attend(shared if mask is None else ring._own_part(mask), *tensors)

        return attend_in_rounds(self.reshard.rounds, self.grid.group, attend, shards)

    def _attend(self, mask: _OwnMask, *shares: Tensor) -> Tensor:
        (level, blocks), (query, key, value) = mask, map(prepared, shares, [self._width] * 3)
        out: Tensor = BlockwiseAttention.apply(self, blocks, level(query) if level else query, key, value)
        return (out if shares[0].ndim == 4 else out[0])[..., : shares[2].size(-1)]

    def _own_part(self, mask: Tensor) -> _OwnMask:
        share = self.reshard.share
        if not share.queries or share.heads[0] == share.heads[1]:
            return _NO_MASK
        mask = mask_part(mask[(None,) * (4 - mask.ndim)], -3, share.heads)
        if isinstance(mask, LazyMask):
            return (blocks := MaskBlocks.of(rows_of(mask.formula, share.queries))).levelled, blocks
        rows = [mask_part(mask, -2, span) for span in share.queries]
        mask = torch.cat(rows, 2) if len(rows) > 1 and mask.size(2) > 1 else rows[0]
        return levelling(mask) if mask.is_floating_point() else (None, mask)

    def key_heads(self, device: torch.device) -> Tensor | None:
        return self.reshard.key_head_index(device)

    def pass_on(self, tensors: Sequence[Tensor], step: int) -> Callable[[], Sequence[Tensor]]:
        """Start sending this step's keys and values, or their gradients, and receiving the next step's."""
        return start(tensors, self._hops[step], self.grid.ring)

    def steps(self, blocks: Sequence[Tensor]) -> Iterator[tuple[list[Pair], Sequence[Tensor]]]:
        """Each step's pairs, and its keys and values. The next step's travel while the caller computes."""
        for step, pairs in enumerate(self._pairs):
            arriving = self.pass_on(blocks, step) if step + 1 < len(self._pairs) else None
            yield pairs, blocks
            if arriving is not None:
                blocks = arriving()

    @cached_property
    def _rounds(self) -> list["Ring"]:
        return [replace(self, reshard=each) for each in self.reshard.rounds]

    @cached_property
    def _width(self) -> int:
        return aligned_width(*(transfer.shape[-1] for transfer in self.reshard.schedule.transfers))

    @cached_property
    def _keys(self) -> list[Spans]:
        """Those that are here at each step."""
        ring, index = self.grid.ring, {rank: index for index, rank in enumerate(self.grid.group.ranks)}
        return [self.reshard.shares[index[ring.ranks[ring.rank - step]]].keys for step in range(ring.size)]

    @cached_property
    def _hops(self) -> list[Schedule]:
        ring, me, order = self.grid.ring, self.grid.ring.rank, self.reshard.schedule.transfers[1].order
        batch, (first, last) = (1, *self.reshard.schedule.results[1][0])[-4], self.reshard.share.key_heads
        shape = batch, last - first, 0, self._width

        @remembered(4)
        def hop(leaving: int, arriving: int) -> Schedule:
            old, new = (merged([(0, leaving)]),), (merged([(leaving, leaving + arriving)]),)
            have, want = {me: old, (me - 1) % ring.size: new}, {me: new, (me + 1) % ring.size: old}
            transfer = Transfer(
                Route(Method.SEND_RECV, (2,), (1,), have, want, is_partial=True),
                shape,
                order if len(order) == 4 else (0, 1, 2, 3),
            )
            return Schedule((transfer, transfer), me, Method.SEND_RECV)

        lengths = list(map(total_length, self._keys))
        return list(map(hop, lengths, lengths[1:] + lengths[:1]))

    @cached_property
    def _pairs(self) -> list[list[Pair]]:
        first, last = self.reshard.share.heads
        return [list(self._pairs_for(keys)) if first < last else [] for keys in self._keys]

    def _pairs_for(self, all_keys: Spans) -> Iterator[Pair]:
        all_queries = self.reshard.share.queries
        if not self.causal:  # it does not matter where the queries are
            all_queries = merged([(0, total_length(all_queries))])
            all_keys = all_keys if self.masked else merged([(0, total_length(all_keys))])
        for (row, queries), (column, keys) in product(with_offsets(all_queries), with_offsets(all_keys)):
            parts = [(queries, keys, False)]
            if self.causal:  # the keys before all the queries, then those on the diagonal
                corner = max(queries[0], keys[0])
                parts = [
                    (queries, (keys[0], min(keys[1], queries[0])), False),
                    ((corner, queries[1]), (corner, min(keys[1], queries[1])), True),
                ]
            for (a, b), (c, d), causal in parts:
                if a < b and c < d:
                    down, across = row - queries[0], column - keys[0]
                    yield Pair((a + down, b + down), (c + across, d + across), (c, d), causal)
