"""Scaled dot-product attention, and ``nn.MultiheadAttention``."""

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._torch import opened, without_torch_function
from surgery._tree import map_operands
from surgery.comm.collectives import tracks_grad
from surgery.comm.group import Level
from surgery.comm.kernels import Kernel, fused_kernel
from surgery.sharding.attention.grid import AttentionGrid
from surgery.sharding.attention.masks import causal_mask
from surgery.sharding.attention.reshard import Reshard, attention_like
from surgery.sharding.attention.ring import ring_attention
from surgery.sharding.attention.ulysses import ulysses_attention
from surgery.sharding.layout import Layout
from surgery.sharding.pieces import broadcast_piece, largest, nonempty, on_piece
from surgery.sharding.table import SUBSTITUTES, Call, rule
from surgery.sharding.tensor import ShardedTensor, piece, shared, with_plain_gradient, wrap

SUBSTITUTES[F.multi_head_attention_forward] = opened(F.multi_head_attention_forward)


@rule(F.scaled_dot_product_attention)
def attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if dropout_p:
        # Only torch's own steps draw its noise. On the CPU they all have rules; a fused kernel gathers.
        args, kwargs = map_operands(with_plain_gradient, call.args, call.kwargs)
        with without_torch_function():
            out: Tensor = call.func(*args, **kwargs)
        return out
    if (cut := _query_cut(query, key, value)) is None or call.out.shape[:-1] != query.shape[:-1]:
        return None
    query, key, value = map(_autocast, (query, key, value))
    mask = None if attn_mask is None else _autocast(attn_mask)
    if not query.dtype == key.dtype == value.dtype or (is_causal and mask is not None):
        return None

    grid = call.context.attention
    if grid is None or not _can_reshard(grid, cut, query, key, value):
        local = _attend_in_place(cut, query, key, value, mask, is_causal, scale, enable_gqa)
    else:
        kernel = _ring_kernel(query, key, value, mask) if grid.ring.size > 1 else None
        if kernel is None:
            grid = AttentionGrid.one_row(grid.group)
        reshard = Reshard(grid, query, key, value, is_causal)
        cut, mask = reshard.query_cut, None if mask is None else shared(mask, grid.group)
        if kernel is None:
            local = ulysses_attention(reshard, mask, is_causal, scale)
        else:
            local = ring_attention(reshard, grid, kernel, mask, is_causal, scale)
    return wrap(local, cut, attention_like(query, value.size(-1)), call.context)


def _query_cut(query: Tensor, key: Tensor, value: Tensor) -> Layout | None:
    """The query's own cut if it can be attended with, or else an even one of its tokens."""
    tokens = query.ndim - 2
    if (leader := largest([query, key, value])) is None:
        return None
    group = leader.cut.group
    if isinstance(query, ShardedTensor) and query.cut.group.level == group.level:
        cut = query.cut
    elif group.level and leader.ndim == query.ndim and leader.cut.size == query.size(leader.cut.dim):
        cut = leader.cut
    else:
        return Layout.even(group, tokens, query.size(tokens))
    if cut.dim == tokens:
        return cut
    heads = tokens - 1
    batched_alike = key.shape[:-2] == value.shape[:-2] and key.shape[:-3] == query.shape[:-3]
    if cut.dim > tokens or key.ndim != query.ndim or not batched_alike or key.size(heads) > query.size(heads):
        return Layout.even(group, tokens, query.size(tokens))
    is_lopsided = len(cut.holders) == 1 or max(cut.lengths) > cut.outer * -(-cut.period // group.size)
    if group.level is Level.FEATURES and is_lopsided:  # as when q, k and v came from one projection
        return Layout.even(group, heads, query.size(heads))
    return cut


def _ring_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Kernel | None:
    """None where the fused kernels can't serve: they broadcast no batch and give a mask no gradient."""
    if query.ndim > 4 or not query.shape[:-3] == key.shape[:-3] == value.shape[:-3]:
        return None
    return None if mask is not None and tracks_grad(mask) else fused_kernel(query, mask)


def _autocast(tensor: Tensor) -> Tensor:
    """Cast before the exchange, as autocast would after it."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _can_reshard(grid: AttentionGrid, cut: Layout, query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Keys that every rank has whole, as in cross-attention, are not exchanged."""
    return (
        (cut.group, cut.dim, cut.outer) == (grid.group, query.ndim - 2, 1)
        and query.ndim == key.ndim == value.ndim >= 3
        and key.size(-3) == value.size(-3)
        and (isinstance(key, ShardedTensor) or isinstance(value, ShardedTensor))
    )


def _attend_in_place(
    cut: Layout,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor:
    """Each rank attends with its own queries. If it is the tokens that are cut, it fetches all keys."""
    ndim = query.ndim
    if mask is not None:
        mask = broadcast_piece(mask, cut, ndim)
    if cut.dim == ndim - 2:
        key, value = shared(key, cut.group), shared(value, cut.group)
        if causal:
            positions = cut.at(0).take(torch.arange(cut.size, device=query.device))
            mask, causal = causal_mask(positions, key.size(-2)), False
    elif key.size(cut.dim) != cut.size:
        key, value = (nonempty(_for_own_heads(tensor, cut), cut.dim) for tensor in (key, value))
    else:
        key, value = (nonempty(piece(tensor, cut), cut.dim) for tensor in (key, value))
    if mask is not None and mask.ndim >= ndim - cut.dim:
        mask = nonempty(mask, cut.dim - ndim + mask.ndim)

    def attend(queries: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(
            queries, key, value, mask, 0.0, causal, scale=scale, enable_gqa=grouped
        )

    return on_piece(attend, piece(query, cut), cut.dim)


def _for_own_heads(key: Tensor, cut: Layout) -> Tensor:
    """Of grouped keys or values, one head for each of this rank's query heads."""
    count = key.size(cut.dim)
    served = cut.size // count
    own = isinstance(key, ShardedTensor) and (key.cut.group, key.cut.dim, key.cut.outer) == (
        cut.group,
        cut.dim,
        1,
    )
    held = key.cut if own and isinstance(key, ShardedTensor) else Layout.even(cut.group, cut.dim, count)
    wanted = [(a // served, -(-b // served)) if cut.outer == 1 else (0, count) for a, b in cut.intervals]
    index = cut.at(0).take(torch.arange(cut.size, device=key.device)) // served - wanted[cut.group.rank][0]
    return held.fetch(piece(key, held), wanted).index_select(cut.dim, index)
