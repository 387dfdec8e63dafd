"""Linear layers, embeddings and matrix products."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._torch import grouped_mm
from surgery.comm.group import Role
from surgery.local.idle import nonempty
from surgery.sharding.layout import Layout
from surgery.sharding.plan import Call, Operand, OpPlan, Sharded, any_size, rule
from surgery.sharding.rules.common import broadcast_shard, largest, replicas, unless_idle

aten = torch.ops.aten

#: A grouped product takes only matrices whose rows start at multiples of this many elements.
GROUPED_ALIGNMENT = 8


@rule(F.linear)
@any_size
def linear(call: Call, input: Operand, weight: Operand, bias: Operand | None = None) -> OpPlan | None:
    """The input's tokens stay sharded, or else the weight's outputs or inputs do."""
    leader = largest([input, weight])
    if leader is None or weight.ndim != 2 or (bias is not None and bias.ndim > 1):
        return None
    level, last = leader.group.level, input.ndim - 1
    if isinstance(input, Sharded) and input.group.level == level and input.layout.dim != last:
        layout = input.layout
        kernel = unless_idle(F.linear, layout) if isinstance(weight, Sharded) else F.linear
        return OpPlan(kernel, [input.local, *replicas(layout, weight, bias)], call.sharded(layout))

    if not (isinstance(weight, Sharded) and weight.group.level == level):
        layout = leader.layout.at(1)
    elif (layout := weight.layout).dim == 0:
        inputs = [input.replicate(layout.group), weight.local, bias and broadcast_shard(bias, layout, 1)]
        return OpPlan(F.linear if layout.length else _no_columns, inputs, call.sharded(layout.at(last)))
    inputs = [input.shard(layout.at(last)), weight.shard(layout), bias and bias.full()]
    return OpPlan(partial(_row_term, layout.group.rank == 0), inputs, call.summed(layout.group))


def _no_columns(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, nonempty(weight, 0), None if bias is None else nonempty(bias, 0))[..., :0]


def _row_term(is_first: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The first rank's term has the bias in it."""
    if bias is not None and bias.requires_grad and torch.is_grad_enabled():
        return F.linear(x, weight, _CountedOnce.apply(bias, is_first, False))
    return F.linear(x, weight, bias if is_first else None)


