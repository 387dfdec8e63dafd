"""Losses, so that logits need not be gathered."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._torch import OpOverload, named_arguments
from surgery.comm.collectives import widened
from surgery.local.idle import on_shard
from surgery.sharding.plan import Call, Operand, OpPlan, Sharded, rule
from surgery.sharding.rules.common import autocast_dtype
from surgery.sharding.rules.pointwise import pointwise

aten = torch.ops.aten

# The operators' codes for ``reduction``.
_NONE, _MEAN = 0, 1
_ELEMENTWISE = ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy")


@rule(
    *(getattr(aten, name + suffix).default for name in _ELEMENTWISE for suffix in ("", "_backward")),
    aten.binary_cross_entropy_with_logits.default,
)
def elementwise_loss(call: Call, *_: Any, **__: Any) -> OpPlan | None:
    if call.arguments["reduction"] == _NONE:
        return pointwise(call)
    return call.as_given(partial(_without_reduction, call.func))


def _without_reduction(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    arguments = named_arguments(op, args, kwargs)
    is_mean, arguments["reduction"] = arguments["reduction"] == _MEAN, _NONE
    if (grad := arguments.get("grad_output")) is None:
        each = op(*arguments.values())
        return each.mean() if is_mean else each.sum()
    shape = torch.broadcast_shapes(arguments["self"].shape, arguments["target"].shape)
    arguments["grad_output"] = (grad / shape.numel() if is_mean else grad).expand(shape)
    return op(*arguments.values())


@rule(F.cross_entropy, F.nll_loss)
def class_loss(
    call: Call,
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> OpPlan | None:
    if not isinstance(input, Sharded) or input.ndim < 2 or input.layout.dim == 1:
        return None
    if target.dtype.is_floating_point or size_average is not None or reduce is not None:
        return None
    dim, layout = input.layout.dim, input.layout.at(max(input.layout.dim - 1, 0))
    loss: Callable[..., Tensor] = call.func
    options: dict[str, Any] = {"label_smoothing": label_smoothing} if label_smoothing else {}

    def losses(local: Tensor, own: Tensor, weight: Tensor | None) -> Tensor:
        def each(scores: Tensor) -> Tensor:
            labels = own if own.numel() else own.new_zeros(scores.select(1, 0).shape)
            return loss(scores, labels, weight, None, ignore_index, None, "none", **options).unsqueeze(1)

        return on_shard(each, local, dim).squeeze(1)

    inputs = [input.local, target.shard(layout), weight and weight.replicate(layout.group)]
    if reduction == "none":
        return OpPlan(losses, inputs, call.sharded(layout))
    dtype = autocast_dtype(lambda x: loss(x, x.new_zeros(x.shape[1:], dtype=torch.int64)), input)
    total = OpPlan(lambda *shards: widened(losses(*shards)).sum(), inputs, call.summed(layout.group))
    if reduction == "sum":
        return OpPlan(lambda total: total.to(dtype), [total.given])

    def mean(total: Tensor, labels: Tensor, weight: Tensor | None) -> Tensor:
        counts = labels != ignore_index
        return (
            total / (counts if weight is None else widened(weight)[labels.long() * counts] * counts).sum()
        ).to(dtype)

    return OpPlan(mean, [total.given, target.full(), weight and weight.full()])
