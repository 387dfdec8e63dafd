"""Sending each operation on a sharded tensor to its rule, or to the gather that stands in for one."""

from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from surgery._meta import blank, dense_like, infer
from surgery._torch import (
    OpOverload,
    decompose,
    is_composite,
    set_geometry,
    with_torch_function,
    without_torch_function,
    written_tensors,
)
from surgery._torch.compiler import is_tracing, refuse_to_trace
from surgery._tree import map_operands, map_result, operands
from surgery.sharding.pool import call_with_pooled, is_pooled, meets_pooled
from surgery.sharding.replica import Replica
from surgery.sharding.rules.lists import on_lists, takes_lists
from surgery.sharding.rules.pointwise import ELEMENTWISE, elementwise, is_pointwise, pointwise
from surgery.sharding.table import FUNCTIONS, OPERATORS, SUBSTITUTES, Call, Rule
from surgery.sharding.tensor import DistributedTensor, ShardedTensor, gathered, whole, with_plain_gradient
from surgery.sharding.tracing import fixed, traced

aten = torch.ops.aten

# These need the very tensors that they were given.
_SET_GRAD = Tensor.grad.__set__  # type: ignore[union-attr]
_AUTOGRAD_CALLS = frozenset({torch.autograd.grad, torch.autograd.backward, Tensor.backward, _SET_GRAD})
#: These read no values.
QUERIES = frozenset(
    {Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.storage_offset, Tensor.is_contiguous}
    | {Tensor.is_floating_point, Tensor.is_complex, Tensor.element_size, Tensor.__len__}
    | {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")}
    | {getattr(Tensor, name).__get__ for name in ("layout", "is_nested", "is_meta", "is_cpu", "is_cuda")}
)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_WRITING_OPERATORS = frozenset(
    {"__setitem__", "__iand__", "__ior__", "__ixor__", "__ipow__", "__imod__", "__ifloordiv__", "__idiv__"}
)
_OUT_OF_PLACE = {
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.transpose_.default: aten.transpose.int,
    aten.t_.default: aten.t.default,
    aten.detach_.default: aten.detach.default,
}


def call_function(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """``__torch_function__``: above autograd and autocast."""
    if func in QUERIES:
        with without_torch_function():
            return func(*args, **kwargs)
    if is_tracing():
        return traced(lambda *args, **kwargs: _call_function(func, args, kwargs), *args, **kwargs)
    return _call_function(func, args, kwargs)


def _call_function(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (substitute := SUBSTITUTES.get(func)) is not None:
        return substitute(*args, **kwargs)
    with without_torch_function():
        if func == _SET_DATA:
            return _set_data(*args)
        if func in _AUTOGRAD_CALLS:
            return func(*args, **kwargs)
        if meets_pooled(args, kwargs) and not _may_write_pooled(func, args, kwargs):
            with with_torch_function():
                return call_with_pooled(func, args, kwargs)
        if (rule := FUNCTIONS.get(func)) is not None:
            return _apply_function_rule(rule, func, args, kwargs)
        if torch.is_grad_enabled():
            if args and _is_plain(args[0]) and _writes_first_argument(func):
                return _gather_function(func, args, kwargs)
            args, kwargs = map_operands(with_plain_gradient, args, kwargs)
        elif func in ELEMENTWISE and (result := elementwise(func, args, kwargs)) is not None:
            return result
        return func(*args, **kwargs)


def call_operator(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """``__torch_dispatch__``: below autograd and autocast."""
    with_autograd = torch.is_grad_enabled()
    with without_torch_function(), torch.no_grad():
        if is_tracing():
            args, kwargs = fixed(args, kwargs)
        rule = _operator_rule(op)
        if rule is None and is_composite(op):
            return decompose(op, args, kwargs)
        if _is_inplace_view(op):
            return _reshape_in_place(op, args, kwargs)
        if op.is_view:
            # Autograd links a view to its base, which it can only do if both are of one kind.
            with torch.inference_mode(args[0].is_inference()), torch.no_grad():
                result = _apply_operator_rule(rule, op, args, kwargs)
                return _gather_view(op, args, kwargs) if result is None else result
        written = [t.memory for t in written_tensors(op, args, kwargs) if isinstance(t, ShardedTensor)]
        for memory in written:
            memory.prepare_write(with_autograd and any(t.requires_grad for t in operands(args, kwargs)))
        if takes_lists(op):
            result = on_lists(op, args, kwargs)
        elif (result := _apply_operator_rule(rule, op, args, kwargs)) is None:
            result = NotImplemented
        if result is NotImplemented:
            result = _gather_operator(op, args, kwargs)
        for memory in written:
            memory.writes += 1
        return result


def _leader(kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The operand whose context the call runs in: the first of the outermost level whose gathers count."""
    leader = None
    for tensor in operands(args, kwargs):
        if isinstance(tensor, kind) and (leader is None or _precedence(tensor) > _precedence(leader)):
            leader = tensor
    return leader


def _precedence(tensor: Any) -> tuple[int, bool]:
    level = tensor.cut.group.level if isinstance(tensor, ShardedTensor) else 0
    return level, tensor.context.gathers is not None


def _set_data(tensor: Tensor, new: Tensor) -> None:
    """``Module.to`` does this to weights and to their gradients."""
    both = isinstance(tensor, ShardedTensor) and isinstance(new, ShardedTensor)
    if not both or tensor.cut != new.cut or not tensor.cut.group.level:  # type: ignore[attr-defined]
        raise _leader(DistributedTensor, (tensor, new), {}).context.error(
            "assigning to .data can't involve a sharded tensor: use copy_()"
        )
    _SET_DATA(tensor, new)
    vars(tensor).update(held=vars(new)["held"], memory=vars(new)["memory"])


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, DistributedTensor)


def _writes_first_argument(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _may_write_pooled(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Torch's functions on lists of weights have names that start with one underscore."""
    if args and isinstance(args[0], list) and getattr(func, "__name__", "").startswith("_"):
        return True
    return is_pooled(kwargs.get("out")) or (
        _writes_first_argument(func) and is_pooled(next(operands(args, kwargs)))
    )


def _as_float32_meta(tensor: Tensor) -> Tensor:
    """Autocast does not reach meta tensors, which would object to mixed precision."""
    if not tensor.is_floating_point():
        return tensor
    like: Tensor = infer(torch.empty_like, (tensor,), {"dtype": torch.float32})
    return like


def _apply_function_rule(rule: Rule, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_operands(
        lambda t: t.settled() if isinstance(t, DistributedTensor) else t, args, kwargs
    )
    if (sharded := _leader(ShardedTensor, args, kwargs)) is None:
        return func(*args, **kwargs)
    out = infer(func, *map_operands(_as_float32_meta, args, kwargs))
    if isinstance(out, Tensor) and out.numel():
        with with_torch_function() if sharded.cut.group.level else nullcontext():  # for sharded pieces
            result = rule(Call(func, args, kwargs, out, sharded.context), *args, **kwargs)
        if result is not None:
            return result
    return _gather_function(func, args, kwargs, valid=out is not None)


def _gather_function(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], valid: bool = True) -> Any:
    """An invalid call is made before it is counted, so that even ``strict`` shows torch's own error."""
    context, name = _leader(DistributedTensor, args, kwargs).context, func.__name__
    if valid:
        context.record(name)
    args, kwargs = map_operands(whole, args, kwargs)
    result = func(*args, **kwargs)
    if not valid:
        context.record(name)
    return result


@cache
def _is_inplace_view(op: OpOverload) -> bool:
    return torch.Tag.inplace_view in op.tags


@cache
def _is_pointwise(op: OpOverload) -> bool:
    return is_pointwise(op) and not is_composite(op)


def _operator_rule(op: OpOverload) -> Rule | None:
    return OPERATORS.get(op) or (pointwise if _is_pointwise(op) else None)


def _apply_operator_rule(
    rule: Rule | None, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if rule is None:
        return None
    # A kernel's stride order differs between devices, so `view` accepts whatever `reshape` does.
    if (out := infer(aten.reshape.default if op is aten.view.default else op, args, kwargs)) is None:
        return None
    sharded = _leader(ShardedTensor, args, kwargs)
    if isinstance(out, Tensor) and not out.numel():  # so no sharded tensor is empty on all ranks
        return blank(out, kwargs.get("device") or sharded.device)
    return rule(Call(op, args, kwargs, out, sharded.context), *args, **kwargs)


def _gather_operator(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    sharded = {id(t): t for t in operands(args, kwargs) if isinstance(t, ShardedTensor)}
    copies = {key: whole(tensor) for key, tensor in sharded.items()}
    plain_args, plain_kwargs = map_operands(lambda t: copies.get(id(t), t), args, kwargs)
    result = op(*plain_args, **plain_kwargs)
    context = _leader(ShardedTensor, args, kwargs).context
    context.record(str(op))
    originals = {}
    for tensor in written_tensors(op, args, kwargs):
        if isinstance(tensor, ShardedTensor):
            if (copy := copies[id(tensor)]).shape != tensor.shape:
                raise context.error(f"{op} can't resize a sharded tensor")
            tensor.local.copy_(tensor.cut.take(copy))
            originals[id(copy)] = tensor
    return map_result(lambda t: originals.get(id(t), t), result)


def _gather_view(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    base, *rest = args
    if op is aten.as_strided.default and (
        base.storage_offset() or base.stride() != dense_like(base).stride()
    ):
        raise base.context.error("as_strided reaches outside this view of a sharded tensor: clone() it first")
    replica = Replica(base, gathered(base, str(op)))
    return replica.view(op(replica.copy, *rest, **kwargs), infer(op, args, kwargs))


def _reshape_in_place(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_tracing():
        refuse_to_trace(f"{op} reshapes a sharded tensor in place")
    tensor = args[0]
    view = call_operator(_OUT_OF_PLACE[op], args, kwargs) if op in _OUT_OF_PLACE else None
    if not isinstance(view, ShardedTensor):
        context = _leader(ShardedTensor, args, kwargs).context
        raise context.error(f"{op} can't change a sharded tensor's shape or memory in place")
    tensor.memory.prepare_write()  # a deferred view of it counts on its shape
    set_geometry(tensor, view)
    tensor.held, tensor.cut = view.local, view.cut
    return tensor