class _CountedOnce(torch.autograd.Function):
    """Zeros on all ranks but the first. Each has the whole sum's gradient, which passes unchanged."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, is_first: bool, is_adjoint: bool) -> Tensor:
        ctx.adjoint = is_first, not is_adjoint
        return x.view_as(x) if is_first or is_adjoint else torch.zeros_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _CountedOnce.apply(grad, *ctx.adjoint), None, None


@rule(F.embedding)
@any_size
def embedding(
    call: Call,
    input: Operand,
    weight: Operand,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> OpPlan | None:
    if max_norm is not None or scale_grad_by_freq or sparse:
        return None
    if isinstance(weight, Sharded) and not (
        isinstance(input, Sharded) and input.group.level >= weight.group.level
    ):
        return _in_split_table(call, input, weight, padding_idx)
    assert isinstance(input, Sharded)
    inputs = [input.local, weight.replicate(input.group)]
    return OpPlan(partial(F.embedding, padding_idx=padding_idx), inputs, call.sharded(input.layout))


def _in_split_table(call: Call, ids: Operand, table: Sharded, padding_idx: int | None) -> OpPlan | None:
    """Each rank looks up the rows that it has, and gives zeros for the others."""
    layout, rows = table.layout, table.size(0)
    if layout.dim != 0 or not layout.is_contiguous or len(layout.holders) < layout.group.size:
        return None
    start, stop = layout.interval
    is_padded = padding_idx is not None and start <= padding_idx % rows < stop
    own_padding = padding_idx % rows - start if padding_idx is not None and is_padded else None

    def term(ids: Tensor, local: Tensor) -> Tensor:
        # Looking up a whole column refuses an id that is out of range on all ranks alike.
        is_foreign = torch.ones(rows, 1, dtype=torch.bool, device=ids.device)
        is_foreign[start:stop].fill_(False)
        missing = F.embedding(ids, is_foreign)
        return F.embedding((ids - start).clamp(0, stop - start - 1), local, own_padding).masked_fill(
            missing, 0
        )

    return OpPlan(term, [ids.replicate(layout.group), table.local], call.summed(layout.group))


@rule(grouped_mm)
def grouped_product(
    call: Call,
    input: Operand,
    mat2: Operand,
    offs: Operand | None = None,
    bias: Any = None,
    out_dtype: Any = None,
) -> OpPlan | None:
    """Consecutive groups of rows, which end at ``offs``, each meet a matrix of their own: an expert's."""
    if offs is None or bias is not None or (input.ndim, mat2.ndim) != (2, 3):
        return None
    if isinstance(mat2, Sharded) and mat2.group.role is Role.FEATURES and _level(input) <= _level(mat2):
        return _with_split_experts(call, input, mat2, offs, out_dtype)
    if not isinstance(input, Sharded) or (input.group.level and input.layout.dim != 0):
        return None
    layout = input.layout
    if layout.dim != 0 or not layout.is_contiguous:
        layout = Layout.even(layout.group, 0, input.size(0))
    start, stop = layout.interval

    def kernel(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return grouped_mm(rows, weights, ends.clamp(start, stop) - start, None, out_dtype)

    inputs = [input.shard(layout), mat2.replicate(layout.group), offs.full()]
    return OpPlan(unless_idle(kernel, layout), inputs, call.sharded(layout))


def _level(x: Operand) -> int:
    return x.group.level if isinstance(x, Sharded) else -1


def _with_split_experts(call: Call, x: Operand, weights: Sharded, offs: Operand, dtype: Any) -> OpPlan | None:
    """As a column or a row layer."""
    layout, group = weights.layout, weights.group
    if layout.dim == 0 or len(layout.holders) < group.size:
        return None

    def kernel(rows: Tensor, local: Tensor, ends: Tensor) -> Tensor:
        depth, width = (-size % GROUPED_ALIGNMENT for size in local.shape[1:])
        if not depth and not width:
            return grouped_mm(rows.contiguous(), local, ends, None, dtype)
        rows, padded = F.pad(rows, (0, depth)), F.pad(local, (0, width, 0, depth))
        return grouped_mm(rows, padded, ends, None, dtype)[:, : local.size(2)]

    if layout.dim == 2:
        return OpPlan(kernel, [x.replicate(group), weights.local, offs.full()], call.sharded(layout.at(1)))
    return OpPlan(kernel, [x.shard(layout), weights.local, offs.full()], call.summed(group))


@rule(aten.mm.default, aten.bmm.default)
@any_size
def product(call: Call, a: Operand, b: Operand) -> OpPlan:
    """A left factor that is sharded by rows stays, as queries do in attention; else the larger one does."""
    leader, rows, columns = largest([a, b]), a.ndim - 2, a.ndim - 1
    assert leader is not None
    if isinstance(a, Sharded) and (a.layout.dim, a.group.level) == (rows, leader.group.level):
        leader = a
    layout, kernel = leader.layout, torch.mm if a.ndim == 2 else torch.bmm
    if layout.dim < rows:
        return OpPlan(kernel, [a.shard(layout), b.shard(layout)], call.sharded(layout))
    if leader is a and layout.dim == rows:
        return OpPlan(kernel, [a.shard(layout), b.replicate(layout.group)], call.sharded(layout))
    if leader is b and layout.dim == columns:
        return OpPlan(kernel, [a.replicate(layout.group), b.shard(layout)], call.sharded(layout))
    return OpPlan(kernel, [a.shard(layout.at(columns)), b.shard(layout.at(rows))], call.summed(layout.group))


@rule(aten.addmm.default, aten.baddbmm.default)
@any_size
def add_product(call: Call, *_: Any, **__: Any) -> OpPlan:
    return call.as_given(_added_product)


def _added_product(base: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    result = torch.bmm(a, b) if a.ndim == 3 else torch.mm(a, b)
    if alpha != 1:
        result = result * alpha
    return result if beta == 0 else torch.add(result, base, alpha=beta)  # beta 0 ignores even NaN
