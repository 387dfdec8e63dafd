"""Which operations start a stretch, go on with one, or end it. A handler that declines gives None."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._meta import dense_meta
from surgery._tree import map_operands, operands
from surgery.comm.collectives import widened
from surgery.comm.group import Role
from surgery.sharding.deferred.recording import (
    HANDLERS,
    can_join,
    ended,
    functions_named,
    handles,
    is_readable,
    node_of,
    recorded,
    without_tensors,
    without_tokens,
)
from surgery.sharding.deferred.steps import Step
from surgery.sharding.deferred.tensor import Deferred
from surgery.sharding.fully_sharded import is_shared_by_replicas
from surgery.sharding.rules.losses import label_weights
from surgery.sharding.rules.pointwise import ELEMENTWISE
from surgery.sharding.subclass import ShardedTensor

_WHOLE = slice(None)


# Matrix products.


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    return F.linear, input, weight, bias, 0


def _matmul(input: Any, other: Any) -> Any:
    return torch.matmul, input, other, None, 1


def _mm(input: Any, mat2: Any) -> Any:
    return (torch.matmul, input, mat2, None, 1) if input.ndim == 2 else None


def _addmm(input: Any, mat1: Any, mat2: Any) -> Any:
    return (_bias_last, mat1, mat2, input, 1) if mat1.ndim == 2 else None


def _bias_last(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, x, weight)


#: Each gives a function of the input, the weight and any bias, then these, and the weight's dim of outputs.
PRODUCTS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    Tensor.__matmul__: _matmul,
    torch.mm: _mm,
    Tensor.mm: _mm,
    torch.addmm: _addmm,
}


def product(tokens: Callable[[Tensor], int] | None, func: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
    """With ``tokens``, which gives the length of a chunk for an input, it may start a stretch."""
    try:
        function, x, weight, bias, outputs = PRODUCTS[func](*args, **kwargs)
    except (TypeError, AttributeError):
        return None
    if not isinstance(x, Tensor) or not is_readable(weight) or weight.ndim != 2:
        return None
    width, depth = weight.size(outputs), weight.size(1 - outputs)
    if isinstance(x, Deferred):
        length = x.step.tokens if can_join(x) else None
    else:
        length = _first_length(tokens, x, weight) if tokens and width > depth else None
    if length is None or x.ndim < 2 or x.size(-1) != depth or not width or not x.is_floating_point():
        return None
    if bias is not None and not (is_readable(bias) and bias.shape == (width,)):
        return None
    if any(map(_has_tokens, weights := [weight] if bias is None else [weight, bias])):
        return None
    if (probe := without_tokens(function, [(0, 0), (0, 0), (0,)], [x, *weights])) is None:
        return None
    like = dense_meta((*x.shape[:-1], width), probe.dtype)
    nodes = [node_of(x, True), *(node_of(each, False) for each in weights)]
    if width < depth:
        return ended(function, nodes, like)
    return Deferred.of(Step(function, nodes, like, x.device, length))


def _first_length(tokens: Callable[[Tensor], int], x: Tensor, weight: Tensor) -> int | None:
    """That of a chunk, if there are several. Replicas that share a weight do alike, whatever their inputs."""
    if not is_readable(x) or not x.ndim:
        return None
    least = 0 if is_shared_by_replicas(weight) else tokens(x)
    return tokens(x) if x.numel() > least * x.size(-1) else None


HANDLERS.update(dict.fromkeys(PRODUCTS, partial(product, None)))


def _has_tokens(x: Tensor) -> bool:
    return isinstance(x, ShardedTensor) and any(
        layout.group.role not in (Role.FEATURES, Role.WEIGHTS) for layout in x.placements
    )


# Operations on each token.


_ACTIVATIONS = (
    "softplus",
    "elu",
    "selu",
    "celu",
    "hardtanh",
    "hardswish",
    "hardsigmoid",
    "relu6",
    "logsigmoid",
)
_ARITHMETIC = (
    "true_divide",
    "clip",
    "log1p",
    "reciprocal",
    "__neg__",
    "__truediv__",
    "__rtruediv__",
    "__rpow__",
)
_DTYPES = "float", "double", "half", "bfloat16"
_CASTS = frozenset(functions_named(*_DTYPES, "to", "type"))
_OTHERS = *_DTYPES, "masked_fill", "layer_norm", "rms_norm"


@handles(*ELEMENTWISE, *functions_named(*_ACTIVATIONS, *_ARITHMETIC, *_OTHERS))
def _by_token(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Beside deferred tensors, it takes those that are the same for all tokens, or one number for each."""
    if kwargs.get("inplace") or kwargs.get("out") is not None:
        return None
    tensors = list(operands(args, kwargs))
    wide = next(x for x in tensors if isinstance(x, Deferred))
    for x in tensors:
        if isinstance(x, Deferred):
            fits = can_join(x) and x.shape == wide.shape
        else:
            fits = is_readable(x) and (
                x.shape == (*wide.shape[:-1], 1) or (x.ndim < 2 and not _has_tokens(x))
            )
        if not fits:
            return None
    function = without_tensors(func, args, kwargs)
    probe = without_tokens(function, [x.shape if x.ndim < 2 else (0, x.size(-1)) for x in tensors], tensors)
    if not isinstance(probe, Tensor) or not probe.is_floating_point() or probe.device != wide.device:
        return None
    if func in _CASTS and probe.dtype == wide.dtype and _copies_nothing(function, wide):
        return wide
    like = dense_meta((*wide.shape[:-1], probe.size(-1)), probe.dtype)
    nodes = [node_of(x, x.ndim > 1) for x in tensors]
    return Deferred.of(Step(function, nodes, like, wide.device, wide.step.tokens))


