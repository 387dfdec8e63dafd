"""The differentiable ways into and out of a distributed tensor.

Autograd sits above the subclass, so every rank records the same graph, and a gradient always means the whole
gradient, however it is stored. Between ``local_shard`` and ``from_shard`` the ranks compute on local tensors,
whose gradients are each rank's contribution.

The functions for a group take any tensor of a lower level for a plain one.
"""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from surgery._meta import Geometry, dense_like, dense_meta, stride_order
from surgery._torch.compiler import is_tracing
from surgery._torch.subclasses import is_foreign_wrapper
from surgery.comm.collectives import all_reduce
from surgery.comm.group import Group, Role
from surgery.comm.lockstep import meet
from surgery.comm.redistribute import move, tracks_grad
from surgery.comm.route import Route
from surgery.sharding.context import Context
from surgery.sharding.gradients.origins import collectors, origin_of
from surgery.sharding.layout import Layout, Partial
from surgery.sharding.spec import Inner, Spec
from surgery.sharding.subclass import (
    DistributedTensor,
    ForeignView,
    PartialTensor,
    ShardedTensor,
    attach,
    fits_inside,
    nesting_of,
    new_tensor,
)


class _Pending(threading.local):
    is_allowed = False
    tensor: PartialTensor | None = None


_pending = _Pending()


def from_shard(local: Tensor, spec: Spec) -> ShardedTensor:
    """The tensor of which each rank gives its shard. ``spec`` must be dense."""
    if tracks_grad(local):
        joined: ShardedTensor = _FromShard.apply(local, spec)
        return joined
    if local.shape != spec.local_shape or spec.geometry.shape[spec.layout.dim] != spec.layout.size:
        shapes = f"{tuple(local.shape)} does not fit {tuple(spec.geometry.shape)}"
        raise spec.context.error(f"a local shard of shape {shapes}, {spec.layout}")
    if local.dtype is not spec.geometry.dtype or local.device != spec.device:
        spec = spec.to(local.dtype, local.device)
    if type(local) is Tensor:  # these flags would not be honoured below dispatch
        local = local.resolve_conj().resolve_neg()
    return attach(in_order(local.detach() if local.requires_grad else local, spec.order), spec)


def wrap(
    local: Tensor, layout: Layout, like: Tensor, context: Context, inner: tuple[Inner, ...] = ()
) -> ShardedTensor:
    """``from_shard``, for a tensor with the shape and strides of the dense tensor ``like``."""
    geometry = Geometry.of(like)._replace(dtype=local.dtype)
    return from_shard(local, Spec.of(geometry, local.device, layout, context, inner))


def distribute(tensor: Tensor, layout: Layout, context: Context, *inner: Layout) -> ShardedTensor:
    """A copy of any tensor under ``layout``, whose local shards are sharded again under ``inner``."""
    local, beneath = local_shard(tensor, layout), tuple(Inner(each, context) for each in inner)
    local = distribute(local, inner[0], context, *inner[1:]) if inner and local.numel() else local.clone()
    return wrap(local, layout, dense_like(tensor), context, beneath)


def map_local(function: Callable[[Tensor], Tensor], tensor: ShardedTensor) -> ShardedTensor:
    """``tensor`` with another local shard of the same shape."""
    return from_shard(function(own_shard(tensor)), tensor.spec.dense)


def own_shard(tensor: ShardedTensor) -> Tensor:
    return _OwnShard.apply(tensor) if tracks_grad(tensor) else tensor.local


def settled(tensor: Tensor) -> Tensor:
    """The same values as a ``ShardedTensor`` or a plain tensor, for reading."""
    if isinstance(tensor, PartialTensor):
        if tracks_grad(tensor):
            return cast(Tensor, _Total.apply(tensor, None))
        return tensor.detach() if torch.is_grad_enabled() else total_of(tensor)  # see _Total
    if isinstance(tensor, ShardedTensor) or not isinstance(tensor, DistributedTensor):
        return tensor
    return settled(tensor.as_subclass(Tensor)) if isinstance(tensor, ForeignView) else tensor.clone()


