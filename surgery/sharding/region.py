"""The stretch of a call inside which tensors may stay sharded."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from surgery._scopes import setting
from surgery._torch import (
    after_backward,
    backward_id,
    next_node_number,
    running_node_number,
    write_count,
)
from surgery._torch.compiler import compiling_the_method, uncompiled, without_compiler
from surgery._tree import find, operands, replace
from surgery.comm.agreement import lockstep
from surgery.comm.collectives import tracks_grad
from surgery.comm.group import Group
from surgery.sharding.context import Context
from surgery.sharding.deferral import Memory, next_memory_number
from surgery.sharding.tensor import DistributedTensor, Proxy, ShardedTensor, cuts_of, on_local, whole
from surgery.sharding.weights import cut_like


class Region(NamedTuple):
    """``context`` is that of the tensors that get sharded in it, if they all have one."""

    group: Group
    context: Context | None = None


class _Open(threading.local):
    """Not a context variable, which the compiler can't read."""

    def __init__(self) -> None:
        self.regions: Mapping[str, Region] = {}


_open = _Open()
_plain = ContextVar("plain_tensors", default=False)
# Not a context variable, because autograd has threads of its own.
_reopened: dict[str, tuple[int, range, Group]] = {}


def region(axis: str, group: Group, context: Context | None = None) -> AbstractContextManager[None]:
    """Inside, the layers of mesh axis ``axis`` shard over ``group`` and leave their results sharded."""
    return regions({**_open.regions, axis: Region(group, context)})


@contextmanager
def regions(wanted: Mapping[str, Region]) -> Iterator[None]:
    """Inside, just these regions are open."""
    outer, _open.regions = _open.regions, wanted
    try:
        yield
    finally:
        _open.regions = outer


def open_regions() -> Mapping[str, Region]:
    return _open.regions


def plain_tensors(wanted: bool = True) -> AbstractContextManager[None]:
    """Inside, not even a pass for one device makes sharded tensors."""
    return setting(_plain, wanted)


wants_plain_tensors = _plain.get


def active_group(axis: str) -> Group | None:
    if axis in (found := _open.regions):
        return found[axis].group
    if axis in _reopened:
        backward, nodes, group = _reopened[axis]
        if backward == backward_id() and running_node_number() in nodes:
            return group
    return None


class Exit:
    """The end of a region in the autograd graph. Make one as the region opens.

    Activation checkpointing runs parts of a region again in the backward pass, and they must shard as
    they did. So the region is open again while the backward pass is among the region's nodes.
    """

    def __init__(self, axis: str, group: Group, owner: Any = None, inputs: Iterable[Tensor] = ()) -> None:
        self.axis, self.group, self.owner, self.first_node = axis, group, owner, next_node_number()
        tracked = [x for x in inputs if type(x) in (Tensor, nn.Parameter) and tracks_grad(x)]
        self._leaves = [x for x in tracked if x.is_leaf]
        for x in tracked:
            if not x.is_leaf:
                x.register_hook(_whole_gradient)

    def __call__(self, tensor: Tensor) -> Tensor:
        return _Exit.apply(tensor, self) if tracks_grad(tensor) else tensor

    def watch_gradients(self) -> None:
        """The backward of a user's own ``autograd.Function`` can hand any tensor a gradient of any cut."""
        for leaf in self._leaves:
            if leaf.requires_grad:  # it may serve many calls, so its hook must not stay
                after_backward(leaf.register_hook(_whole_gradient).remove)
        after_backward(self._recut_gradients)

    def _recut_gradients(self) -> None:
        for weight in self.owner.parameters() if isinstance(self.owner, nn.Module) else ():
            grad = None if isinstance(weight, Proxy) else weight.grad
            if grad is not None and any(isinstance(t, DistributedTensor) for t in (grad, weight)):
                weight.grad = cut_like(grad, weight)


@unserializable_hook
def _whole_gradient(grad: Tensor) -> Tensor:
    return whole(grad)


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, end: Exit) -> Tensor:
        ctx.end, ctx.nodes = end, range(end.first_node, next_node_number())
        ctx.save_for_backward(tensor.new_empty(0))
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        _reopened.pop(ctx.end.axis, None)
        _ = ctx.saved_tensors  # a checkpoint around the whole region recomputes now, on all ranks at once
        _reopened[ctx.end.axis] = backward_id(), ctx.nodes, ctx.end.group
        ctx.end.watch_gradients()
        return grad, None


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardedTensor) and tensor.is_weight


