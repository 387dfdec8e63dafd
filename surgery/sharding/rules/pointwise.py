"""Operations that treat each element by itself."""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._torch import OpOverload, is_composite, written_tensors
from surgery.comm.group import Role
from surgery.sharding.plan import Call, Decomposition, Operand, OpPlan, Sharded, any_size, rule
from surgery.sharding.rules.common import as_parts, broadcast_shard, largest

# Pointwise operators that torch, in some supported release, does not tag as such.
_UNTAGGED = {
    *("copy", "fill", "zero", "masked_fill", "floor_divide", "rsub", "complex", "polar"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "_prelu_kernel", "_prelu_kernel_backward"),
    *("hardswish", "hardswish_backward", "hardsigmoid_backward", "hardtanh_backward", "elu_backward"),
    *("leaky_relu_backward", "mish_backward", "softplus_backward", "leaky_relu", "elu", "celu", "gelu"),
    *("hardtanh", "hardsigmoid", "softplus", "mish", "threshold", "hardshrink", "softshrink"),
    *("_conj_physical", "conj_physical"),
}
_COMMON = (
    *("add", "sub", "mul", "div", "pow", "neg", "square", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "abs"),
    *("sigmoid", "tanh", "relu", "erf", "clamp", "maximum", "minimum", "addcmul", "lerp", "where"),
)

#: The commonest pointwise torch functions that always give a new tensor. They are planned as a whole.
ELEMENTWISE = frozenset(
    {F.silu, F.gelu, F.relu, F.mish, F.leaky_relu, Tensor.__rsub__, Tensor.__rdiv__, Tensor.__pow__}
    | {getattr(owner, name) for owner in (torch, Tensor) for name in _COMMON}
)


@lru_cache(maxsize=4096)
def is_pointwise(op: OpOverload) -> bool:
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or is_composite(op):
        return False
    name, overload = op.__name__.split(".")
    name = name.removesuffix("_")  # an in-place form is often untagged where the other one is
    functional = getattr(getattr(torch.ops.aten, name, None), overload, op)
    return name in _UNTAGGED or torch.Tag.pointwise in (*op.tags, *functional.tags)


def pointwise(call: Call, *_: Any, **__: Any) -> OpPlan | None:
    shape = (call.out if isinstance(call.out, Tensor) else call.out[0]).shape
    written = written_tensors(call.func, call.args, call.kwargs) if isinstance(call.func, OpOverload) else []
    if written:
        leader = written[0]
        if len(written) > 1 or not isinstance(leader, Sharded) or leader.shape != shape:
            return None
    elif (leader := largest(x for x in call.tensors if _spans(x, shape))) is None:
        # Each sharded operand is one position wide, and is repeated along that dim.
        return call.on(Operand.full)
    elif _modulates(leader, call.tensors):
        group = leader.group
        return call.on(
            lambda x: x.replicate(group) if isinstance(x, Sharded) and x.group == group else x.given
        )

    layout = leader.layout.at(leader.layout.dim + len(shape) - leader.ndim)
    if written or isinstance(call.out, Tensor):
        output: Any = leader if written else call.sharded(layout)
    else:
        output = tuple(call.sharded(layout, like) for like in call.out)
    return call.on(lambda x: broadcast_shard(x, layout, len(shape)), output)


@rule(F.prelu, Tensor.prelu)
def prelu(call: Call, input: Operand, weight: Operand) -> OpPlan | Decomposition:
    """As a whole, so that the sum of the weight's gradient can wait."""
    if not isinstance(input, Sharded) or not weight.tracked or weight.spec is not None:
        return Decomposition.TORCH
    if input.layout.dim == 1 and weight.numel() > 1:
        return Decomposition.TORCH
    return OpPlan(F.prelu, [input.local, weight.replicate(input.group)], call.sharded(input.layout))


@rule(torch.ops.aten.log_sigmoid_forward.default)
def log_sigmoid(call: Call, x: Sharded) -> OpPlan:
    """It also returns a buffer, which is empty on an accelerator."""
    buffer = call.sharded(x.layout, call.out[1]) if x.device.type == "cpu" else None
    return OpPlan(call.func, [x.local], (call.sharded(x.layout, call.out[0]), buffer))


@rule(torch.ops.aten.log_sigmoid_backward.default)
def log_sigmoid_backward(call: Call, grad: Operand, x: Operand, buffer: Operand) -> OpPlan | None:
    if (plan := pointwise(call)) is None or buffer.numel():
        return plan
    return replace(plan, inputs=[*plan.inputs[:2], buffer.given])


@rule(*(getattr(torch.ops.aten, name).default for name in ("tril", "triu", "tril_", "triu_")))
def triangle(call: Call, x: Sharded, diagonal: int = 0) -> OpPlan:
    layout, name = x.layout, call.func.__name__.split(".")[0]
    fill, output = (
        (Tensor.masked_fill_, x) if name.endswith("_") else (Tensor.masked_fill, call.sharded(layout))
    )
    if layout.dim < x.ndim - 2:
        return call.on(lambda _: x.local, output)
    take = layout.at(0).taker()

    def kernel(local: Tensor) -> Tensor:
        rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
        rows, columns = (take(rows), columns) if layout.dim == x.ndim - 2 else (rows, take(columns))
        edge = rows[:, None] + diagonal
        return fill(local, columns > edge if name.startswith("tril") else columns < edge, 0)

    return OpPlan(kernel, [x.local], output)


@rule(torch.ops.aten._to_copy.default)
@any_size
def convert(call: Call, x: Sharded, **_: Any) -> OpPlan | None:
    """A cast of a lazy shard stays lazy."""
    if x.spec.lazy and call.device == x.device:
        return OpPlan(as_parts(call.out.dtype), [x.parts], call.sharded(x.layout, lazy=x.view))
    return pointwise(call)


def _spans(x: Operand, shape: torch.Size) -> bool:
    return isinstance(x, Sharded) and x.layout.size == shape[x.layout.dim - x.ndim]


def _modulates(leader: Sharded, operands: Iterable[Operand]) -> bool:
    """Whether split features scale or shift larger hidden states, which are better left whole."""
    if leader.group.role is not Role.FEATURES or leader.layout.dim != leader.ndim - 1:
        return False
    return any(x.numel() > leader.numel() and x.shape[-1:] == leader.shape[-1:] for x in operands)