def local_shard(tensor: Tensor, layout: Layout) -> Tensor:
    """This rank's shard of any tensor under ``layout``, for reading."""
    if isinstance(tensor, PartialTensor) and tensor.spec.placement.group.ranks == layout.group.ranks:
        tensor = _Total.apply(tensor, layout) if tracks_grad(tensor) else total_of(tensor, layout)
    if isinstance(tensor := settled(tensor), ShardedTensor):
        own = tensor.spec.layout
        if own is layout or own.group == layout.group:
            return own_shard(tensor) if own == layout else rerouted(tensor, own.moving_to(layout))
        if own.group.level > layout.group.level:
            return local_shard(unshard(tensor), layout)
        if not fits_inside(tensor, layout.group):
            if own.group.size == 1:
                return local_shard(own_shard(tensor), layout)
            if layout.group.size > 1:
                tensor.context.record("a change of layout")
            return local_shard(_fitted(tensor, layout.group), layout)
    return _Take.apply(tensor, layout) if tracks_grad(tensor) else layout.take(tensor)


def rerouted(tensor: ShardedTensor, route: Route) -> Tensor:
    """What ``route`` brings this rank of ``tensor``. Each rank's use of it adds to the gradient."""
    spec = tensor.spec
    return _routed(own_shard(tensor), route, tensor.group, spec.order, spec.agreed_inner(route.dims))


def replicated(tensor: Tensor, group: Group, context: Context | None = None) -> Tensor:
    """All of a tensor, such as a weight, for use on each rank's shard. Its gradient is summed over the ranks.

    With a ``context``, that sum may be left pending.
    """
    if isinstance(tensor := settled(tensor), ShardedTensor):
        if tensor.group == group:
            return rerouted(tensor, tensor.spec.layout.gathering)
        if not fits_inside(tensor, group):
            return replicated(_fitted(tensor, group), group, context)
    if not tracks_grad(tensor):
        return tensor
    if context is None or group.size == 1 or (node := tensor.grad_fn) is None:
        return _Replicate.apply(tensor, group, None)
    if getattr(node, "gathered_from", None) == group.ranks:  # only a shard of the sum will be needed
        return _Replicate.apply(tensor, group, context)
    if group.role is not Role.FEATURES:
        return _Replicate.apply(tensor, group, None)
    tensor.register_hook(settled)  # once the terms of all its uses, such as q, k and v, have been added
    return _Replicate.apply(tensor, group, context)


def unshard(tensor: ShardedTensor) -> Tensor:
    """A copy without the outermost layout. The others stay where they can."""
    spec = tensor.spec.dense
    return _gathered(own_shard(tensor), spec.layout, spec.meta, spec.agreed_inner([spec.layout.dim]))


def _fitted(tensor: ShardedTensor, group: Group) -> Tensor:
    """With one layout less that is in the way of ``group``. Only the ranks that know of it take part."""
    if group.encloses(tensor.group) and all(group.encloses(x.layout.group) for x in tensor.spec.inner):
        return map_local(partial(_fitted, group=group), tensor)
    return unshard(tensor)


def full_tensor(tensor: Tensor) -> Tensor:
    """Any tensor as a plain one, the same on every rank. A sharded one is copied."""
    if not isinstance(tensor, DistributedTensor) or not isinstance(tensor := settled(tensor), ShardedTensor):
        return tensor
    return _gathered(full_tensor(own_shard(tensor)), tensor.spec.layout, tensor.spec.dense.meta, ())


def all_reduced(term: Tensor, group: Group, inner: Sequence[Inner] = (), *, consume: bool = False) -> Tensor:
    """The sum of the ranks' terms, of which they all make the same use.

    Args:
        inner: How the sum is sharded at lower levels. Every rank must give the same.
        consume: Whether it may overwrite ``term``.
    """
    if tracks_grad(term):
        total: Tensor = _Sum.apply(term, group, inner, None)
        return total
    return _across(group, partial(all_reduce, group=group, consume=consume), term, inner, ())


