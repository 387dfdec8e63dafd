"""Attention in which blocks of keys and values travel round a ring of ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.comm.collectives import Interval, part_of, start_exchange, widened
from surgery.comm.group import Group
from surgery.comm.kernels import FEATURE_ALIGNMENT, Kernel
from surgery.sharding.attention.grid import AttentionGrid
from surgery.sharding.attention.masks import levelled, mask_part
from surgery.sharding.attention.reshard import Reshard


def ring_attention(
    reshard: Reshard,
    grid: AttentionGrid,
    kernel: Kernel,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
) -> Tensor:
    queries, keys, values = reshard.to_heads()
    share, features, value_features = reshard.share, keys[0].size(-1), values[0].size(-1)
    masks: list[Tensor | None] = [None] * len(queries)
    if mask is not None:
        mask = mask_part(mask[(None,) * (4 - mask.ndim)], -3, share.heads)
        masks = [mask_part(mask, -2, span) for span in share.queries]
    batched = queries[0].ndim == 4
    width = max(features, value_features)
    width += -width % FEATURE_ALIGNMENT

    def prepared(tensor: Tensor) -> Tensor:
        """Zero features change no score. The kernels misread a strided last dim."""
        tensor = tensor if batched else tensor[None]
        tensor = F.pad(tensor, (0, width - tensor.size(-1))) if tensor.size(-1) < width else tensor
        return tensor if tensor.stride(-1) == 1 else tensor.contiguous()

    queries, keys, values = (list(map(prepared, tensors)) for tensors in (queries, keys, values))
    for index, part in enumerate(masks):
        if part is not None and part.is_floating_point():
            queries[index], masks[index] = levelled(queries[index], part)

    route = _Route(
        grid.ring,
        share.queries,
        [reshard.shares[grid.group.ranks.index(rank)].keys for rank in grid.ring.ranks],
        kernel,
        masks,
        causal,
        features**-0.5 if scale is None else scale,
        reshard.key_head_index(keys[0].device),
    )
    outputs = _RingAttention.apply(route, *queries, *keys, *values)
    return reshard.to_tokens([(out if batched else out[0])[..., :value_features] for out in outputs])


class _Pair(NamedTuple):
    """One call of the kernel: part of one interval of queries, with part of one interval of keys."""

    query_index: int
    key_index: int
    rows: Callable[[Tensor], Tensor]
    columns: Callable[[Tensor], Tensor]
    mask: Tensor | None
    causal: bool


@dataclass(frozen=True)
class _Route:
    ring: Group
    queries: tuple[Interval, ...]
    #: The intervals of keys that each rank of the ring starts with.
    keys: list[tuple[Interval, ...]]
    kernel: Kernel
    masks: list[Tensor | None]
    causal: bool
    scale: float
    key_head_index: Tensor | None

    def keys_at(self, step: int) -> tuple[Interval, ...]:
        return self.keys[(self.ring.rank - step) % self.ring.size]

    def pass_on(self, tensors: Sequence[Tensor], step: int) -> Callable[[], Sequence[Tensor]]:
        """Start sending this step's keys and values, or their gradients, and receiving the next step's."""
        ranks, like = range(self.ring.size), tensors[0]
        target, source = (self.ring.rank + 1) % len(ranks), (self.ring.rank - 1) % len(ranks)
        shapes = [(*like.shape[:2], stop - start, like.size(3)) for start, stop in self.keys_at(step + 1)] * 2
        sends = [tensors if rank == target else [] for rank in ranks]
        wait = start_exchange(sends, [shapes if rank == source else [] for rank in ranks], like, self.ring)
        return lambda: wait()[source]

    def steps(self, blocks: Sequence[Tensor]) -> Iterator[tuple[int, Sequence[Tensor], Sequence[Tensor]]]:
        """Each step's keys and values. The next step's are on their way while the caller computes."""
        for step in range(self.ring.size):
            arriving = self.pass_on(blocks, step) if step + 1 < self.ring.size else None
            yield step, blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]
            if arriving is not None:
                blocks = arriving()

    def pairs(self, step: int) -> Iterator[_Pair]:
        for (i, queries), (j, keys) in product(enumerate(self.queries), enumerate(self.keys_at(step))):
            parts = [(queries, keys, False)]
            if self.causal:  # the keys before all the queries, then those on the diagonal
                corner = max(queries[0], keys[0])
                parts = [
                    (queries, (keys[0], min(keys[1], queries[0])), False),
                    ((corner, queries[1]), (corner, min(keys[1], queries[1])), True),
                ]
            for rows, columns, causal in parts:
                if rows[0] < rows[1] and columns[0] < columns[1]:
                    mask = self.masks[i]
                    yield _Pair(
                        i,
                        j,
                        partial(part_of, dim=2, held=queries, part=rows),
                        partial(part_of, dim=2, held=keys, part=columns),
                        None if mask is None else mask_part(mask, -1, columns),
                        causal,
                    )

    def operands(
        self, pair: _Pair, queries: Sequence[Tensor], keys: Sequence[Tensor], values: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        key, value = pair.columns(keys[pair.key_index]), pair.columns(values[pair.key_index])
        if (index := self.key_head_index) is not None:  # grouped heads travel once, and are repeated here
            key, value = key.index_select(1, index), value.index_select(1, index)
        return pair.rows(queries[pair.query_index]), key, value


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
    def forward(ctx: Any, route: _Route, *tensors: Tensor) -> tuple[Tensor, ...]:
        queries, blocks = tensors[: len(route.queries)], tensors[len(route.queries) :]
        totals = [_wide_zeros(query) for query in queries]
        lses = [total.new_full(total.shape[:3], -torch.inf) for total in totals]
        for step, keys, values in route.steps(blocks):
            for pair in route.pairs(step):
                operands = route.operands(pair, queries, keys, values)
                out, lse = route.kernel.forward(*operands, pair.mask, pair.causal, route.scale)
                _merge(
                    pair.rows(totals[pair.query_index]),
                    pair.rows(lses[pair.query_index]),
                    out,
                    lse,
                    pair.mask,
                )
        outputs = tuple(total.to(queries[0].dtype) for total in totals)
        ctx.route = route
        ctx.save_for_backward(*outputs, *(lse.masked_fill(lse == -torch.inf, 0.0) for lse in lses), *tensors)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        route, saved, count = ctx.route, ctx.saved_tensors, len(grads)
        outputs, lses, queries = (saved[index * count : (index + 1) * count] for index in range(3))
        query_grads = [_wide_zeros(query) for query in queries]
        grads = tuple(grad.contiguous() for grad in grads)
        arriving: Callable[[], Sequence[Tensor]] = list
        for step, keys, values in route.steps(saved[3 * count :]):
            block_grads = [_wide_zeros(block) for block in (*keys, *values)]
            for pair in route.pairs(step):
                grad, out, lse = (pair.rows(tensors[pair.query_index]) for tensors in (grads, outputs, lses))
                query_grad, *key_value_grads = route.kernel.backward(
                    grad,
                    *route.operands(pair, queries, keys, values),
                    out,
                    lse,
                    pair.mask,
                    pair.causal,
                    route.scale,
                )
                pair.rows(query_grads[pair.query_index]).add_(query_grad)
                for total, part in zip(block_grads[pair.key_index :: len(keys)], key_value_grads):
                    if route.key_head_index is None:
                        pair.columns(total).add_(part)
                    else:
                        pair.columns(total).index_add_(1, route.key_head_index, widened(part))
            # A block's gradient follows it round the ring, and one more hop brings it home.
            for total, earlier in zip(block_grads, arriving()):
                total.add_(earlier)
            arriving = route.pass_on(block_grads, step)
        return None, *(grad.to(queries[0].dtype) for grad in (*query_grads, *arriving()))
