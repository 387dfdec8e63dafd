"""Where torch hands over an operation on a distributed tensor. A warm one looks its plan up and runs it."""

from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._meta import Geometry, infer
from surgery._torch import (
    OpOverload,
    decompose,
    is_autocasting,
    opened,
    set_geometry,
    set_grad_mode,
    with_torch_function,
    without_any_torch_function,
    without_torch_function,
    written_tensors,
)
from surgery._torch.compiler import TRACED_TYPES, Flatten, is_tracing, uncompiled
from surgery._torch.higher_order import is_opaque
from surgery._torch.subclasses import is_foreign_wrapper
from surgery._tree import map_operands, map_result, operands
from surgery.local.device import differentiates_composites
from surgery.local.tuning import current_tuning
from surgery.sharding import tracing
from surgery.sharding.assignment import SET_DATA, set_data
from surgery.sharding.execution import Runner, runner_for
from surgery.sharding.fallback import context_of, gather_function
from surgery.sharding.foreign import call_foreign, has_foreign_class, writes_first_argument
from surgery.sharding.fully_sharded import (
    call_with_gathered_weights,
    for_replicas,
    is_shared_by_replicas,
    may_write_fully_sharded,
    needs_gathered_weights,
)
from surgery.sharding.gradients.origins import origin_of
from surgery.sharding.higher_order import call_higher_order
from surgery.sharding.operators import call_operator, geometries, is_unsettled, needs_totals, with_arguments
from surgery.sharding.plan import (
    RULES,
    SUBSTITUTES,
    Call,
    Decomposition,
    OpPlan,
    Rule,
    substituted,
    with_rules,
)
from surgery.sharding.replica import ReplicaView
from surgery.sharding.rules.held import held_normalize, held_pointwise
from surgery.sharding.rules.pointwise import ELEMENTWISE, pointwise
from surgery.sharding.shortcuts import AUTOCAST, FUNCTIONS, shortcut
from surgery.sharding.signature import cached, describe, note_plain_operands, symbolic
from surgery.sharding.subclass import DistributedTensor, ForeignView, PartialTensor, Proxy, ShardedTensor
from surgery.sharding.tensor import full_tensor, own_shard, settled, with_plain_gradient

aten = torch.ops.aten