@contextmanager
def pending_sums() -> Iterator[None]:
    """Inside, one sum at a time may wait for its first use. It is taken before any other collective.

    So the ranks reduce in the same order even if only one of them looks at it, as a hook that logs does.
    """
    was_allowed, _pending.is_allowed = _pending.is_allowed, True
    try:
        yield
        _take_pending_sum()
    finally:
        _pending.is_allowed, _pending.tensor = was_allowed, None


def pending_sum(term: Tensor, spec: Spec) -> Tensor:
    """The sum of the ranks' terms, as a ``PartialTensor`` if it may wait. It may overwrite ``term``."""
    if not _pending.is_allowed:
        return all_reduced(term, spec.placement.group, spec.agreed_inner(), consume=True)
    _take_pending_sum()
    _pending.tensor = partial_tensor(term, spec)
    return _pending.tensor


def _take_pending_sum() -> None:
    if _pending.tensor is not None:
        total_of(_pending.tensor)


def partial_tensor(term: Tensor, spec: Spec, *, is_gradient: bool = False) -> PartialTensor:
    if tracks_grad(term):
        pending: PartialTensor = _Sum.apply(term, spec.placement.group, (), spec)
    else:
        pending = new_tensor(PartialTensor, spec.to(term.dtype, term.device))
        pending.term = term.detach() if term.requires_grad else term
    pending.is_gradient = is_gradient
    return pending


def total_of(tensor: PartialTensor, layout: Layout | None = None) -> Tensor:
    """The sum, taken now if need be: by a reduce-scatter if only its shard under ``layout`` is needed."""
    spec, term = tensor.spec, tensor.term
    group = spec.placement.group
    if _pending.tensor is tensor:
        _pending.tensor = None
    if term is not None and layout is None:
        tensor.total = all_reduced(term, group, spec.agreed_inner(), consume=not tensor.is_gradient)
    elif term is not None and layout is not None:
        local = _routed(term, layout.gathering.adjoint, group, spec.order, spec.agreed_inner([layout.dim]))
        tensor.total = from_shard(local, spec.replace(placement=layout))
    elif (
        layout is None and isinstance(tensor.total, ShardedTensor) and tensor.total.group.ranks == group.ranks
    ):
        tensor.total = unshard(tensor.total)
    tensor.term = None
    return tensor.total


def replica_mean(grad: Tensor, group: Group, place: str = "a weight") -> Tensor:
    """The gradient of a tensor that ``group`` shards is the mean over its replicas, if it spans several."""
    if group.replicas is None:
        return grad
    if not is_tracing():
        meet(group.replicas.ranks, f"averaging the gradient of {place}, of shape {tuple(grad.shape)}")
    return all_reduce(full_tensor(grad), group.replicas) / group.replicas.size


def with_plain_gradient(tensor: Tensor) -> Tensor:
    """A plain tensor that meets a sharded one must not get a sharded gradient."""
    if isinstance(tensor, DistributedTensor) or not tensor.requires_grad or is_foreign_wrapper(type(tensor)):
        return tensor
    alias = tensor.view_as(tensor)
    if alias.requires_grad:  # not so in the operators that another library's class calls
        alias.register_hook(full_tensor)
    return alias


def in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """``tensor``, or else a copy, dense and with its dims in ``order`` from the outermost in memory."""
    if tensor.permute(order).is_contiguous():
        return tensor
    if isinstance(tensor, DistributedTensor):
        return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _routed(
    local: Tensor, route: Route, group: Group, order: Sequence[int], inner: Sequence[Inner]
) -> Tensor:
    if route.is_identity:
        return local
    return _across(group, partial(move, route=route, group=group, order=order), local, inner, route.dims)


def _across(
    group: Group,
    collective: Callable[[Tensor], Tensor],
    local: Tensor,
    inner: Sequence[Inner],
    dims: Collection[int],
) -> Tensor:
    """Run a collective that changes only ``dims``, once all ranks have sharded ``local`` as ``inner``."""
    if not group.level:
        return collective(local)
    _take_pending_sum()
    if group.size == 1 or group.takes_turns:  # there is no other rank to agree with
        inner = nesting_of(local := settled(local))
    if not inner or inner[0].layout.dim in dims:
        return collective(full_tensor(local))
    layout, context, beneath = inner[0]
    part = _across(group, collective, local_shard(local, layout), inner[1:], dims)
    shape = (*part.shape[: layout.dim], layout.size, *part.shape[layout.dim + 1 :])
    if not all(shape):
        return part.reshape(shape)
    return wrap(part, layout, dense_meta(shape, part.dtype), context, beneath)


