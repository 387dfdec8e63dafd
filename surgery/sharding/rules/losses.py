"""Losses, so that logits need not be gathered."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._meta import dense_meta
from surgery._torch import OpOverload, named_arguments
from surgery.comm.collectives import widened
from surgery.local.idle import nonempty, on_shard
from surgery.sharding.layout import Layout
from surgery.sharding.plan import Call, Operand, OpPlan, Sharded, rule, with_rules
from surgery.sharding.rules.common import autocast_dtype, largest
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
    if input.ndim < 2 or size_average is not None or reduce is not None:
        return None
    loss: Callable[..., Tensor] = call.func
    weights = weight and weight.full()
    dtype = autocast_dtype(lambda x: loss(x, x.new_zeros(x.shape[1:], dtype=torch.int64)), input)
    if target.dtype.is_floating_point:
        kernel = partial(with_rules, _soft_labels, label_smoothing, reduction, dtype)
        return OpPlan(kernel, [input.given, target.given, weights]) if loss is F.cross_entropy else None

    def reduced(total: Tensor, labels: Tensor, weight: Tensor | None) -> Tensor:
        if reduction == "mean":
            counts = labels != ignore_index
            shares = counts if weight is None else label_weights(labels, weight, input.size(1), ignore_index)
            total = total / shares.sum()
        return total.to(dtype)

    if (leader := largest([input, target])) is None:
        return None
    if leader is input and leader.layout.dim == 1:
        each = _across_classes(call, leader, target, weight, ignore_index, label_smoothing)
        total = each if reduction == "none" else OpPlan(torch.sum, [each.given])
        return OpPlan(partial(with_rules, reduced), [total.given, target.given, weights])

    layout = leader.layout.at(max(leader.layout.dim - 1, 0)) if leader is input else leader.layout
    dim = layout.dim + (layout.dim > 0)
    options: dict[str, Any] = {"label_smoothing": label_smoothing} if label_smoothing else {}

    def losses(local: Tensor, own: Tensor, weight: Tensor | None) -> Tensor:
        def each(scores: Tensor) -> Tensor:
            labels = own if own.numel() else own.new_zeros(scores.select(1, 0).shape)
            return loss(scores, labels, weight, None, ignore_index, None, "none", **options).unsqueeze(1)

        return on_shard(each, local, dim).squeeze(1)

    inputs = [input.shard(layout.at(dim)), target.shard(layout), weight and weight.replicate(layout.group)]
    if reduction == "none":
        return OpPlan(losses, inputs, call.sharded(layout))
    total = OpPlan(lambda *shards: widened(losses(*shards)).sum(), inputs, call.summed(layout.group))
    return OpPlan(partial(with_rules, reduced), [total.given, target.given, weights])


def _across_classes(
    call: Call, x: Sharded, target: Operand, weight: Operand | None, ignore_index: int, smoothing: float
) -> OpPlan:
    """Each sample's loss. Only its log-sum-exp and its label's score are summed over the ranks."""
    layout, classes, normalises = x.layout, x.size(1), call.func is F.cross_entropy
    if not layout.is_contiguous:
        layout = Layout.even(layout.group, 1, classes)
    start, stop = layout.interval

    def own_terms(local: Tensor, labels: Tensor) -> Tensor:
        own = (labels.long() - start).masked_fill((labels < start) | (labels >= stop), -1)
        return widened(F.nll_loss(nonempty(local, 1), own, ignore_index=-1, reduction="none"))

    def losses(terms: Tensor, scores: Tensor, labels: Tensor, weight: Tensor | None) -> Tensor:
        scores, ignored = widened(scores), labels == ignore_index
        scale = scores.logsumexp(1) if normalises else 0
        each = (terms + scale) * label_weights(labels, weight, classes, ignore_index)
        if smoothing:
            weighted = scores if weight is None else scores * _by_class(weight, scores)
            spread = scale * (classes if weight is None else weight.sum()) - weighted.sum(1)
            each = (1 - smoothing) * each + smoothing / classes * spread
        return each.masked_fill(ignored, 0)

    like = dense_meta(tuple(target.shape), torch.promote_types(x.dtype, torch.float32))
    terms = OpPlan(own_terms, [x.shard(layout), target.replicate(layout.group)], call.summed(x.group, like))
    return OpPlan(partial(with_rules, losses), [terms.given, x.given, target.given, weight and weight.full()])


def label_weights(labels: Tensor, weight: Tensor | None, classes: int, ignore_index: int) -> Tensor:
    """0 where a label is ignored. Looking them up refuses one that is out of range on all ranks alike."""
    counts = labels != ignore_index
    table = torch.ones(classes, dtype=torch.bool, device=labels.device) if weight is None else widened(weight)
    return F.embedding(labels.long() * counts, table[:, None]).squeeze(-1) * counts


def _soft_labels(
    smoothing: float, reduction: str, dtype: torch.dtype, x: Tensor, target: Tensor, weight: Tensor | None
) -> Tensor:
    target = target * (1 - smoothing) + smoothing / x.size(1) if smoothing else target
    terms = widened(x).log_softmax(1) * (target if weight is None else target * _by_class(weight, x))
    each = -terms.sum(1)
    total = each if reduction == "none" else each.mean() if reduction == "mean" else each.sum()
    return total.to(torch.promote_types(dtype, target.dtype))


def _by_class(weight: Tensor, like: Tensor) -> Tensor:
    return weight.view(-1, *[1] * (like.ndim - 2))