#: These read no values.
QUERIES = frozenset(
    {Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.storage_offset, Tensor.is_contiguous}
    | {Tensor.is_floating_point, Tensor.is_complex, Tensor.element_size, Tensor.__len__}
    | {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")}
    | {getattr(Tensor, name).__get__ for name in ("layout", "is_nested", "is_meta", "is_cpu", "is_cuda")}
)
_SET_GRAD = Tensor.grad.__set__  # type: ignore[union-attr]
# These read the memory of a tensor of positions, and call no operator on it.
_READ_POSITIONS = frozenset({torch.tensor_split, Tensor.tensor_split})
_DISPATCHED_TYPES = frozenset({ShardedTensor, PartialTensor, *TRACED_TYPES})
_KNOWN_TYPES = _DISPATCHED_TYPES | {Tensor, ReplicaView}


@uncompiled
def __torch_function__(
    cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None, is_traced: bool = False
) -> Any:
    """Above autograd and autocast. Most of a call's host time is spent here, so it is one function."""
    if func in QUERIES:
        with without_torch_function():
            return func(*args, **kwargs) if kwargs else func(*args)
    kwargs = kwargs or {}
    if not _KNOWN_TYPES.issuperset(types):
        if any(issubclass(kind, Proxy) for kind in types):
            return NotImplemented
        if any(map(has_foreign_class, types)):
            return call_foreign(_call_with_rules, func, types, args, kwargs)
    if is_tracing() and not is_traced:
        return tracing.traced(partial(_call_traced, func), func, *args, **kwargs)
    if func in SUBSTITUTES:
        return SUBSTITUTES[func](*args, **kwargs)
    with without_torch_function():
        with_autograd = torch.is_grad_enabled()
        key: list[Any] = [func, current_tuning(), is_traced, with_autograd]
        tensors: list[Any] = []
        try:
            context = describe(args, kwargs, key, tensors, func not in RULES and func not in FUNCTIONS)
        except RuntimeError:  # a sparse or nested tensor, which has no strides
            if writes_first_argument(func) and args and isinstance(args[0], DistributedTensor):
                return func(*args, **kwargs)  # the operator's own fallback writes the result back
            return gather_function(func, args, kwargs)
        if context is None:
            return func(*args, **kwargs)
        if with_autograd:
            key += [type(x) is not float and x.requires_grad for x in tensors]
        if is_autocasting():
            key += _autocast_dtypes(tensors)
        return cached(context, tuple(key), _plan_function, func, args, kwargs, tensors)(tensors, args, kwargs)


@uncompiled
def __torch_dispatch__(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Below autograd and autocast."""
    if not _DISPATCHED_TYPES.issuperset(types):
        return NotImplemented
    kwargs, with_autograd = kwargs or {}, torch.is_grad_enabled()
    set_grad_mode(False)
    try:
        with without_torch_function():
            if is_tracing():
                args, kwargs = tracing.prepared(func, args, kwargs)
            return call_operator(func, args, kwargs, with_autograd)
    finally:
        set_grad_mode(with_autograd)


@uncompiled
def _dispatch_on_viewed(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Below autograd, a ``ForeignView`` is just the tensor that it views."""
    kwargs = kwargs or {}
    with without_any_torch_function():
        viewed, named = map_operands(lambda x: x.viewed if isinstance(x, ForeignView) else x, args, kwargs)
        result = func(*viewed, **named)
        written = {id(x.viewed): x for x in written_tensors(func, args, kwargs) if isinstance(x, ForeignView)}
        for view in written.values() if torch.Tag.inplace_view in func.tags else ():
            set_geometry(view, view.viewed)
    return map_result(lambda x: written.get(id(x), x), result) if written else result


def _call_with_rules(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return __torch_function__(DistributedTensor, func, (), args, kwargs)


def _call_traced(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return __torch_function__(DistributedTensor, func, (), args, kwargs, is_traced=True)


def _autocast_dtypes(tensors: list[Any]) -> list[Any]:
    devices = {x.device.type for x in tensors if type(x) is not float and not x.is_meta}
    return [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in sorted(devices)]


def _plan_function(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Any]) -> Runner:
    if func == SET_DATA:
        return lambda _, args, kwargs: set_data(*args)
    if func == _SET_GRAD:  # it needs the very tensor that it was given
        return with_arguments(_call, func)
    if any(is_foreign_wrapper(type(x)) or isinstance(x, ForeignView) for x in tensors):
        return with_arguments(_with_plain_gradients, func)  # that class takes the operators first
    if needs_gathered_weights(args, kwargs) and not may_write_fully_sharded(func, args, kwargs):
        return with_arguments(partial(with_rules, call_with_gathered_weights), func)
    on_shards = _plan_on_shards(func, args, kwargs, tensors)
    return (
        for_replicas(func, args, kwargs, on_shards) if any(map(is_shared_by_replicas, tensors)) else on_shards
    )


def _plan_on_shards(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Any]) -> Runner:
    if is_opaque(func):
        return with_arguments(call_higher_order, func)
    with_autograd = torch.is_grad_enabled()
    if (func in RULES or func in ELEMENTWISE) and not is_tracing():
        note_plain_operands(func, args, kwargs)
    if func in _READ_POSITIONS and any(isinstance(x, DistributedTensor) for x in operands(args[1:], kwargs)):
        return with_arguments(_with_plain_positions, func)
    if func in RULES and not isinstance(func, OpOverload):
        return _plan_rule(RULES[func], func, symbolic(func, args, kwargs, False, with_autograd))
    if with_autograd and args and _is_plain(args[0]) and writes_first_argument(func):
        are_sums = all(type(x) is PartialTensor for x in tensors if isinstance(x, DistributedTensor))
        return with_arguments(_on_settled if are_sums else gather_function, func)
    if with_autograd and any(isinstance(x, Tensor) and x.requires_grad for x in tensors):
        in_steps = differentiates_composites(next(operands(args, kwargs), torch.empty(0)).device)
        usual = with_arguments(_with_plain_gradients, _in_steps(func, args, kwargs) if in_steps else func)
        if (direct := _plan_with_weight(func, args, kwargs)) is None:
            return usual
        return lambda *call: (direct if any(map(_is_plain_weight, call[0])) else usual)(*call)
    return _plan_without_autograd(func, args, kwargs, tensors) or with_arguments(_call, func)


def _plan_rule(rule: Rule, func: Any, call: Call | None) -> Runner:
    if call is None:
        return with_arguments(_on_settled, func)
    args, kwargs = geometries(call)
    if (
        len({x.dtype for x in call.tensors if x.dtype.is_floating_point}) > 1
    ):  # autocast does not reach meta tensors
        args, kwargs = substituted((args, kwargs), _in_float32, Geometry)
    call.out = infer(func, args, kwargs)
    plan = (
        rule(call, *call.args, **call.kwargs) if isinstance(call.out, Tensor) and call.out.numel() else None
    )
    if needs_totals(call, plan):
        return with_arguments(_on_settled, func)
    if plan is None:
        return with_arguments(partial(gather_function, valid=call.out is not None), func)
    if isinstance(plan, Decomposition):
        return with_arguments(_with_plain_gradients, func)
    nested, tracked = call.leader.group.level > 0, any(x.tracked for x in call.tensors)
    return runner_for(plan, call.context, nested=nested, differentiable=tracked)


def _plan_with_weight(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Runner | None:
    """For a norm's scale or a bias. Torch's own backward would sum its gradient over the ranks at once."""
    if func not in ELEMENTWISE or is_tracing() or kwargs.get("out") is not None or kwargs.get("inplace"):
        return None
    call = symbolic(func, args, kwargs, True, True)
    if call is None or call.leader.group.size == 1 or any(map(is_unsettled, call.tensors)):
        return None
    if (plan := _elementwise_plan(call)) is None:
        return None
    return runner_for(plan, call.context, nested=call.leader.group.level > 0, differentiable=True)


def _elementwise_plan(call: Call) -> OpPlan | None:
    call.out = infer(call.func, *geometries(call))
    return pointwise(call) if isinstance(call.out, Tensor) and call.out.numel() else None


def _is_plain_weight(x: Any) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and origin_of(x) is not None


def _plan_without_autograd(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Any]
) -> Any:
    """A runner that spares the call its way through torch's dispatcher, if there is one."""
    if kwargs.get("out") is not None or kwargs.get("inplace"):
        return None
    if func in ELEMENTWISE:
        if (call := symbolic(func, args, kwargs, True, False)) is None:
            return with_arguments(_on_settled, func)
        if (plan := _elementwise_plan(call)) is None:
            return None
        if needs_totals(call, plan):
            return with_arguments(_on_settled, func)
        nested = call.leader.group.level > 0
        return runner_for(held_pointwise(call, plan), call.context, nested=nested, differentiable=False)
    if func not in FUNCTIONS or is_tracing() or (func in AUTOCAST and is_autocasting()):
        return None
    call = symbolic(func, args, kwargs, False, False)
    if func is F.normalize and call and (plan := held_normalize(call, *call.args, **call.kwargs)):
        return runner_for(plan, call.context, nested=False, differentiable=False)
    is_simple = all(isinstance(x, ShardedTensor) or type(x) in (Tensor, torch.nn.Parameter) for x in tensors)
    return (
        shortcut(call, tensors) if call and is_simple and not any(map(is_unsettled, call.tensors)) else None
    )


def _call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _on_settled(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_operands(settled, args, kwargs)
    with with_torch_function():
        return func(*args, **kwargs)


def _with_plain_gradients(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _call(func, *map_operands(with_plain_gradient, args, kwargs))


def _with_plain_positions(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    source = args[0] if args else kwargs["input"]
    context_of(args, kwargs).record(func.__name__)
    return _call(func, *map_operands(lambda x: x if x is source else full_tensor(x), args, kwargs))


def _in_steps(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """``func`` as torch's own steps, which autograd then records one by one."""
    name = getattr(func, "__name__", "")
    if name in ("matmul", "__matmul__") and not kwargs:
        return lambda *args: decompose(aten.matmul.default, args, {})
    if name == "repeat_interleave" and args and type([*args, kwargs.get("repeats")][1]) is int:
        return lambda *args, **kwargs: decompose(aten.repeat_interleave.self_int, args, kwargs)
    return func


def _in_float32(geometry: Geometry) -> Geometry:
    return geometry._replace(dtype=torch.float32) if geometry.dtype.is_floating_point else geometry


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, DistributedTensor)


def _to_local(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, ShardedTensor):
        return tensor
    tensor.memory.write_out_readers()  # a write to the result would not be seen
    return _to_local(own_shard(tensor))


# What a checkpoint recomputes inside these has to meet the rules.
SUBSTITUTES.update(
    {func: opened(func) for func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)}
)

# The subclasses can't name these themselves, since everything here is written with them.
SUBSTITUTES.update({DistributedTensor.full_tensor: full_tensor, ShardedTensor.to_local: _to_local})
for _kind, _name, _member in [
    (DistributedTensor, "__torch_function__", classmethod(__torch_function__)),
    (ReplicaView, "__torch_function__", classmethod(__torch_function__)),  # torch has turned its own off
    (ForeignView, "__torch_function__", classmethod(__torch_function__)),
    (ForeignView, "__torch_dispatch__", classmethod(_dispatch_on_viewed)),
    (ShardedTensor, "__torch_dispatch__", classmethod(__torch_dispatch__)),
    (PartialTensor, "__torch_dispatch__", classmethod(__torch_dispatch__)),
    (
        ShardedTensor,
        "__tensor_flatten__",
        Flatten(tracing.flatten, attrgetter("spec.placement.group.is_compiled")),
    ),
    (PartialTensor, "__tensor_flatten__", Flatten(tracing.flatten)),
    (PartialTensor, "taken", property(tracing.taken)),
    (DistributedTensor, "__tensor_unflatten__", staticmethod(tracing.unflatten)),
    (DistributedTensor, "__coerce_same_metadata_as_tangent__", tracing.as_tangent),
]:
    setattr(_kind, _name, _member)
