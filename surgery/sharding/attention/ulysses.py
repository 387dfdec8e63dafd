"""Attention in which each rank has all keys for some of the heads."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.comm.group import Group
from surgery.comm.redistribute import tracks_grad
from surgery.local.idle import nonempty, on_shard
from surgery.sharding.attention.masks import causal_mask, mask_part, saved_once
from surgery.sharding.attention.reshard import Reshard
from surgery.sharding.attention.rounds import attend_in_rounds

#: Takes which heads they are, and query, key and value.
HeadsKernel = Callable[[slice, Tensor, Tensor, Tensor], Tensor]


def attend_by_heads(reshard: Reshard, group: Group, kernel: HeadsKernel, *shards: Tensor) -> Tensor:
    """Run ``kernel`` on this rank's heads of query, key and value, between the two all-to-alls."""
    if reshard.most_heads and reshard.has_rounds():
        return attend_in_rounds(reshard.rounds, group, partial(_attend, kernel), shards)
    return reshard.to_tokens(_attend(kernel, reshard, *reshard.to_heads(shards, group)), group)


def _attend(kernel: HeadsKernel, reshard: Reshard, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if not reshard.has_whole_groups and (index := reshard.key_head_index(key.device)) is not None:
        key, value = key.index_select(-3, index), value.index_select(-3, index)
    if query.numel():
        return kernel(reshard.attended, query, key, value)
    heads, tokens = query.ndim - 3, query.ndim - 2
    key, value = nonempty(key, heads), nonempty(value, heads)
    return on_shard(
        lambda q: on_shard(lambda q: kernel(reshard.attended, q, key, value), q, tokens), query, heads
    )


def ulysses_attention(
    reshard: Reshard,
    group: Group,
    causal: bool,
    scale: float | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
) -> Tensor:
    ((start, stop),) = reshard.share.queries or ((0, 1),)  # an idle rank computes one query of zeros
    if mask is not None:
        mask = mask_part(mask_part(mask, -3, reshard.share.heads), -2, (start, stop))
    if causal and start:
        keys = reshard.share.keys[-1][1]
        mask, causal = causal_mask(torch.arange(start, stop, device=query.device), keys), False
    in_rounds, first = reshard.most_heads and reshard.has_rounds(), reshard.share.heads[0]
    if in_rounds and mask is not None and tracks_grad(query, key, value):
        mask = saved_once(mask, query.dtype)

    def kernel(heads: slice, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        own, grouped = mask, query.shape[-3] != key.shape[-3]
        if in_rounds and mask is not None:
            own = mask_part(mask, -3, (heads.start - first, heads.stop - first))
        return F.scaled_dot_product_attention(
            query, key, value, own, 0.0, causal, scale=scale, enable_gqa=grouped
        )

    return attend_by_heads(reshard, group, kernel, query, key, value)
