"""Scaled dot-product attention, and ``nn.MultiheadAttention``."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._meta import dense_meta
from surgery._torch import opened
from surgery.comm.group import Role
from surgery.local.attention import AttentionKernel, fused_kernel
from surgery.local.idle import nonempty
from surgery.sharding.attention.grid import AttentionGrid
from surgery.sharding.attention.masks import causal_mask
from surgery.sharding.attention.reshard import Reshard, Tokens, attention_like, token_layout
from surgery.sharding.attention.ring import Ring
from surgery.sharding.attention.ulysses import ulysses_attention
from surgery.sharding.layout import Layout
from surgery.sharding.masks.tensor import LazyMask
from surgery.sharding.plan import (
    SUBSTITUTES,
    AnyPlan,
    Call,
    Decomposition,
    Input,
    Move,
    Operand,
    OpPlan,
    Sharded,
    any_size,
    rule,
    with_rules,
)
from surgery.sharding.rules.common import Kernel, broadcast_shard, largest, unless_idle

SUBSTITUTES[F.multi_head_attention_forward] = opened(F.multi_head_attention_forward)


@rule(F.scaled_dot_product_attention)
@any_size
def attention(
    call: Call,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> AnyPlan | None:
    if dropout_p:
        # Only torch's own steps draw the same numbers. On a CPU they have rules; a fused kernel gathers.
        return Decomposition.TORCH
    if (layout := _query_layout(query, key, value)) is None or call.out.shape[:-1] != query.shape[:-1]:
        return None
    dtypes = [x and _autocast(x).dtype for x in (query, key, value, attn_mask)]
    if len(set(dtypes[:3])) > 1 or (is_causal and attn_mask is not None):
        return None

    grid, options = call.context.attention, (query, key, value, attn_mask, is_causal, scale)
    if grid is not None and _can_reshard(grid, layout, query, key, value):
        kernel, inputs, layout = _resharded(grid, *options)
    else:
        kernel, inputs = _in_place(call, layout, *options, enable_gqa)
    if dtypes != [x and x.dtype for x in (query, key, value, attn_mask)]:
        kernel = partial(_cast, kernel, dtypes)
    if attn_mask and attn_mask.is_formula:  # it has to see what is done with it
        kernel = partial(with_rules, kernel)
    return OpPlan(
        kernel, inputs, call.sharded(layout, attention_like(_autocast(query).geometry, value.size(-1)))
    )


def _query_layout(query: Operand, key: Operand, value: Operand) -> Layout | None:
    """The query's own layout if it can be attended with, or else an even one of its tokens."""
    tokens = query.ndim - 2
    if (leader := largest([query, key, value])) is None:
        return None
    group = leader.group
    if isinstance(query, Sharded) and query.group.level == group.level:
        layout = query.layout
    elif group.level and leader.ndim == query.ndim and leader.layout.size == query.size(leader.layout.dim):
        layout = leader.layout
    else:
        return Layout.even(group, tokens, query.size(tokens))
    if layout.dim == tokens:
        return layout
    heads = tokens - 1
    batched_alike = key.shape[:-2] == value.shape[:-2] and key.shape[:-3] == query.shape[:-3]
    if (
        layout.dim > tokens
        or key.ndim != query.ndim
        or not batched_alike
        or key.size(heads) > query.size(heads)
    ):
        return Layout.even(group, tokens, query.size(tokens))
    fair = layout.outer * -(-layout.period // group.size)
    if group.role is Role.FEATURES and (len(layout.holders) == 1 or max(layout.lengths) > fair):
        return Layout.even(group, heads, query.size(heads))  # as when q, k and v came from one projection
    return layout


def _autocast(x: Operand) -> Operand:
    """As autocast would hand it to the kernel."""
    device = x.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return x
    is_cast = x.dtype.is_floating_point and x.dtype != torch.float64
    return replace(x, geometry=x.geometry._replace(dtype=torch.get_autocast_dtype(device))) if is_cast else x


def _cast(kernel: Kernel, dtypes: list[Any], *tensors: Tensor | None) -> Tensor:
    """Before the exchange, so that less travels."""
    return kernel(*(None if x is None else x.to(dtype) for x, dtype in zip(tensors, dtypes)))


def _can_reshard(grid: AttentionGrid, layout: Layout, query: Operand, key: Operand, value: Operand) -> bool:
    """Keys that every rank has whole, as in cross-attention, are not exchanged."""
    return (
        (layout.group, layout.dim, layout.outer) == (grid.group, query.ndim - 2, 1)
        and query.ndim == key.ndim == value.ndim >= 3
        and key.size(-3) == value.size(-3)
        and (isinstance(key, Sharded) or isinstance(value, Sharded))
    )


def _resharded(
    grid: AttentionGrid,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
    causal: bool,
    scale: float | None,
) -> tuple[Kernel, list[Input | None], Layout]:
    group, operands = grid.group, (query, key, value)
    fused = _ring_kernel(query, key, value, mask) if grid.ring.size > 1 else None
    grid = grid.in_one_row() if fused is None else grid
    layouts = [
        token_layout(x.layout if isinstance(x, Sharded) else None, x.shape, group) for x in (query, key, key)
    ]
    # With no mask the order of the tokens does not matter, so each rank's can stay together.
    orders = [layout if causal or mask else layout.in_one_segment() for layout in layouts]
    tokens = [Tokens(x.geometry, order.spans) for x, order in zip(operands, orders)]
    reshard = Reshard.of(grid.rows, group.rank, grid.heads, *tokens, causal)
    if fused is None:
        kernel: Kernel = partial(ulysses_attention, reshard, group, causal, scale)
    else:
        kernel = Ring(
            reshard, grid, fused, mask is not None, causal, key.size(-1) ** -0.5 if scale is None else scale
        )
    return kernel, [*map(Operand.shard, operands, layouts), mask and mask.replicate(group)], layouts[0]


def _ring_kernel(
    query: Operand, key: Operand, value: Operand, mask: Operand | None
) -> AttentionKernel | None:
    """None where the fused kernels can't serve: they broadcast no batch and give a mask no gradient."""
    if (
        query.ndim > 4
        or not query.shape[:-3] == key.shape[:-3] == value.shape[:-3]
        or (mask and mask.tracked)
    ):
        return None
    cast: list[Any] = [x and _autocast(x) for x in (query, mask)]
    return fused_kernel(*cast)


def _in_place(
    call: Call,
    layout: Layout,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> tuple[Kernel, list[Input | None]]:
    """Each rank attends with its own queries. If it is the tokens that are sharded, it fetches all keys."""
    dim, ndim, pick = layout.dim, query.ndim, None
    if dim == ndim - 2:
        blocks = [x.replicate(layout.group) for x in (key, value)]
    elif key.size(dim) != layout.size:
        blocks, pick = _for_own_heads(call, key, value, layout)
    else:
        blocks = [x.shard(layout) for x in (key, value)]

    own_mask = mask and broadcast_shard(mask, layout, ndim)

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        if isinstance(mask, LazyMask) and own_mask and own_mask.move is Move.SHARD:
            mask = _shard_of(mask, own_mask.target) if layout.length else None
        if pick is not None:
            key, value = pick(key, value)
        if not layout.length:
            key, value = nonempty(key, dim), nonempty(value, dim)
            mask = mask if mask is None or mask.ndim < ndim - dim else nonempty(mask, dim - ndim + mask.ndim)
        if as_mask := causal and dim == ndim - 2:
            positions = layout.at(0).take(torch.arange(layout.size, device=query.device))
            mask = causal_mask(nonempty(positions, 0), key.size(-2))
        is_causal = causal and not as_mask
        return F.scaled_dot_product_attention(
            query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=grouped
        )

    return unless_idle(attend, layout), [
        query.shard(layout),
        *blocks,
        mask.given if mask and mask.is_formula else own_mask,
    ]


def _shard_of(mask: LazyMask, layout: Layout) -> LazyMask:
    formula = mask.formula
    return LazyMask(
        formula.remembering(layout, lambda: formula.along(layout.dim, layout.take, layout.length))
    )


def _for_own_heads(
    call: Call, key: Operand, value: Operand, layout: Layout
) -> tuple[list[Input], Callable[..., Any]]:
    """The grouped keys and values that this rank needs, and what picks a head of them for each query head."""
    group, dim, count = layout.group, layout.dim, key.size(layout.dim)
    served = layout.size // count
    wanted = [(0, count)] * group.size
    if layout.is_contiguous:
        wanted = [(start // served, -(-stop // served)) for start, stop in layout.intervals]

    def fetched(x: Operand) -> Input:
        if isinstance(x, Sharded) and (x.group, x.layout.dim, x.layout.outer) == (group, dim, 1):
            return x.fetch(wanted)
        held = Layout.even(group, dim, count)
        even = OpPlan(Tensor.contiguous, [x.shard(held)], call.sharded(held, dense_meta(x.shape, x.dtype)))
        return Input(even, Move.FETCH, held.fetching(wanted))

    def pick(*blocks: Tensor) -> list[Tensor]:
        heads = layout.at(0).take(torch.arange(layout.size, device=blocks[0].device))
        return [block.index_select(dim, heads // served - wanted[group.rank][0]) for block in blocks]

    return [fetched(key), fetched(value)], pick
