"""Operations that treat each element by itself."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._meta import infer
from surgery._torch import OpOverload, written_tensors
from surgery._tree import map_operands, operands
from surgery.comm.group import Group, Level
from surgery.sharding.pieces import broadcast_piece, largest
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import DistributedTensor, ShardedTensor, defer, peeled, whole, wrap

# Pointwise operators that torch, in some supported release, does not tag as such.
_UNTAGGED = {
    *("copy", "fill", "zero", "masked_fill", "floor_divide", "rsub", "complex", "polar"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "_prelu_kernel", "_prelu_kernel_backward"),
    *("hardswish", "hardswish_backward", "hardsigmoid_backward", "hardtanh_backward", "elu_backward"),
    *("leaky_relu_backward", "mish_backward", "softplus_backward", "leaky_relu", "elu", "celu", "gelu"),
    *("hardtanh", "hardsigmoid", "softplus", "mish", "threshold", "hardshrink", "softshrink"),
    *("_conj_physical", "conj_physical"),
}

#: The commonest pointwise functions that always give a new tensor. ``elementwise`` is their short cut.
ELEMENTWISE = frozenset(
    {F.silu, F.gelu, F.relu, torch.rsqrt, torch.sigmoid, torch.tanh}
    | {getattr(owner, name) for owner in (torch, Tensor) for name in ("add", "sub", "mul", "div", "pow")}
)


def elementwise(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """``pointwise`` straight from the torch function, with autograd off, if no operand has to move."""
    x = args[0] if args else None
    if type(x) is not ShardedTensor or "out" in kwargs or kwargs.get("inplace") or _has_tensor(kwargs):
        return None
    cut, from_end, pieces = x.cut, x.cut.dim - x.ndim, []
    for value in args:
        if type(value) is ShardedTensor and value.cut == cut and value.ndim == x.ndim:
            pieces.append(value.local)
        elif isinstance(value, DistributedTensor) or _reaches_cut(value, from_end):
            return None
        else:
            pieces.append(value)
    if (like := infer(func, args, kwargs)) is None or like.shape != x.shape:
        return None
    return wrap(func(*pieces, **kwargs), cut, like, x.context)


def _has_tensor(kwargs: dict[str, Any]) -> bool:
    return any(isinstance(value, Tensor) for value in kwargs.values())


def _reaches_cut(value: Any, from_end: int) -> bool:
    return isinstance(value, Tensor) and value.ndim >= -from_end and value.size(from_end) > 1


def is_pointwise(op: OpOverload) -> bool:
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    name, overload = op.__name__.split(".")
    name = name.removesuffix("_")  # an in-place form is often untagged where the other one is
    functional = getattr(getattr(torch.ops.aten, name, None), overload, op)
    return name in _UNTAGGED or torch.Tag.pointwise in (*op.tags, *functional.tags)


def pointwise(call: Call, *args: Any, **kwargs: Any) -> Any:
    outs = [call.out] if isinstance(call.out, Tensor) else call.out
    shape = outs[0].shape
    if written := written_tensors(call.func, args, kwargs):
        leader = written[0]
        if len(written) > 1 or not isinstance(leader, ShardedTensor) or leader.shape != shape:
            return None
    elif (spanning := largest(t for t in operands(args, kwargs) if _spans(t, shape))) is not None:
        leader = spanning
        if _modulates(leader, operands(args, kwargs)):
            args, kwargs = map_operands(lambda t: _without(leader.cut.group, t), args, kwargs)
            return call.func(*args, **kwargs)
    else:  # each sharded operand is one position wide, and is repeated along that dim
        args, kwargs = map_operands(whole, args, kwargs)
        return call.func(*args, **kwargs)

    layout = leader.cut.at(leader.cut.dim + len(shape) - leader.ndim)
    args, kwargs = map_operands(lambda tensor: broadcast_piece(tensor, layout, len(shape)), args, kwargs)
    local = call.func(*args, **kwargs)
    if written:
        return leader
    if isinstance(local, Tensor):
        return call.wrap(local, layout)
    return tuple(wrap(part, layout, like, call.context) for part, like in zip(local, outs))


@rule(torch.ops.aten._to_copy.default)
def convert(call: Call, x: ShardedTensor, **kwargs: Any) -> Any:
    """A cast of a deferred piece stays deferred."""
    if x.deferred and kwargs.get("device") in (None, x.device):
        return defer(x.mosaic.to(call.out.dtype), x.cut, call.out, x)
    return pointwise(call, x, **kwargs)


def _spans(tensor: Tensor, shape: torch.Size) -> bool:
    return isinstance(tensor, ShardedTensor) and tensor.cut.size == shape[tensor.cut.dim - tensor.ndim]


def _without(group: Group, tensor: Tensor) -> Tensor:
    return peeled(tensor) if isinstance(tensor, ShardedTensor) and tensor.cut.group == group else tensor


def _modulates(leader: ShardedTensor, tensors: Iterable[Tensor]) -> bool:
    """Whether split features scale or shift larger hidden states, which are better left whole."""
    if leader.cut.group.level is not Level.FEATURES or leader.cut.dim != leader.ndim - 1:
        return False
    return any(t.numel() > leader.numel() and t.shape[-1:] == leader.shape[-1:] for t in tensors)
