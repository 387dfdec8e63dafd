"""Softmax and its logarithm. Along the sharded dim they are reductions, which have rules of their own."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from surgery.comm.collectives import widened
from surgery.sharding.plan import Call, OpPlan, any_size, rule
from surgery.sharding.rules.reductions import along_other_dims

aten = torch.ops.aten


def _shifted(x: Tensor, dim: int) -> Tensor:
    return (wide := widened(x)) - wide.amax(dim, True)


def _softmax(x: Tensor, dim: int) -> Tensor:
    powers = _shifted(x, dim).exp()
    return powers / powers.sum(dim, True)


def _safe_softmax(x: Tensor, dim: int) -> Tensor:
    """Zeros where all scores are masked."""
    top = (wide := widened(x)).amax(dim, True)
    powers = (wide - top).exp()
    return (powers / powers.sum(dim, True)).masked_fill(top == -torch.inf, 0)


def _log_softmax(x: Tensor, dim: int) -> Tensor:
    return (shifted := _shifted(x, dim)) - shifted.exp().sum(dim, True).log()


def _softmax_backward(grad: Tensor, out: Tensor, dim: int) -> Tensor:
    products = widened(grad) * out
    return products - out * products.sum(dim, True)


def _log_softmax_backward(grad: Tensor, out: Tensor, dim: int) -> Tensor:
    return grad - widened(out).exp() * widened(grad).sum(dim, True)


_FORMULAS: dict[Any, Any] = {
    aten._softmax.default: _softmax,
    aten._safe_softmax.default: _safe_softmax,
    aten._log_softmax.default: _log_softmax,
    aten._softmax_backward_data.default: _softmax_backward,
    aten._log_softmax_backward_data.default: _log_softmax_backward,
}


@rule(*_FORMULAS)
@any_size
def softmax(call: Call, *_: Any, **__: Any) -> OpPlan | None:
    if (plan := along_other_dims(call)) or not call.tensors[0].dtype.is_floating_point:
        return plan
    formula, dtype = partial(_FORMULAS[call.func], dim=call.arguments["dim"]), call.out.dtype
    return OpPlan(lambda *tensors: formula(*tensors).to(dtype).contiguous(), [x.given for x in call.tensors])