def joined(tensor: Tensor) -> Tensor:
    """``whole``, except that a micro-batch stays one."""
    if isinstance(tensor, DistributedTensor):
        tensor = tensor.settled()
    if isinstance(tensor, ShardedTensor) and tensor.cut.group.takes_turns:
        return on_local(whole, tensor) if isinstance(tensor.local, DistributedTensor) else tensor
    return whole(tensor)


def run_in_region(
    axis: str,
    group: Group,
    owner: Any,
    method: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: Context | None = None,
) -> Any:
    """Call ``method``, then gather what it returns, and what it stored in its arguments and in ``owner``."""
    first_memory = next_memory_number()
    with region(axis, group, context):
        leave = Exit(axis, group, owner, find(Tensor, (args, kwargs)) if torch.is_grad_enabled() else ())
        result = method(*args, **kwargs)
    if not Memory.alive:
        return result

    def gather(x: Tensor) -> Tensor:
        return x if is_weight(x) else leave(joined(x))

    def gather_if_new(x: Tensor) -> Tensor:
        """An older one is no activation of this call, but perhaps an offloaded copy of a split weight."""
        return x if isinstance(x, ShardedTensor) and x.memory.number < first_memory else gather(x)

    result = replace(DistributedTensor, gather, (result, args, kwargs), in_place=True)[0]
    if Memory.alive:  # searching a large model takes a while
        replace(DistributedTensor, gather_if_new, owner, in_place=True)
    return result


@dataclass(frozen=True)
class Boundary:
    """A wrapper for a method of ``owner``. The outermost one on the stack opens a region."""

    axis: str
    group: Group
    name: str
    owner: Any = None
    context: Context | None = None

    def _traced(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs) if self.axis in open_regions() else NotImplemented

    @compiling_the_method(_traced)
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.group.level:  # the compiler would break its graph at each operation
            method = without_compiler(method)
        if self.axis in open_regions():
            return method(*args, **kwargs)
        if group := self._recomputing_on(args, kwargs):
            with region(self.axis, group, self.context):  # compiled code sees only those that are open
                return method(*args, **kwargs)
        with lockstep(self.name, (args, kwargs), self.group, self.owner):
            return run_in_region(self.axis, self.group, self.owner, method, args, kwargs, self.context)

    def _recomputing_on(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Group | None:
        """The group of the region that the backward pass is running a part of again, if it is."""
        if (group := active_group(self.axis)) or backward_id() == -1:
            return group
        cuts = (cut for tensor in operands(args, kwargs) for cut in cuts_of(tensor))  # no exit led here
        groups = (cut.group for cut in cuts if cut.group.level == self.group.level)
        return next((group for group in groups if group.size > 1 or self.group.size == 1), None)


@dataclass(frozen=True)
class Unsharded:
    """A method wrapper that gives the method plain tensors, and keeps its layers from sharding."""

    axis: str

    @uncompiled
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with region(self.axis, Group.alone()), plain_tensors():
            return call_with_plain_tensors(method, args, kwargs)


def call_with_plain_tensors(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gather the arguments. Lists and dicts stay the same objects: they may be caches that get updated."""
    if not Memory.alive:
        return method(*args, **kwargs)
    pairs: list[tuple[Tensor, Tensor]] = []

    def gather(tensor: Tensor) -> Tensor:
        if is_weight(tensor):
            return tensor
        pairs.append((tensor, whole(tensor).clone()))
        return pairs[-1][1]

    args, kwargs = replace(DistributedTensor, gather, (args, dict(kwargs)), in_place=True)
    return call_with_stand_ins(method, args, kwargs, pairs)


def call_with_stand_ins(
    method: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    pairs: list[tuple[Tensor, Tensor]],
) -> Any:
    """Call ``method`` with a new copy in place of some arguments, and pass its writes on to the originals."""
    result = method(
        *(_stand_in(value, pairs) for value in args),
        **{name: _stand_in(value, pairs) for name, value in kwargs.items()},
    )
    for original, copy in pairs:
        pass_writes_on(original, copy)
    return result


def _stand_in(value: Any, pairs: list[tuple[Tensor, Tensor]]) -> Any:
    for original, copy in pairs:
        if value is original:
            return copy
    return value


def pass_writes_on(original: Tensor, copy: Tensor) -> None:
    if copy.memory.writes if isinstance(copy, ShardedTensor) else write_count(copy) != 0:
        original.copy_(joined(copy))
