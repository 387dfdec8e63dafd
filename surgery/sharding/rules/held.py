"""Shards that are held in another memory order than the one that the model sees.

A tuned convolution leaves its result as its algorithm made it, usually channels-last. That is a lazy view
of one part, so an operation that knows nothing of this writes it out in the model's order. The operations
here read it as it lies, and hold their results alike. On the host, cheap steps also wait to run in one sweep.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from surgery._meta import infer
from surgery._torch.compiler import is_tracing
from surgery.local.device import gains_from_sweeps
from surgery.sharding.plan import Call, HeldPlan, Input, LazyViewPlan, Move, Operand, OpPlan, Sharded
from surgery.sharding.spec import Spec

aten = torch.ops.aten

#: Each can be taken from a tensor of any strides.
_VIEWS = frozenset(
    {aten.slice.Tensor, aten.select.int, aten.permute.default, aten.transpose.int}
    | {aten.alias.default, aten.detach.default}
)
_REDUCTIONS = frozenset({aten.sum, aten.mean, aten.var, aten.var_mean, aten.linalg_vector_norm, aten.amax})
# A copy is made to free its source, and the others don't read theirs.
_NOT_SWEPT = frozenset({aten.clone, aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like})


def is_held(x: Any) -> bool:
    return isinstance(x, Sharded) and x.spec.is_held and not x.tracked and not is_tracing()


def held(call: Call, plan: OpPlan, swept_dims: Iterable[int] | None = None) -> OpPlan:
    """``plan``, whose kernel takes any strides, on held shards as they lie.

    Args:
        swept_dims: Those along which the kernel may be given blocks of its first input.
    """
    if not any(map(is_held, call.tensors)) or any(x.tracked for x in call.tensors):
        return plan
    plan, spec = _reading_held(plan), plan.output
    if not isinstance(spec, Spec) or not spec.is_sharded or not all(spec.local_shape):
        return plan
    first = plan.inputs[0]
    if (
        swept_dims is None
        or first is None
        or first.move is not Move.HELD
        or not _may_wait(first.source, spec)
    ):
        return HeldPlan(plan.kernel, plan.inputs, spec.held)
    return HeldPlan(plan.kernel, plan.inputs, spec.held, swept_dims=frozenset(swept_dims))


def held_pointwise(call: Call, plan: Any) -> Any:
    """It may wait if its other operands are small, as those with a value for each channel are."""
    if plan is None or not isinstance(call.out, torch.Tensor) or is_tracing():
        return plan
    first, *others = call.tensors
    dims = [d for d in range(first.ndim) if all(_is_constant_along(x, d - first.ndim) for x in others)]
    is_cheap = math.prod(first.size(dim) for dim in dims) ** 2 >= first.numel()
    may_wait = is_cheap and getattr(call.func, "overloadpacket", None) not in _NOT_SWEPT
    return held(call, plan, dims if may_wait else None)


def held_operator(call: Call, plan: Any) -> Any:
    """The plan of an operator that is not pointwise."""
    if not isinstance(plan, OpPlan) or not is_held(call.leader):
        return plan
    if call.func.overloadpacket in _REDUCTIONS:
        return _reading_held(plan)
    spec, is_local = plan.output, list(plan.inputs) == [call.leader.local]
    if call.func in _VIEWS and is_local and isinstance(spec, Spec) and all(spec.local_shape):
        return LazyViewPlan(call.leader, plan.kernel, spec.held)
    return plan


def held_normalize(
    call: Call, input: Operand, p: float = 2.0, dim: Any = 1, *_: Any, **__: Any
) -> OpPlan | None:
    """``F.normalize`` as one step, if its dim is whole."""
    if not isinstance(input, Sharded) or not is_held(input) or type(dim) is not int:
        return None
    if (out := infer(F.normalize, (input.geometry, p, dim), {})) is None or len(call.tensors) > 1:
        return None
    if input.layout.dim == dim % input.ndim and input.group.size > 1:
        return None
    plan = OpPlan(call.bound(F.normalize), [input.local], call.sharded(input.layout, out))
    return held(call, plan, set(range(input.ndim)) - {dim % input.ndim})


def _reading_held(plan: OpPlan) -> OpPlan:
    def reading(item: Input | None) -> Input | None:
        if item is not None and isinstance(source := item.source, OpPlan):
            return item._replace(source=_reading_held(source))
        is_own = item is not None and isinstance(source, Sharded) and is_held(source) and item == source.local
        return Input(source, Move.HELD) if is_own else item

    return replace(plan, inputs=list(map(reading, plan.inputs)))


def _may_wait(x: Any, result: Spec) -> bool:
    is_alike = (x.shape, x.dtype) == (result.geometry.shape, result.geometry.dtype)
    return is_alike and gains_from_sweeps(x.device) and not torch.is_autocast_enabled(x.device.type)


def _is_constant_along(x: Operand, dim: int) -> bool:
    return -dim > x.ndim or x.size(dim) == 1