def _copies_nothing(cast: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    return bool(without_tokens(lambda empty: cast(empty) is empty, [(0, 0)], [x]))


@handles(Tensor.to, Tensor.type, Tensor.type_as)
def _cast(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    others = list(operands(args, kwargs))
    if not isinstance(x, Deferred):  # it only tells its dtype and device
        args, kwargs = map_operands(lambda y: torch.empty(0, dtype=y.dtype, device=y.device), args, kwargs)
        return func(x, *args, **kwargs)
    if others:
        is_all = len(args) + len(kwargs) == 1
        return _by_token(Tensor.to, x, others[0].device, others[0].dtype) if is_all else None
    return _by_token(func, x, *args, **kwargs)


@handles(F.dropout)
def _dropout(func: Any, input: Deferred, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Chunks would draw other masks."""
    return input if p == 0 or (not training and 0 <= p <= 1) else None


def _is_last(x: Tensor, dim: Any) -> bool:
    return type(dim) is int and dim in (-1, x.ndim - 1)


@handles(*functions_named("softmax", "log_softmax", "glu"))
def _along_features(func: Any, input: Deferred, dim: Any = None, *rest: Any, **kwargs: Any) -> Any:
    return _by_token(func, input, -1, *rest, **kwargs) if _is_last(input, dim) else None


@handles(*functions_named("chunk", "split"))
def _parts(func: Any, input: Deferred, sizes: Any, dim: Any = 0) -> Any:
    if not can_join(input) or not _is_last(input, dim) or list(operands((sizes,), {})):
        return None
    function = partial(_split, func, sizes)
    likes, step = function(input.step.like), input.step
    parts = Step(function, [step], step.like, step.device, step.tokens)
    return tuple(
        Deferred.of(Step(itemgetter(index), [parts], like, step.device, step.tokens))
        for index, like in enumerate(likes)
    )


def _split(func: Any, sizes: Any, x: Tensor) -> Any:
    return func(x, sizes, -1)


# Selecting and regrouping tokens.


@handles(*functions_named("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"))
def _regrouped(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not can_join(x, func is Tensor.contiguous) or list(operands(args, kwargs)):
        return None
    function = without_tensors(func, (x, *args), kwargs)
    like = function(x.step.like)
    if like is x.step.like and x.requires_grad and not torch.is_grad_enabled():
        return None  # it would be the same tensor, with its history
    if x.step.is_turned:
        return recorded(x, function, like, is_turned=True)
    if like.ndim < 2 or like.size(-1) != x.size(-1) or like.dtype != x.dtype:
        return None
    return recorded(x, function, like, move=partial(_with_tokens, like.shape[:-1]))


def _with_tokens(shape: Sequence[int], x: Tensor) -> Tensor:
    return x.reshape(*shape, x.size(-1))


@handles(Tensor.__getitem__)
def _indexed(func: Any, x: Any, index: Any) -> Any:
    items = list(index) if isinstance(index, tuple) else [index]
    if not can_join(x) or not all(map(_is_basic, items)) or items.count(...) > 1:
        return None
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [_WHOLE] * (x.ndim - len(items) + (... in items))
    if len(items) != x.ndim or not isinstance(items[-1], slice):
        return None
    tokens, features = itemgetter(tuple(items[:-1])), itemgetter((..., items[-1]))
    like = features(selected := tokens(x.step.like))
    if like.ndim < 2 or not like.numel():
        return None
    moved = recorded(x, tokens, selected, move=tokens)
    return moved if items[-1] == _WHOLE else recorded(moved, features, like)


def _is_basic(item: Any) -> bool:
    if isinstance(item, slice):
        return all(each is None or type(each) is int for each in (item.start, item.stop, item.step))
    return item is ... or type(item) is int


@handles(*functions_named("transpose", "permute", "movedim", "swapaxes"))
def _turned(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not can_join(x) or x.ndim < 3:
        return None
    function = without_tensors(func, (x, *args), kwargs)
    distinct = dense_meta(tuple(range(2, x.ndim + 2)), x.dtype)
    if function(distinct).shape != distinct.movedim(-1, 1).shape:
        return None
    return recorded(x, function, function(x.step.like), is_turned=True)


# What leaves one number for each token.


@handles(*functions_named("logsumexp", "argmax", "argmin", "amax", "amin", "sum", "mean"))
def _reduced(func: Any, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
    if not can_join(input) or not _is_last(input, dim):
        return None
    function = partial(func, dim=-1, keepdim=True)
    if (like := without_tokens(function, [(0, input.size(-1))], [input])) is None:
        return None
    result = ended(function, [input.step], like)
    return result if keepdim else result.squeeze(-1)


@handles(*functions_named("gather"))
def _picked(func: Any, input: Any, dim: Any, index: Any) -> Any:
    if not can_join(input) or not _is_last(input, dim) or not is_readable(index):
        return None
    if index.shape != (*input.shape[:-1], 1):
        return None
    return ended(
        lambda x, index: x.gather(-1, index),
        [input.step, node_of(index, True)],
        dense_meta((1,), input.dtype),
    )


@handles(F.cross_entropy, F.nll_loss)
def _class_loss(
    func: Any,
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    **options: Any,
) -> Any:
    weights = [] if weight is None else [weight]
    if not can_join(input, True) or (input.ndim > 2) != input.step.is_turned:
        return None
    if size_average is not None or reduce is not None or reduction not in ("none", "sum", "mean"):
        return None
    if not all(map(is_readable, [target, *weights])):
        return None
    classes, shape, is_soft = input.size(1), (input.size(0), *input.shape[2:]), target.is_floating_point()
    if target.shape != (input.shape if is_soft else shape):
        return None
    labels = target.movedim(1, -1) if is_soft else target.unsqueeze(-1)

    def losses(scores: Tensor, labels: Tensor, weight: Tensor | None = None) -> Tensor:
        labels = labels if is_soft else labels.squeeze(-1)
        each: Tensor = func(scores, labels, weight, ignore_index=ignore_index, reduction="none", **options)
        return each.unsqueeze(-1)

    shapes = [(0, classes), (0, labels.size(-1)), *(each.shape for each in weights)]
    if (like := without_tokens(losses, shapes, [input, labels, *weights])) is None:
        return None
    nodes = [input.step, node_of(labels, True), *(node_of(each, False) for each in weights)]
    each = ended(losses, nodes, like).squeeze(-1)
    if reduction == "none":
        return each
    total = widened(each).sum()
    if reduction == "mean" and is_soft:
        total = total / math.prod(shape)
    elif reduction == "mean":
        total = total / label_weights(target, weight, classes, ignore_index).sum()
    return total.to(like.dtype)
