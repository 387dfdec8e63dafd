"""Scaled dot-product attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.sharding.rules.common import broadcast_piece, nonempty, on_piece
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import ShardedTensor, piece, shared


@rule(F.scaled_dot_product_attention)
def attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor | None:
    """Each rank attends with its own queries. If the tokens are sharded, it fetches all keys and values."""
    if not isinstance(query, ShardedTensor) or dropout_p or call.out.shape[:-1] != query.shape[:-1]:
        return None
    layout, ndim = query.cut, query.ndim
    if layout.dim == ndim - 2:
        key, value = shared(key, layout.group), shared(value, layout.group)
        if is_causal:
            rows = layout.at(0).take(torch.arange(layout.size, device=query.device))
            attn_mask, is_causal = rows[:, None] >= torch.arange(key.size(-2), device=query.device), False
        elif attn_mask is not None:
            attn_mask = broadcast_piece(attn_mask, layout, ndim)
    elif layout.dim < ndim - 2 and key.shape[:-2] == value.shape[:-2] == query.shape[:-2]:
        key, value = (nonempty(piece(tensor, layout), layout.dim) for tensor in (key, value))
        if attn_mask is not None:
            attn_mask = broadcast_piece(attn_mask, layout, ndim)
    else:
        return None

    if attn_mask is not None and attn_mask.ndim >= ndim - layout.dim:
        attn_mask = nonempty(attn_mask, layout.dim - ndim + attn_mask.ndim)
    local = on_piece(
        lambda queries: call.func(queries, key, value, attn_mask, 0.0, is_causal, **options),
        piece(query, layout),
        layout.dim,
    )
    return call.wrap(local, layout)
