"""Attention in which blocks of keys and values travel round a ring of ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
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
from surgery.sharding.attention.masks import levelled, mask_part, rows_of
from surgery.sharding.attention.reshard import Reshard
from surgery.sharding.masks.tensor import LazyMask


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
        features, batched, blocks = value.size(-1), query.ndim == 4, None
        shards = self.reshard.to_heads((query, key, value), self.grid.group)
        query, key, value = (prepared(x, self._width) for x in shards)
        if mask is not None:
            query, blocks = self._own_part(query, mask)
        out = BlockwiseAttention.apply(self, blocks, query, key, value)
        return self.reshard.to_tokens((out if batched else out[0])[..., :features], self.grid.group)

    def _own_part(self, query: Tensor, mask: Tensor) -> tuple[Tensor, Mask]:
        """The mask of this rank's heads and queries, and the query as that needs it."""
        share = self.reshard.share
        mask = mask_part(mask[(None,) * (4 - mask.ndim)], -3, share.heads)
        if isinstance(mask, LazyMask):
            if not query.numel():
                return query, None
            own = rows_of(mask.formula, share.queries)
            return (blocks := MaskBlocks.of(own)).levelled(query), blocks
        rows = [mask_part(mask, -2, span) for span in share.queries or [(0, 0)]]
        mask = torch.cat(rows, 2) if len(rows) > 1 and mask.size(2) > 1 else rows[0]
        return levelled(query, mask) if mask.is_floating_point() else (query, mask)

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
        shape = (*(1, *self.reshard.schedule.results[1][0])[-4:-1], self._width)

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
        return [list(self._pairs_for(keys)) for keys in self._keys]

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
