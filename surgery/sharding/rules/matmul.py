"""Linear layers, embeddings and matrix products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._torch import grouped_mm
from surgery.sharding.layout import Layout
from surgery.sharding.pieces import broadcast_piece, largest, nonempty, on_piece, shared_weights
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import ShardedTensor, piece, shared, summed, whole

aten = torch.ops.aten


@rule(F.linear)
def linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """The input's tokens stay cut, or else the weight's outputs or inputs do."""
    leader = largest([input, weight])
    if leader is None or weight.ndim != 2 or (bias is not None and bias.ndim > 1):
        return None
    level, last = leader.cut.group.level, input.ndim - 1
    if isinstance(input, ShardedTensor) and input.cut.group.level == level and input.cut.dim != last:
        layout = input.cut
        weight, bias = shared_weights(layout, weight, bias)
        local = piece(input, layout)
        if isinstance(weight, ShardedTensor):
            return call.wrap(on_piece(lambda x: F.linear(x, weight, bias), local, layout.dim), layout)
        return call.wrap(F.linear(local, weight, bias), layout)

    if not (isinstance(weight, ShardedTensor) and weight.cut.group.level == level):
        layout = leader.cut.at(1)
    elif (layout := weight.cut).dim == 0:
        x, bias = (
            shared(input, layout.group),
            None if bias is None else nonempty(broadcast_piece(bias, layout, 1), 0),
        )
        local = F.linear(x, nonempty(piece(weight, layout), 0), bias)
        return call.wrap(local if layout.lengths[layout.group.rank] else local[..., :0], layout.at(last))
    out = summed(F.linear(piece(input, layout.at(last)), piece(weight, layout)), layout.group)
    return out if bias is None else out + bias.to(out.dtype)


@rule(F.embedding)
def embedding(
    call: Call,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    if not isinstance(input, ShardedTensor) or max_norm is not None or scale_grad_by_freq or sparse:
        return None
    layout = input.cut
    return call.wrap(F.embedding(piece(input, layout), shared(weight, layout.group), padding_idx), layout)


@rule(grouped_mm)
def grouped_product(
    call: Call,
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Any = None,
    out_dtype: Any = None,
) -> Tensor | None:
    """Consecutive groups of rows, which end at ``offs``, each meet a matrix of their own: an expert's."""
    if not isinstance(input, ShardedTensor) or input.cut.group.level:
        return None
    if offs is None or bias is not None or (input.ndim, mat2.ndim) != (2, 3):
        return None
    cut = input.cut
    if (cut.dim, cut.outer) != (0, 1):
        cut = Layout.even(cut.group, 0, input.size(0))
    start, stop = cut.interval
    weights, ends = shared(mat2, cut.group), whole(offs).clamp(start, stop) - start
    local = on_piece(lambda rows: grouped_mm(rows, weights, ends, None, out_dtype), piece(input, cut), 0)
    return call.wrap(local, cut)


@rule(aten.mm.default, aten.bmm.default)
def product(call: Call, a: Tensor, b: Tensor) -> Tensor:
    """A left factor that is cut by rows stays, as queries do in attention; else the larger one does."""
    leader = largest([a, b])
    assert leader is not None
    if isinstance(a, ShardedTensor) and (a.cut.dim, a.cut.group.level) == (
        a.ndim - 2,
        leader.cut.group.level,
    ):
        leader = a
    layout, rows, columns = leader.cut, a.ndim - 2, a.ndim - 1
    if layout.dim < rows:
        return call.wrap(call.func(piece(a, layout), piece(b, layout)), layout)
    if leader is a and layout.dim == rows:
        return call.wrap(call.func(piece(a, layout), shared(b, layout.group)), layout)
    if leader is b and layout.dim == columns:
        return call.wrap(call.func(shared(a, layout.group), piece(b, layout)), layout)
    return summed(call.func(piece(a, layout.at(columns)), piece(b, layout.at(rows))), layout.group)


@rule(aten.addmm.default, aten.baddbmm.default)
def add_product(call: Call, base: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    result = torch.bmm(a, b) if a.ndim == 3 else torch.mm(a, b)
    if alpha != 1:
        result = result * alpha
    return result if beta == 0 else torch.add(result, base, alpha=beta)  # beta 0 ignores even NaN
