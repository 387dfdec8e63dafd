"""Attention in which each rank has all keys for some of the heads."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.sharding.attention.masks import causal_mask, mask_part
from surgery.sharding.attention.reshard import Reshard
from surgery.sharding.pieces import nonempty, on_piece


def attend_by_heads(reshard: Reshard, kernel: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    """Run ``kernel`` on this rank's heads, between the two all-to-alls."""
    (query,), (key,), (value,) = reshard.to_heads()
    if not reshard.has_whole_groups() and (index := reshard.key_head_index(key.device)) is not None:
        key, value = key.index_select(-3, index), value.index_select(-3, index)
    heads, tokens = query.ndim - 3, query.ndim - 2
    key, value = nonempty(key, heads), nonempty(value, heads)
    out = on_piece(lambda q: on_piece(lambda q: kernel(q, key, value), q, tokens), query, heads)
    return reshard.to_tokens([out])


def ulysses_attention(reshard: Reshard, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    ((start, stop),) = reshard.share.queries
    if start == stop:  # an idle rank computes one query of zeros
        start, stop = 0, 1
    if mask is not None:
        mask = mask_part(mask_part(mask, -3, reshard.share.heads), -2, (start, stop))

    def kernel(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        options: dict[str, Any] = {"attn_mask": mask, "is_causal": causal}
        if causal and start:
            options = {"attn_mask": causal_mask(torch.arange(start, stop, device=query.device), key.size(-2))}
        grouped = query.size(-3) != key.size(-3)
        return F.scaled_dot_product_attention(query, key, value, **options, scale=scale, enable_gqa=grouped)

    return attend_by_heads(reshard, kernel)
