"""Operations along named dims: local if the sharded dim is not among them, else merged from partials."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from surgery._meta import blank
from surgery._tree import map_operands
from surgery.comm.collectives import all_gather, widened
from surgery.sharding.layout import Layout
from surgery.sharding.pieces import largest, nonempty, on_piece
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import ShardedTensor, piece, summed, whole, wrap

aten = torch.ops.aten

# Reducing the ranks' partial results once more gives the whole result: operator -> its form with dims.
_REPEATABLE = {
    aten.amax.default: aten.amax.default,
    aten.max.default: aten.amax.default,
    aten.amin.default: aten.amin.default,
    aten.min.default: aten.amin.default,
    aten.any.default: aten.any.dims,
    aten.any.dim: aten.any.dims,
    aten.any.dims: aten.any.dims,
    aten.all.default: aten.all.dims,
    aten.all.dim: aten.all.dims,
    aten.all.dims: aten.all.dims,
    aten.logsumexp.default: aten.logsumexp.default,
}


def moments(local: Tensor, dims: Sequence[int], layout: Layout) -> tuple[Tensor, Tensor]:
    """The biased variance and the mean over ``dims``, which include the sharded one and are kept.

    Each rank's own moments are merged, which does not lose precision as sums of squares would.
    """
    local = nonempty(widened(local), layout.dim)
    mean = local.mean(list(dims), keepdim=True)
    var = (local - mean).square_().mean(list(dims), keepdim=True)  # var_mean is five times slower on a CPU
    variances, means = all_gather(whole(torch.stack([var, mean])), layout.group).unbind(1)
    shares = means.new_tensor([length / layout.size for length in layout.lengths]).view(-1, *[1] * mean.ndim)
    mean = (shares * means).sum(0)
    return (shares * (variances + (means - mean).square())).sum(0), mean


def _dims(call: Call, ndim: int) -> list[int]:
    dims = call.arguments.get("dim")
    if isinstance(dims, int):
        return [dims % ndim]
    return [dim % ndim for dim in dims] if dims else list(range(ndim))


@rule(
    aten.max.dim,
    aten.min.dim,
    aten.argmax.default,
    aten.argmin.default,
    aten.prod.dim_int,
    aten.cumsum.default,
    aten.cumprod.default,
    aten.topk.default,
    aten.glu.default,
    aten.glu_backward.default,
    aten._softmax.default,
    aten._safe_softmax.default,
    aten._softmax_backward_data.default,
    aten._log_softmax.default,
    aten._log_softmax_backward_data.default,
)
def along_other_dims(call: Call, *args: Any, **kwargs: Any) -> Any:
    ndim = args[0].ndim
    leader = largest(arg for arg in args if isinstance(arg, Tensor) and arg.ndim == ndim)
    if leader is None or leader.cut.dim in (dims := _dims(call, ndim)):
        return None
    layout = leader.cut

    def operand(tensor: Tensor) -> Tensor:
        return nonempty(piece(tensor, layout), layout.dim) if tensor.ndim == ndim else whole(tensor)

    def result(local: Tensor, like: Tensor) -> Tensor:
        dim = layout.dim if like.ndim == ndim else layout.dim - sum(dim < layout.dim for dim in dims)
        return wrap(
            local.narrow(dim, 0, layout.lengths[layout.group.rank]), layout.at(dim), like, call.context
        )

    args, kwargs = map_operands(operand, args, kwargs)
    out = call.func(*args, **kwargs)
    return result(out, call.out) if isinstance(out, Tensor) else tuple(map(result, out, call.out))


@rule(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
def total(call: Call, x: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    if x.cut.dim not in (dims := _dims(call, x.ndim)):
        return along_other_dims(call, x, *args, **kwargs)
    dtype = call.out.dtype
    wide = torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int32)
    local = x.local if kwargs.get("dtype") is None else x.local.to(dtype)
    result = summed(local.sum(dims, dtype=wide), x.cut.group)
    if call.func.overloadpacket is aten.mean:
        result /= math.prod(x.size(dim) for dim in dims)
    return _finished(result, call.out)


@rule(*_REPEATABLE, aten.linalg_vector_norm.default)
def repeatable(call: Call, x: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    layout, order = x.cut, call.arguments.get("ord")
    if order == 0 or (call.func in (aten.any.dims, aten.all.dims) and call.arguments["dim"] == []):
        return None
    if layout.dim not in (dims := _dims(call, x.ndim)):
        return along_other_dims(call, x, *args, **kwargs)

    def reduce(tensor: Tensor) -> Tensor:
        if order is None:
            return _REPEATABLE[call.func](tensor, dims, True)
        return torch.linalg.vector_norm(tensor, order, dims, True)

    local = x.local if kwargs.get("dtype") is None else x.local.to(kwargs["dtype"])
    partials = Layout(layout.group, layout.dim, tuple(accumulate((n > 0 for n in layout.lengths), initial=0)))
    partial = on_piece(reduce, widened(local), layout.dim)
    return _finished(reduce(partials.gather(partial)), call.out)


@rule(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction)
def spread(call: Call, x: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    if x.cut.dim not in (dims := _dims(call, x.ndim)):
        return along_other_dims(call, x, *args, **kwargs)
    if x.is_complex():
        return None
    count, correction = math.prod(x.size(dim) for dim in dims), kwargs.get("correction")
    result, mean = moments(x.local, dims, x.cut)
    result = result * count / max(count - (1 if correction is None else correction), 0)
    if call.func.overloadpacket in (aten.std, aten.std_mean):
        result = result.sqrt()
    if isinstance(call.out, Tensor):
        return _finished(result, call.out)
    return tuple(map(_finished, (result, mean), call.out))


def _finished(result: Tensor, like: Tensor) -> Tensor:
    if isinstance(result, ShardedTensor) and like.is_contiguous():
        return result.reshape(like.shape).to(like.dtype, copy=True, memory_format=torch.contiguous_format)
    result = whole(result)
    return blank(like, result.device).copy_(result.reshape(like.shape))
