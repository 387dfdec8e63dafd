"""Operations along named dims. If the sharded dim is among them, the ranks' results are merged."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from surgery._meta import blank, dense_meta
from surgery.comm.collectives import widened
from surgery.local.idle import nonempty
from surgery.sharding.layout import Layout
from surgery.sharding.plan import Call, Move, OpPlan, Sharded, any_size, rule
from surgery.sharding.rules.common import largest, unless_idle
from surgery.sharding.rules.moments import Moments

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
)
@any_size
def along_other_dims(call: Call, *_: Any, **__: Any) -> OpPlan | None:
    ndim = call.tensors[0].ndim
    leader = largest(x for x in call.tensors if x.ndim == ndim)
    return (
        None if leader is None or leader.layout.dim in _dims(call, ndim) else on_shards(call, leader.layout)
    )


def on_shards(call: Call, layout: Layout) -> OpPlan:
    """For a call that works along other dims than that of ``layout``."""
    ndim = call.tensors[0].ndim
    likes = [call.out] if isinstance(call.out, Tensor) else call.out
    reduced_before = sum(dim < layout.dim for dim in _dims(call, ndim))
    dims = [layout.dim - reduced_before * (like.ndim < ndim) for like in likes]
    specs = tuple(call.sharded(layout.at(dim), like) for dim, like in zip(dims, likes))
    plan = call.on(
        lambda x: x.shard(layout) if x.ndim == ndim else x.full(), specs if len(specs) > 1 else specs[0]
    )
    if not layout.length:
        are_shards = [item is not None and item.move is Move.SHARD for item in plan.inputs]
        plan.kernel = partial(_idle, plan.kernel, are_shards, layout.dim, dims)
    return plan


def _idle(kernel: Any, are_shards: list[bool], dim: int, result_dims: list[int], *operands: Any) -> Any:
    out = kernel(*(nonempty(x, dim) if is_shard else x for x, is_shard in zip(operands, are_shards)))
    if isinstance(out, Tensor):
        return out.narrow(result_dims[0], 0, 0)
    return [x.narrow(dim, 0, 0) for x, dim in zip(out, result_dims)]


@rule(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
@any_size
def total(call: Call, x: Sharded, *_: Any, **kwargs: Any) -> OpPlan | None:
    if x.layout.dim not in (dims := _dims(call, x.ndim)):
        return along_other_dims(call)
    like, given = call.out, kwargs.get("dtype") or x.dtype
    wide = torch.promote_types(like.dtype, torch.float32 if like.dtype.is_floating_point else torch.int32)
    terms = OpPlan(
        lambda local: local.to(given).sum(dims, dtype=wide).view(like.shape), [x.local], call.summed(x.group)
    )
    if call.func.overloadpacket is not aten.mean:
        return OpPlan(partial(_finished, like), [terms.given])
    count = math.prod(x.size(dim) for dim in dims)
    return OpPlan(lambda total: _finished(like, total.div_(count)), [terms.given])


@rule(*_REPEATABLE, aten.linalg_vector_norm.default)
@any_size
def repeatable(call: Call, x: Sharded, *_: Any, **kwargs: Any) -> OpPlan | None:
    layout, order, func, like = x.layout, call.arguments.get("ord"), call.func, call.out
    if order == 0 or (func in (aten.any.dims, aten.all.dims) and call.arguments["dim"] == []):
        return None
    if layout.dim not in (dims := _dims(call, x.ndim)):
        return along_other_dims(call)

    def reduce(tensor: Tensor) -> Tensor:
        if order is None:
            return _REPEATABLE[func](tensor, dims, True)
        return torch.linalg.vector_norm(tensor, order, dims, True)

    bounds, given = (
        tuple(accumulate((n > 0 for n in layout.lengths), initial=0)),
        kwargs.get("dtype") or x.dtype,
    )
    shape = tuple(
        bounds[-1] if dim == layout.dim else 1 if dim in dims else n for dim, n in enumerate(x.shape)
    )
    stacked = call.sharded(Layout(layout.group, layout.dim, bounds), dense_meta(shape, like.dtype))
    partials = OpPlan(unless_idle(lambda local: reduce(widened(local.to(given))), layout), [x.local], stacked)
    return OpPlan(lambda partials: _finished(like, reduce(partials)), [partials.replicate(layout.group)])


@rule(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction)
def spread(call: Call, x: Sharded, *_: Any, **kwargs: Any) -> OpPlan | None:
    if x.layout.dim not in (dims := _dims(call, x.ndim)):
        return along_other_dims(call)
    if x.dtype.is_complex:
        return None
    count, correction, out = math.prod(x.size(dim) for dim in dims), kwargs.get("correction"), call.out
    freedom = max(count - (1 if correction is None else correction), 0)
    is_deviation = call.func.overloadpacket in (aten.std, aten.std_mean)
    shape = [n for dim, n in enumerate(x.shape) if dim not in dims]
    moments = Moments.of(call, x, shape, partial(_var_mean, dims))

    def kernel(gathered: Tensor) -> Any:
        var, mean = moments.merged(gathered)
        result = (var * count / freedom).sqrt() if is_deviation else var * count / freedom
        return (
            _finished(out, result) if isinstance(out, Tensor) else tuple(map(_finished, out, (result, mean)))
        )

    return OpPlan(kernel, [moments.gathered])


def _var_mean(dims: Sequence[int], local: Tensor) -> tuple[Tensor, Tensor]:
    return torch.var_mean(widened(local), list(dims), correction=0)


def _finished(like: Tensor, result: Any) -> Tensor:
    """``result``, which may be sharded at a lower level, with the geometry of ``like``."""
    if like.is_contiguous():
        return result.reshape(like.shape).to(like.dtype, copy=True, memory_format=torch.contiguous_format)
    full = result.full_tensor() if hasattr(result, "full_tensor") else result
    return blank(like, result.device).copy_(full.reshape(like.shape))
