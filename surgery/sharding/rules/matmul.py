"""Linear layers and matrix products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.sharding.pieces import largest, shared_weights
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import ShardedTensor, piece, shared, summed

aten = torch.ops.aten


@rule(F.linear)
def linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not isinstance(input, ShardedTensor) or input.cut.dim == input.ndim - 1:
        return None
    if bias is not None and bias.ndim > 1:
        return None
    layout = input.cut
    return call.wrap(F.linear(piece(input, layout), *shared_weights(layout, weight, bias)), layout)


@rule(aten.mm.default, aten.bmm.default)
def product(call: Call, a: Tensor, b: Tensor) -> Tensor:
    """A left factor that is cut by rows stays, as queries do in attention; else the larger one does."""
    leader = a if isinstance(a, ShardedTensor) and a.cut.dim == a.ndim - 2 else largest([a, b])
    assert leader is not None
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
