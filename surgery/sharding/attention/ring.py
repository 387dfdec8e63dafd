"""Attention in which blocks of keys and values travel round a ring of ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.comm.collectives import widened
from surgery.comm.intervals import Interval, Spans, merged, total_length, with_offsets
from surgery.comm.redistribute import start
from surgery.comm.route import Method, Route
from surgery.comm.schedule import Schedule, Transfer
from surgery.local.attention import FEATURE_ALIGNMENT, AttentionKernel
from surgery.sharding.attention.grid import AttentionGrid
from surgery.sharding.attention.masks import levelled, mask_part
from surgery.sharding.attention.reshard import Reshard


class _Pair(NamedTuple):
    """One call of the kernel: some of this rank's queries, with some of one step's keys."""

    rows: Interval
    columns: Interval
    #: Where the keys are in the whole sequence.
    keys: Interval
    causal: bool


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
        share, features, batched = self.reshard.share, value.size(-1), query.ndim == 4

        def prepared(tensor: Tensor) -> Tensor:
            """Zero features change no score. The kernels misread a strided last dim."""
            tensor, missing = tensor if batched else tensor[None], self._width - tensor.size(-1)
            tensor = F.pad(tensor, (0, missing)) if missing else tensor
            return tensor if tensor.stride(-1) == 1 else tensor.contiguous()

        query, key, value = map(prepared, self.reshard.to_heads((query, key, value), self.grid.group))
        if mask is not None:
            mask = mask_part(mask[(None,) * (4 - mask.ndim)], -3, share.heads)
            rows = [mask_part(mask, -2, span) for span in share.queries or [(0, 0)]]
            mask = torch.cat(rows, 2) if len(rows) > 1 and mask.size(2) > 1 else rows[0]
            if mask.is_floating_point():
                query, mask = levelled(query, mask)
        out = _RingAttention.apply(self, mask, query, key, value)
        return self.reshard.to_tokens((out if batched else out[0])[..., :features], self.grid.group)

    def pass_on(self, tensors: Sequence[Tensor], step: int) -> Callable[[], Sequence[Tensor]]:
        """Start sending this step's keys and values, or their gradients, and receiving the next step's."""
        return start(tensors, self._hops[step], self.grid.ring)

    def steps(self, blocks: Sequence[Tensor]) -> Iterator[tuple[list[_Pair], Sequence[Tensor]]]:
        """Each step's pairs, and its keys and values. The next step's travel while the caller computes."""
        for step, pairs in enumerate(self._pairs):
            arriving = self.pass_on(blocks, step) if step + 1 < len(self._pairs) else None
            yield pairs, blocks
            if arriving is not None:
                blocks = arriving()

    @cached_property
    def _width(self) -> int:
        width = max(transfer.shape[-1] for transfer in self.reshard.schedule.transfers)
        return width + -width % FEATURE_ALIGNMENT

    @cached_property
    def _keys(self) -> list[Spans]:
        """Those that are here at each step."""
        ring, index = self.grid.ring, {rank: index for index, rank in enumerate(self.grid.group.ranks)}
        return [self.reshard.shares[index[ring.ranks[ring.rank - step]]].keys for step in range(ring.size)]

    @cached_property
    def _hops(self) -> list[Schedule]:
        ring, me, order = self.grid.ring, self.grid.ring.rank, self.reshard.schedule.transfers[1].order
        shape = (*(1, *self.reshard.schedule.results[1][0])[-4:-1], self._width)

        def hop(leaving: int, arriving: int) -> Schedule:
            old, new = (merged([(0, leaving)]),), (merged([(leaving, leaving + arriving)]),)
            have, want = {me: old, (me - 1) % ring.size: new}, {me: new, (me + 1) % ring.size: old}
            transfer = Transfer(
                Route(Method.SEND_RECV, (2,), (1,), have, want),
                shape,
                order if len(order) == 4 else (0, 1, 2, 3),
            )
            return Schedule((transfer, transfer), me, Method.SEND_RECV)

        lengths = list(map(total_length, self._keys))
        sizes = list(zip(lengths, lengths[1:] + lengths[:1]))
        hops = {size: hop(*size) for size in set(sizes)}
        return [hops[size] for size in sizes]

    @cached_property
    def _pairs(self) -> list[list[_Pair]]:
        return [list(self._pairs_for(keys)) for keys in self._keys]

    def _pairs_for(self, all_keys: Spans) -> Iterator[_Pair]:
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
                    yield _Pair((a + down, b + down), (c + across, d + across), (c, d), causal)


def _part(tensor: Tensor, span: Interval) -> Tensor:
    return tensor.narrow(2, span[0], span[1] - span[0])


def _operands(pair: _Pair, query: Tensor, blocks: Sequence[Tensor], key_heads: Tensor | None) -> list[Tensor]:
    """Grouped heads travel once, and are repeated here."""
    parts = (_part(block, pair.columns) for block in blocks)
    return [
        _part(query, pair.rows),
        *(x if key_heads is None else x.index_select(1, key_heads) for x in parts),
    ]


def _mask(pair: _Pair, mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask_part(mask, -1, pair.keys)


def _merge(total: Tensor, total_lse: Tensor, out: Tensor, lse: Tensor, mask: Tensor | None) -> None:
    """Fold one block's output into the running one, in the latter's wider dtype."""
    if mask is not None:
        unseen = ~(mask if mask.dtype == torch.bool else mask > -torch.inf).any(-1)
        out, lse = out.masked_fill(unseen[..., None], 0.0), lse.masked_fill(unseen, -torch.inf)
    weight = torch.sigmoid(lse - total_lse).masked_fill_(lse == -torch.inf, 0.0)
    total.lerp_(out.to(total.dtype), weight[..., None])
    torch.logaddexp(total_lse, lse, out=total_lse)


def _wide_zeros(like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32))


class _RingAttention(torch.autograd.Function):
    """The kernels' log-sum-exp carries no gradient, so autograd through the merge would be wrong."""

    @staticmethod
    def forward(
        ctx: Any, ring: Ring, mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        total, key_heads = _wide_zeros(query), ring.reshard.key_head_index(query.device)
        total_lse = total.new_full(total.shape[:3], -torch.inf)
        for pairs, blocks in ring.steps((key, value)):
            for pair in pairs:
                options = _mask(pair, mask), pair.causal, ring.scale
                out, lse = ring.kernel.forward(*_operands(pair, query, blocks, key_heads), *options)
                _merge(_part(total, pair.rows), _part(total_lse, pair.rows), out, lse, options[0])
        ctx.ring, ctx.mask, out = ring, mask, total.to(query.dtype)
        ctx.save_for_backward(out, total_lse.masked_fill(total_lse == -torch.inf, 0.0), query, key, value)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("ring has no second derivatives: use ulysses with create_graph=True")
        ring, (out, lse, query, *first_blocks) = ctx.ring, ctx.saved_tensors
        query_grad, key_heads, grad = (
            _wide_zeros(query),
            ring.reshard.key_head_index(query.device),
            grad.contiguous(),
        )
        arriving: Callable[[], Sequence[Tensor]] = list
        for step, (pairs, blocks) in enumerate(ring.steps(first_blocks)):
            block_grads = [_wide_zeros(block) for block in blocks]
            for pair in pairs:
                query_part, *block_parts = ring.kernel.backward(
                    _part(grad, pair.rows),
                    *_operands(pair, query, blocks, key_heads),
                    _part(out, pair.rows),
                    _part(lse, pair.rows),
                    _mask(pair, ctx.mask),
                    pair.causal,
                    ring.scale,
                )
                _part(query_grad, pair.rows).add_(query_part)
                for total, part in zip(block_grads, block_parts):
                    if key_heads is None:
                        _part(total, pair.columns).add_(part)
                    else:
                        _part(total, pair.columns).index_add_(1, key_heads, widened(part))
            # A block's gradient follows it round the ring, and one more hop brings it home.
            for total, earlier in zip(block_grads, arriving()):
                total.add_(earlier)
            arriving = ring.pass_on(block_grads, step)
        return None, None, *(grad.to(query.dtype) for grad in (query_grad, *arriving()))