def _gathered(local: Tensor, layout: Layout, like: Tensor, inner: Sequence[Inner]) -> Tensor:
    if tracks_grad(local):
        full: Tensor = _Gather.apply(local, layout, like, inner)
        return full
    full = _routed(local, layout.gathering, layout.group, order := tuple(stride_order(like)), inner)
    if layout.group.size == 1 or layout.group.takes_turns:
        full = full.clone()  # it may alias the shard
    if isinstance(full, ShardedTensor):
        return wrap(full.local, full.spec.layout, like, full.context, full.spec.inner)
    if (full := in_order(full, order)).stride() != like.stride():  # as dims of size 1 may have any
        full = full.as_strided(like.shape, like.stride())
    return full.clone() if is_tracing() else full.detach()  # the compiler can't follow a write to that view


def _readable(grad: Tensor) -> Tensor:
    if is_foreign_wrapper(type(grad)):
        raise RuntimeError(
            f"a gradient of type {type(grad).__name__} has reached a sharded tensor, but only that class "
            "knows where its values are. Name the modules that use such tensors in exclude=, or use no_grad"
        )
    return grad


class _FromShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, spec: Spec) -> Tensor:
        ctx.layout, ctx.nested = spec.layout, isinstance(local, DistributedTensor)
        return from_shard(local, spec)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        local = local_shard(grad if type(grad) is ShardedTensor else _readable(grad), ctx.layout)
        return local if ctx.nested else full_tensor(local), None


class _OwnShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        ctx.spec, ctx.origin = tensor.spec.dense, origin_of(tensor)
        return tensor.local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return from_shard(settled(grad), ctx.spec)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, layout: Layout) -> Tensor:
        ctx.source = layout, dense_like(tensor), nesting_of(tensor)
        return layout.take(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _gathered(grad, *ctx.source), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: Layout, like: Tensor, inner: Sequence[Inner]) -> Tensor:
        ctx.layout, ctx.nested = layout, isinstance(local, DistributedTensor)
        ctx.gathered_from = layout.group.ranks if layout.group.role is Role.WEIGHTS else None
        return _gathered(local, layout, like, inner)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        local, _ = _FromShard.backward(ctx, replica_mean(grad, ctx.layout.group))
        # A weight's gradient lasts, and as a view it would keep the whole one.
        return local.clone() if ctx.gathered_from else local, None, None, None


class _Replicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group, context: Context | None) -> Tensor:
        ctx.group, ctx.inner, ctx.context = group, tuple(nesting_of(tensor)), context
        ctx.origin = origin_of(tensor)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        if collectors and ctx.origin and not grad.is_sparse and (later := ctx.origin.collector(ctx.group)):
            return ctx.origin.leave(later, grad, ctx.group.size), None, None
        if ctx.context is None or not grad.numel():
            return all_reduced(grad, ctx.group, ctx.inner), None, None
        geometry = Geometry.dense(grad.shape, grad.dtype)
        spec = Spec.of(geometry, grad.device, Partial(ctx.group), ctx.context, ctx.inner)
        return partial_tensor(grad, spec, is_gradient=True), None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, group: Group, inner: Sequence[Inner], pending: Spec | None) -> Tensor:
        ctx.group, ctx.nested = group, isinstance(term, DistributedTensor)
        return all_reduced(term, group, inner) if pending is None else partial_tensor(term, pending)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = replicated(_readable(grad), ctx.group)
        return grad if ctx.nested else full_tensor(grad), None, None, None


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: PartialTensor, layout: Layout | None) -> Tensor:
        # The tensor's own alias shares its version counter, so a backward pass notices a write to it.
        return (tensor if layout is None else total_of(tensor, layout)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


# The names that eager rules know these by.
piece, shared, summed = local_shard, replicated, all_reduced
