"""The sharded tensor, and the differentiable ways into and out of it.

Autograd sits above the subclass, so every rank records the same graph and a gradient always means
the whole gradient, however it is stored. Between ``piece`` and ``wrap`` the ranks compute on plain
local tensors, whose gradients are each rank's contribution.

A piece may itself be sharded, over a group of a lower level. The rules of the outer level then take it,
and any other tensor of that lower level, for a plain one.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from surgery._meta import dense_like, infer, stride_order
from surgery._torch import make_wrapper
from surgery._torch.compiler import TRACED_TYPES, Flatten, is_tracing, refuse_to_cache, uncompiled
from surgery.comm.collectives import all_reduce, tracks_grad
from surgery.comm.group import Group, Level
from surgery.comm.messages import digest, gather_numbers
from surgery.comm.world import position
from surgery.local.mosaic import Mosaic
from surgery.sharding.context import Context
from surgery.sharding.deferral import Deferred, Memory
from surgery.sharding.layout import Layout


@cache
def _above(name: str) -> Any:
    """A module that is written with these classes, and so can't be imported first."""
    return import_module(f"surgery.sharding.{name}")


class Proxy(Tensor):
    """Stands for a tensor that is elsewhere or not there yet. It sees an operation before the rules do."""

    __tensor_flatten__ = Flatten()


class DistributedTensor(Tensor):
    """A tensor whose values are not at its own address. Whatever needs them there gathers or raises."""

    context: Context
    __tensor_flatten__ = Flatten()

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(types) > 1 and any(issubclass(kind, Proxy) for kind in types):
            return NotImplemented
        return _above("dispatch").call_function(func, args, kwargs or {})

    def settled(self) -> Tensor:
        """The same values as a ``ShardedTensor`` or a plain tensor, for reading."""
        raise NotImplementedError

    @uncompiled
    def tolist(self) -> Any:
        return gathered(self, "tolist").tolist()

    @uncompiled
    def numpy(self, *, force: bool = False) -> Any:
        array = gathered(self, "numpy").numpy(force=force)
        array.flags.writeable = False  # a write could not reach the pieces
        return array

    @uncompiled
    def __reduce_ex__(self, protocol: Any) -> Any:
        return gathered(self, "pickle").detach().__reduce_ex__(protocol)

    @uncompiled
    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    @uncompiled
    def data_ptr(self) -> NoReturn:
        raise self.context.error(
            "the memory of a sharded tensor was asked for, but no rank holds all of it. "
            "Name the module in exclude= to give it whole tensors. To save split weights, use "
            "surgery.save_checkpoint, or call surgery.undo first."
        )

    @uncompiled
    def untyped_storage(self) -> torch.UntypedStorage:
        if not is_tracing():  # the compiler only asks which tensors share one
            self.data_ptr()
        return super().untyped_storage()

    @uncompiled
    def __dlpack__(self, **_: Any) -> NoReturn:
        self.data_ptr()

    def __repr__(self) -> str:  # type: ignore[override]
        """Never communicates, so one rank may print alone."""
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


class ShardedTensor(DistributedTensor):
    """Has the shape and strides of the one-device tensor, and holds this rank's piece in ``local``.

    The shape, strides and layout are the same on every rank, and so is each decision made from them.
    """

    held: Tensor | Deferred
    cut: Layout  # Tensor.layout is taken
    memory: Memory

    def __new__(
        cls,
        held: Tensor | Deferred,
        layout: Any = None,
        like: Any = None,
        context: Any = None,
        memory: Memory | None = None,
        *,
        requires_grad: bool | None = None,
    ) -> Any:
        if requires_grad is not None:  # offloading moves a weight as ``type(weight)(moved, requires_grad=)``
            return nn.Parameter(held, requires_grad)  # type: ignore[arg-type]
        self = make_wrapper(cls, like, held.dtype, held.device)
        self.held, self.cut, self.context = held, _canonical(layout, like), context
        self.memory = memory or Memory()
        return self

    @property
    def local(self) -> Tensor:
        return self.held.tensor() if isinstance(self.held, Deferred) else self.held

    @local.setter
    def local(self, piece: Tensor) -> None:
        self.held = piece

    @property
    def deferred(self) -> Deferred | None:
        """The piece, if it has not been written out."""
        return self.held if isinstance(self.held, Deferred) and self.held.mosaic else None

    @property
    def mosaic(self) -> Mosaic:
        """The piece, for reading without a gradient."""
        return (self.deferred and self.deferred.mosaic) or Mosaic.of(self.local)

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(kind is not cls and kind not in TRACED_TYPES for kind in types):
            return NotImplemented
        return _above("dispatch").call_operator(func, args, kwargs or {})

    def settled(self) -> Tensor:
        return self

    __tensor_flatten__ = Flatten(
        lambda self: _above("tracing").flatten(self), lambda self: not self.cut.group.level
    )

    @staticmethod
    def __tensor_unflatten__(*args: Any) -> Any:
        return _above("tracing").unflatten(*args)

    def __coerce_same_metadata_as_tangent__(self, *args: Any) -> Any:
        return _above("tracing").as_tangent(self, *args)

    def _stable_hash_for_caching(self) -> NoReturn:
        refuse_to_cache()

    @property
    def is_weight(self) -> bool:
        """Whether it is a parameter or a buffer, which stays split between calls."""
        return self.cut.group.level is Level.STAGE or isinstance(self, nn.Parameter)

    @property
    def placements(self) -> tuple[Layout, ...]:
        """Its cuts, from the outermost in. This and the next two are named as in ``DTensor``."""
        return tuple(cuts_of(self))

    @uncompiled
    def to_local(self) -> Tensor:
        """What this rank holds."""
        local = _unwrap(self)
        return local.to_local() if isinstance(local, ShardedTensor) else local

    @uncompiled
    def full_tensor(self) -> Tensor:
        """The whole, as a plain tensor. Every rank must ask."""
        return whole(self)

    @uncompiled
    def __deepcopy__(self, memo: Any) -> Tensor:
        twin = super().__deepcopy__(memo)
        if self.is_weight:
            twin = nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin
            memo[id(self)] = twin
            twin.context = copy.deepcopy(self.context, memo)  # type: ignore[attr-defined]
        return twin


