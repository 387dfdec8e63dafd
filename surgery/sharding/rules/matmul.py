"""Linear layers, embeddings and matrix products."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._torch import grouped_mm
from surgery.local.idle import nonempty
from surgery.sharding.layout import Layout
from surgery.sharding.plan import Call, Operand, OpPlan, Sharded, rule
from surgery.sharding.rules.common import broadcast_shard, largest, replicas, unless_idle

aten = torch.ops.aten


@rule(F.linear)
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
    if not isinstance(input, Sharded) or max_norm is not None or scale_grad_by_freq or sparse:
        return None
    inputs = [input.local, weight.replicate(input.group)]
    return OpPlan(partial(F.embedding, padding_idx=padding_idx), inputs, call.sharded(input.layout))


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
    if not isinstance(input, Sharded) or input.group.level:
        return None
    if offs is None or bias is not None or (input.ndim, mat2.ndim) != (2, 3):
        return None
    layout = input.layout
    if layout.dim != 0 or not layout.is_contiguous:
        layout = Layout.even(layout.group, 0, input.size(0))
    start, stop = layout.interval

    def kernel(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        return grouped_mm(rows, weights, ends.clamp(start, stop) - start, None, out_dtype)

    inputs = [input.shard(layout), mat2.replicate(layout.group), offs.full()]
    return OpPlan(unless_idle(kernel, layout), inputs, call.sharded(layout))


@rule(aten.mm.default, aten.bmm.default)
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
def add_product(call: Call, *_: Any, **__: Any) -> OpPlan:
    return call.as_given(_added_product)


def _added_product(base: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    result = torch.bmm(a, b) if a.ndim == 3 else torch.mm(a, b)
    if alpha != 1:
        result = result * alpha
    return result if beta == 0 else torch.add(result, base, alpha=beta)  # beta 0 ignores even NaN
