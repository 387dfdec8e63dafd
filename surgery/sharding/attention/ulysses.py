"""Attention in which each rank has all keys for some of the heads."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.comm.group import Group
from surgery.local.idle import nonempty, on_shard
from surgery.sharding.attention.masks import causal_mask, mask_part
from surgery.sharding.attention.reshard import Reshard


def attend_by_heads(
    reshard: Reshard, group: Group, kernel: Callable[[Tensor, Tensor, Tensor], Tensor], *shards: Tensor
) -> Tensor:
    """Run ``kernel`` on this rank's heads of query, key and value, between the two all-to-alls."""
    query, key, value = reshard.to_heads(shards, group)
    if not reshard.has_whole_groups and (index := reshard.key_head_index(key.device)) is not None:
        key, value = key.index_select(-3, index), value.index_select(-3, index)
    if query.numel():
        return reshard.to_tokens(kernel(query, key, value), group)
    heads, tokens = query.ndim - 3, query.ndim - 2
    key, value = nonempty(key, heads), nonempty(value, heads)
    out = on_shard(lambda q: on_shard(lambda q: kernel(q, key, value), q, tokens), query, heads)
    return reshard.to_tokens(out, group)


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

    def kernel(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        grouped = query.size(-3) != key.size(-3)
        return F.scaled_dot_product_attention(
            query, key, value, mask, 0.0, causal, scale=scale, enable_gqa=grouped
        )

    return attend_by_heads(reshard, group, kernel, query, key, value)