def cuts_of(tensor: Tensor) -> list[Layout]:
    """The cuts of any tensor, from the outermost in."""
    return [tensor.cut, *cuts_of(tensor.local)] if isinstance(tensor, ShardedTensor) else []


def fits_inside(tensor: ShardedTensor, group: Group) -> bool:
    """Whether the rules for ``group`` may take ``tensor`` for a plain one."""
    return bool(group.level) and all(group.encloses(cut.group) for cut in cuts_of(tensor))


def wrap(local: Tensor, layout: Layout, like: Tensor, context: Context) -> ShardedTensor:
    """Join the ranks' pieces into a tensor with the shape and strides of the dense tensor ``like``."""
    layout = _canonical(layout, like)
    if local.shape != layout.local_shape(like.shape) or like.size(layout.dim) != layout.size:
        raise context.error(
            f"a piece of shape {tuple(local.shape)} does not fit {tuple(like.shape)}, {layout}"
        )
    if tracks_grad(local):
        joined: ShardedTensor = _Wrap.apply(local, layout, like, context)
        return joined
    return ShardedTensor(
        _ordered_like(local.detach() if local.requires_grad else local, like), layout, like, context
    )


def defer(mosaic: Mosaic, layout: Layout, like: Tensor, *sources: ShardedTensor) -> ShardedTensor:
    """As ``wrap``, for pieces that show those of ``sources``. A write to a source writes them out."""
    memories = {m for x in sources for m in (x.deferred.sources if x.deferred else [x.memory])}
    mosaic = mosaic.copied() if any(memory.borrowed for memory in memories) else mosaic.compact()
    deferred = Deferred(mosaic, memories, partial(mosaic.write, stride_order(like)))
    return ShardedTensor(deferred, layout, like, sources[0].context)


def piece(tensor: Tensor, layout: Layout) -> Tensor:
    """This rank's piece of any tensor under ``layout``, for reading."""
    if isinstance(tensor, DistributedTensor):
        tensor = tensor.settled()
    if isinstance(tensor, ShardedTensor):
        if tensor.cut is layout or tensor.cut.group == layout.group:
            return tensor.cut.move(_unwrap(tensor), layout)
        if tensor.cut.group.level > layout.group.level:
            return piece(peeled(tensor), layout)
        if not fits_inside(tensor, layout.group):
            if tensor.cut.group.size == 1:
                return piece(_unwrap(tensor), layout)
            if layout.group.size > 1:
                tensor.context.record("a change of layout")
            return piece(peeled(tensor), layout)
    if tracks_grad(tensor):
        taken: Tensor = _Take.apply(tensor, layout)
        return taken
    return layout.take(tensor)


def shard(tensor: Tensor, layout: Layout, context: Context) -> ShardedTensor:
    """A copy of any tensor under ``layout``."""
    return wrap(piece(tensor, layout).clone(), layout, dense_like(tensor), context)


def whole(tensor: Tensor) -> Tensor:
    """Any tensor as a plain one, the same on every rank. A sharded one is copied."""
    if isinstance(tensor, DistributedTensor):
        tensor = tensor.settled()
    if not isinstance(tensor, ShardedTensor):
        return tensor
    plain: Tensor = _Gather.apply(whole(_unwrap(tensor)), tensor.cut, dense_like(tensor))
    return plain


def peeled(tensor: ShardedTensor) -> Tensor:
    """A copy without the outermost cut. The others stay where they can."""
    joined: Tensor = _Gather.apply(_unwrap(tensor), tensor.cut, dense_like(tensor))
    return joined


def on_local(function: Callable[[Tensor], Tensor], tensor: ShardedTensor) -> ShardedTensor:
    """``tensor`` with another piece of the same shape."""
    return wrap(function(_unwrap(tensor)), tensor.cut, dense_like(tensor), tensor.context)


