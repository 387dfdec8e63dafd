"""Operations that treat each element by itself."""

from typing import Any

import torch
from torch import Tensor

from surgery._torch import OpOverload, written_tensors
from surgery._tree import map_operands, operands
from surgery.sharding.pieces import broadcast_piece, largest
from surgery.sharding.table import Call
from surgery.sharding.tensor import ShardedTensor, whole, wrap

# Pointwise operators that torch, in some supported release, does not tag as such.
_UNTAGGED = {
    *("_to_copy", "copy", "fill", "zero", "masked_fill", "floor_divide", "rsub", "complex", "polar"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "_prelu_kernel", "_prelu_kernel_backward"),
    *("hardswish", "hardswish_backward", "hardsigmoid_backward", "hardtanh_backward", "elu_backward"),
    *("leaky_relu_backward", "mish_backward", "softplus_backward", "leaky_relu", "elu", "celu", "gelu"),
    *("hardtanh", "hardsigmoid", "softplus", "mish", "threshold", "hardshrink", "softshrink"),
}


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


def _spans(tensor: Tensor, shape: torch.Size) -> bool:
    return isinstance(tensor, ShardedTensor) and tensor.cut.size == shape[tensor.cut.dim - tensor.ndim]
