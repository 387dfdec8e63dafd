"""``flex_attention`` on some of the heads or samples, with the mask and the score function of just those."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from surgery._meta import Geometry, dense_meta
from surgery._tree import map_result
from surgery.comm.group import Group
from surgery.comm.intervals import Interval
from surgery.local.idle import nonempty
from surgery.sharding.attention.reshard import attention_like
from surgery.sharding.attention.tokens import attend_on_tokens, leader_of
from surgery.sharding.layout import Layout
from surgery.sharding.subclass import ShardedTensor
from surgery.sharding.tensor import local_shard, replicated, settled, wrap

_BATCH, _HEADS = 0, 1


@dataclass(frozen=True)
class _Flex:
    """The operator, and its arguments after query, key and value.

    ``block_mask`` ends with the mask's function. The buffers are what the two functions close over.
    """

    operator: Callable[..., Any]
    score_mod: Callable[..., Tensor]
    block_mask: tuple[Any, ...]
    scale: float
    kernel_options: dict[str, Any]
    score_mod_other_buffers: tuple[Any, ...] = ()
    mask_mod_other_buffers: tuple[Any, ...] = ()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        """The output, and each query's log-sum-exp and largest score."""
        operator, *arguments = vars(self).values()
        results: Sequence[Tensor] = operator(query, key, value, *arguments)
        return results

    def part(self, group: Group, dim: int, span: Interval) -> "_Flex":
        """The call for the samples or heads in ``span``. An idle rank gets the first, to run on zeros."""
        start, stop = span if span[0] < span[1] else (0, 1)

        def shifted(function: Callable[..., Tensor], at: int) -> Callable[..., Tensor]:
            return lambda *args: function(*args[:at], args[at] + start, *args[at + 1 :])

        def own_blocks(table: Tensor) -> Tensor:
            table = replicated(table, group)
            if table.size(dim) == 1:
                return table
            return table.index_select(dim, torch.arange(start, stop, device=table.device) % table.size(dim))

        def whole(buffers: tuple[Any, ...]) -> Any:
            return map_result(lambda buffer: replicated(buffer, group), buffers)

        *tables, mask_mod = self.block_mask
        return replace(
            self,
            score_mod=shifted(self.score_mod, 1 + dim),
            block_mask=(*map_result(own_blocks, tables), shifted(mask_mod, dim)),
            score_mod_other_buffers=whole(self.score_mod_other_buffers),
            mask_mod_other_buffers=whole(self.mask_mod_other_buffers),
        )


def flex_attention(
    operator: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...] | None:
    """None if query, key and value are all whole."""
    tensors, flex = [settled(x) for x in (query, key, value)], _Flex(operator, *args, **kwargs)
    if (leader := leader_of(tensors)) is None:
        return None
    query, group, layout = tensors[0], leader.group, leader.spec.layout
    if layout.dim in (_BATCH, _HEADS) and (group.level or layout.is_contiguous):
        is_fair = layout.is_contiguous and (layout.dim == _BATCH or len(layout.holders) > 1)
        if not is_fair or layout.size != query.size(layout.dim):
            layout = Layout.even(group, layout.dim, query.size(layout.dim))
        local, *statistics = _in_place(flex, layout, *tensors)
        out: Tensor = wrap(local, layout, attention_like(Geometry.of(query), local.size(-1)), leader.context)
    else:
        layout, rounds = Layout.even(group, _HEADS, query.size(_HEADS)), []

        def attend(heads: slice, *shares: Tensor) -> Tensor:
            out, *own = flex.part(group, _HEADS, (heads.start, heads.stop))(*shares)
            rounds.append(own)
            return out

        out = attend_on_tokens(attend, leader, tensors)
        statistics = [torch.cat(parts, _HEADS) for parts in zip(*rounds)] if rounds[1:] else rounds[0]
    return out, *(_per_query(x, layout, query, leader) for x in statistics)


def _in_place(flex: _Flex, layout: Layout, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Each rank attends with its own samples or heads."""
    group, dim = layout.group, layout.dim
    served = layout.size // key.size(dim)  # by one key head, or by keys that are broadcast over the batch

    def own(x: Tensor) -> Tensor:
        if not any(bound % served for bound in layout.bounds):
            return local_shard(x, Layout(group, dim, tuple(bound // served for bound in layout.bounds)))
        positions = torch.arange(*layout.interval, device=x.device)
        return replicated(x, group).index_select(dim, positions // served)

    shards = (nonempty(x, dim) for x in (local_shard(query, layout), own(key), own(value)))
    out, *statistics = flex.part(group, dim, layout.interval)(*shards)
    return [out.narrow(dim, 0, layout.length), *statistics]


def _per_query(local: Tensor, layout: Layout, query: Tensor, leader: ShardedTensor) -> Tensor:
    """A statistic stays where it was computed, since few models read it."""
    like = dense_meta(query.shape[:-1], local.dtype)
    return wrap(local.narrow(layout.dim, 0, layout.length), layout, like, leader.context)