def across(
    group: Group, collective: Callable[[Tensor], Tensor], local: Tensor, dims: Sequence[int]
) -> Tensor:
    """Run a collective of ``group`` that changes only ``dims``, on pieces that may be sharded again.

    Pieces of different sizes may have been cut in different ways, so the ranks compare their cuts.
    If they differ, each piece is gathered first.
    """
    if not group.level:
        return collective(local)
    if isinstance(local, DistributedTensor):
        local = local.settled()
    inner = local if isinstance(local, ShardedTensor) and local.cut.dim not in dims else None
    if not group.takes_turns:
        if group.size in (1, position()[1]):  # no ranks are left to cut a piece
            return collective(whole(local))
        cut = inner.cut if inner is not None else None
        key = cut and (cut.group.level, cut.dim, cut.bounds, cut.outer)
        if len({number for (number,) in gather_numbers([digest(repr(key).encode())], group)}) > 1:
            inner = None
    if inner is None:
        return collective(whole(local))
    cut, part = inner.cut, _unwrap(inner)
    part = across(group, collective, part, dims) if cut.group.level else collective(part)
    shape = (*part.shape[: cut.dim], cut.size, *part.shape[cut.dim + 1 :])
    if not math.prod(shape):
        return part.reshape(shape)
    return wrap(part, cut, infer(torch.empty, (shape,), {"device": torch.device("meta")}), inner.context)


def reduced(local: Tensor, group: Group) -> Tensor:
    """``all_reduce`` for a piece that may be sharded again."""
    return across(group, partial(all_reduce, group=group), local, ())


def gathered(tensor: Tensor, operation: str) -> Tensor:
    """``whole``, counted as a fallback."""
    if isinstance(tensor, DistributedTensor):
        tensor.context.record(operation)
    return whole(tensor)


def shared(tensor: Tensor, group: Group) -> Tensor:
    """A whole tensor, such as a weight, for use on each rank's piece. Its gradient is summed."""
    if isinstance(tensor, DistributedTensor):
        tensor = tensor.settled()
    if isinstance(tensor, ShardedTensor):
        if tensor.cut.group == group:
            return tensor.cut.gather(_unwrap(tensor))
        if not fits_inside(tensor, group):
            return shared(peeled(tensor), group)
    return _Share.apply(tensor, group) if tracks_grad(tensor) else tensor


def summed(part: Tensor, group: Group) -> Tensor:
    """The sum of the ranks' contributions, as a plain tensor that is the same on every rank."""
    total: Tensor = _Sum.apply(part, group)
    return total


def with_plain_gradient(tensor: Tensor) -> Tensor:
    """A plain tensor that meets a sharded one must not get a sharded gradient."""
    if isinstance(tensor, DistributedTensor) or not tensor.requires_grad:
        return tensor
    alias = tensor.view_as(tensor)
    alias.register_hook(whole)
    return alias


def _canonical(layout: Layout, like: Tensor) -> Layout:
    """On one rank all cuts are the same. Along the first dim, rules use torch's own kernels."""
    if layout.group.size > 1 or (layout.dim == 0 and layout.bounds == (0, like.size(0))):
        return layout
    return Layout(layout.group, 0, (0, like.size(0)))


def _unwrap(tensor: ShardedTensor) -> Tensor:
    return _Unwrap.apply(tensor) if tracks_grad(tensor) else tensor.local


def _ordered_like(tensor: Tensor, like: Tensor) -> Tensor:
    """Dense in the order of ``like``, so that each view of the whole is also a view of the piece."""
    if tensor.is_contiguous() and like.is_contiguous():
        return tensor
    order = stride_order(like)
    if tensor.permute(order).is_contiguous():
        return tensor
    if isinstance(tensor, DistributedTensor):
        return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: Layout, like: Tensor, context: Context) -> Tensor:
        ctx.layout, ctx.nested = layout, isinstance(local, DistributedTensor)
        return wrap(local, layout, like, context)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        local = piece(grad, ctx.layout)
        return local if ctx.nested else whole(local), None, None, None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        ctx.placement = tensor.cut, dense_like(tensor), tensor.context
        return tensor.local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return wrap(grad, *ctx.placement)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, layout: Layout) -> Tensor:
        ctx.placement = layout, dense_like(tensor)
        return layout.take(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Gather.apply(grad, *ctx.placement), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: Layout, like: Tensor) -> Tensor:
        ctx.layout, ctx.nested = layout, isinstance(local, DistributedTensor)
        plain = layout.gather(local)
        if layout.holders == [layout.group.rank]:
            plain = plain.clone()  # it would alias the piece on this rank only
        if isinstance(plain, ShardedTensor):
            return wrap(plain.local, plain.cut, like, plain.context)
        return _ordered_like(plain, like).as_strided(like.shape, like.stride()).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        local = piece(grad, ctx.layout)
        return local if ctx.nested else whole(local), None, None


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return summed(grad, ctx.group), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Group) -> Tensor:
        ctx.group, ctx.nested = group, isinstance(part, DistributedTensor)
        return reduced(part, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = shared(grad, ctx.group)
        return grad if ctx.nested else whole(grad), None
