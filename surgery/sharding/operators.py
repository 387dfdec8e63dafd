"""Planning and running aten operators, which arrive below autograd and autocast."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from surgery._meta import Geometry, blank, infer
from surgery._torch import OpOverload, decompose, is_autocasting, is_composite, set_geometry, written_tensors
from surgery._torch.compiler import is_tracing, refuse_to_trace
from surgery._tree import map_operands, map_result
from surgery.local.tuning import current_tuning
from surgery.sharding.execution import Runner, runner_for
from surgery.sharding.fallback import context_of, gather_operator
from surgery.sharding.layout import Partial
from surgery.sharding.plan import RULES, Call, Move, Operand, OpPlan, Rule, Scalar, substituted
from surgery.sharding.rules.held import held_operator, held_pointwise
from surgery.sharding.rules.lists import on_lists, takes_lists
from surgery.sharding.rules.pointwise import is_pointwise, pointwise
from surgery.sharding.signature import cached, describe, symbolic
from surgery.sharding.subclass import PartialTensor, ShardedTensor
from surgery.sharding.tensor import partial_tensor, total_of

aten = torch.ops.aten

_OUT_OF_PLACE = {
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.transpose_.default: aten.transpose.int,
    aten.t_.default: aten.t.default,
    aten.detach_.default: aten.detach.default,
}


def call_operator(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], with_autograd: bool) -> Any:
    """Grad mode and torch functions must be off. ``with_autograd`` is the caller's grad mode."""
    key: list[Any] = [op, with_autograd, current_tuning(), is_tracing(), is_autocasting()]
    operands: list[Any] = []
    try:
        context = describe(args, kwargs, key, operands, takes_any_float(op))
    except RuntimeError:  # a sparse or nested tensor, which has no strides
        return gather_operator(op, *args, **kwargs)
    if context is None:
        return op(*args, **kwargs)
    return cached(context, tuple(key), _runner, op, args, kwargs, with_autograd)(operands, args, kwargs)


@lru_cache(maxsize=4096)
def takes_any_float(op: OpOverload) -> bool:
    """Whether the plan is the same for all values of its floats, which may change with each step."""
    return takes_lists(op) or is_pointwise(op)


def operator_plan(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call | None, Any]:
    """The call, if it has a sharded operand, and what its rule returns."""
    if (call := symbolic(op, args, kwargs, takes_any_float(op), False)) is None or (
        rule := _rule(op)
    ) is None:
        return call, None
    if rule is not on_lists:
        # A kernel's stride order differs between devices, so `view` accepts whatever `reshape` does.
        call.out = infer(aten.reshape.default if op is aten.view.default else op, *geometries(call))
        if call.out is None:
            return call, None
        if (
            isinstance(call.out, Tensor) and not call.out.numel()
        ):  # so no sharded tensor is empty on all ranks
            return call, OpPlan(partial(blank, call.out, call.device), [])
    plan = rule(call, *call.args, **call.kwargs)
    return call, (held_pointwise if rule is pointwise else held_operator)(call, plan)


def _rule(op: OpOverload) -> Rule | None:
    return RULES.get(op) or (pointwise if is_pointwise(op) else on_lists if takes_lists(op) else None)


def _runner(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], with_autograd: bool) -> Runner:
    if _rule(op) is None and is_composite(op):
        return with_arguments(decompose, op)
    call, plan = operator_plan(op, args, kwargs)
    if call is None:
        return with_arguments(_add_terms if op is aten.add.Tensor else _on_totals, op)
    if torch.Tag.inplace_view in op.tags:
        return with_arguments(_reshape_in_place, op)
    written = [x for x in written_tensors(op, call.args, call.kwargs) if x.spec is not None]
    if needs_totals(call, plan) or any(map(is_unsettled, written)):
        return with_arguments(_on_totals, op)
    plan, nested = (
        plan or call.as_given(partial(gather_operator, op)),
        op.is_view and call.leader.group.level > 0,
    )
    run = runner_for(plan, call.context, nested=nested, differentiable=False)
    if op.is_view:
        return partial(_viewing, run)
    return partial(_writing, run, [x.index for x in written], with_autograd) if written else run


def with_arguments(function: Any, func: Any) -> Runner:
    """A runner that calls ``function(func, args, kwargs)``."""
    return lambda _, args, kwargs: function(func, args, kwargs)


def geometries(call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call's arguments, for ``infer``."""
    result: Any = substituted(
        (call.args, call.kwargs), lambda x: float(x) if type(x) is Scalar else x.geometry
    )
    return result[0], result[1]


def is_unsettled(operand: Operand) -> bool:
    """Whether it is a pending sum, or a view of a replica."""
    return type(operand) is Operand and operand.spec is not None


def needs_totals(call: Call, plan: Any) -> bool:
    """Whether to settle the operands before planning. A pending sum that is read as a shard can wait."""
    if not (unsettled := list(filter(is_unsettled, call.tensors))):
        return False
    reads = [x for x in plan.inputs if x and x.source in unsettled] if isinstance(plan, OpPlan) else []
    placements = {x.spec.placement for x in unsettled if x.spec}
    return not reads or any(
        x.move is not Move.SHARD or {Partial(x.target.group)} != placements for x in reads
    )


def _viewing(run: Runner, operands: list[Any], *arguments: Any) -> Any:
    """Autograd links a view to its base, which it can only do if both are of one kind."""
    if operands[0].is_inference() == torch.is_inference_mode_enabled():
        return run(operands, *arguments)
    with torch.inference_mode(operands[0].is_inference()), torch.no_grad():
        return run(operands, *arguments)


def _writing(
    run: Runner, written: list[int], with_autograd: bool, operands: list[Any], *arguments: Any
) -> Any:
    tracked = with_autograd and any(getattr(x, "requires_grad", False) for x in operands)
    for index in written:
        operands[index].memory.prepare_write(tracked)
    result = run(operands, *arguments)
    for index in written:
        operands[index].memory.writes += 1
    return result


def _add_terms(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Two pending gradients become one, as do those that q, k and v give their input."""
    a, b = args
    if (
        all(type(x) is PartialTensor and x.is_gradient and x.term is not None for x in args)
        and a.spec is b.spec
    ):
        return partial_tensor(op(a.term, b.term, **kwargs), a.spec, is_gradient=True)
    return _on_totals(op, args, kwargs)


def _on_totals(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make the call on the sums that the pending ones stand for."""
    totals, named = map_operands(lambda x: total_of(x) if type(x) is PartialTensor else x, args, kwargs)
    result = op(*totals, **named)
    written = {id(x.total): x for x in written_tensors(op, args, kwargs) if type(x) is PartialTensor}
    for tensor in written.values():
        if torch.Tag.inplace_view in op.tags or tensor.shape != tensor.total.shape:
            set_geometry(tensor, tensor.total)
            tensor.spec = tensor.spec.replace(geometry=Geometry.of(tensor.total))
    return map_result(lambda x: written.get(id(x), x), result) if written else result


def _reshape_in_place(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_tracing():
        refuse_to_trace(f"{op} reshapes a sharded tensor in place")
    tensor = args[0]
    view = call_operator(_OUT_OF_PLACE[op], args, kwargs, False) if op in _OUT_OF_PLACE else None
    if not isinstance(view, ShardedTensor):
        raise context_of(args, kwargs).error(f"{op} can't change a sharded tensor's shape or memory in place")
    tensor.memory.prepare_write()  # a lazy view of it counts on its shape
    set_geometry(tensor, view)
    tensor.local, tensor.spec, tensor.lazy_shard = view.local, view.spec, None
    return tensor
