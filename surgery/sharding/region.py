"""The stretch of a call inside which tensors may stay sharded."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, repeat
from operator import and_, attrgetter, is_not, or_
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from surgery._scopes import setting
from surgery._snapshot import Snapshot
from surgery._torch import (
    after_backward,
    backward_id,
    next_node_number,
    running_node_number,
    without_torch_function,
)
from surgery._torch.backward import node_since
from surgery._torch.bulk import modules_in, slots_of
from surgery._torch.compiler import compiling_the_method, share_graphs_between_stand_ins, without_compiler
from surgery._torch.subclasses import is_foreign, is_foreign_wrapper
from surgery._torch.symbols import without_fallback
from surgery._torch.transforms import is_torch_exporting, refuse_torch_export
from surgery._tree import find, operands, replace
from surgery.comm.consistency import consistency_check
from surgery.comm.dtensor import is_dtensor
from surgery.comm.group import Group
from surgery.comm.redistribute import tracks_grad
from surgery.sharding.context import Context
from surgery.sharding.copies import Copies
from surgery.sharding.foreign import has_foreign_class, keeping_class, replace_inside
from surgery.sharding.gradients.origins import Entry, begin_backward, reducer_of
from surgery.sharding.inputs import take_over, without_dtensors
from surgery.sharding.memory import Scope
from surgery.sharding.subclass import (
    DistributedTensor,
    ForeignView,
    PartialTensor,
    Proxy,
    ShardedTensor,
    layouts_of,
)
from surgery.sharding.tensor import full_tensor, map_local, pending_sums, settled
from surgery.sharding.weights import shard_like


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
_keeper: ContextVar[Any] = ContextVar("keeping_shards", default=None)
# Not a context variable, because autograd has threads of its own.
_reopened: dict[str, tuple[int, range, Group]] = {}
#: The latest regions that autograd has recorded: the axis, the nodes, the group and the module.
_closed: deque[tuple[str, range, Group, ref[nn.Module]]] = deque(maxlen=64)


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


def keeping_shards(owner: Any) -> AbstractContextManager[None]:
    """Inside, the regions that the methods of ``owner`` open leave their results sharded."""
    return setting(_keeper, owner)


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

    def __init__(
        self, axis: str, group: Group, owner: Any = None, inputs: Iterable[Tensor] = (), model: Any = None
    ) -> None:
        self.model = model
        self.axis, self.group, self.owner, self.first_node = axis, group, owner, next_node_number()
        self._watched = -1
        tracked = [
            x for x in inputs if (type(x) in (Tensor, nn.Parameter) or is_foreign(type(x))) and tracks_grad(x)
        ]
        self._leaves = [x for x in tracked if x.is_leaf]
        for x in tracked:
            if not x.is_leaf:
                x.register_hook(_whole_gradient)

    def __call__(self, tensor: Tensor) -> Tensor:
        return _Exit.apply(tensor, self) if tracks_grad(tensor) else tensor

    def pass_by(self, tensor: Tensor) -> None:
        """For a result that is plain already, such as a loss."""
        if reducer_of(self.model) is not None and (node := node_since(tensor, self.first_node)) is not None:
            node.register_prehook(Entry(ref(self.model)))

    def watch_gradients(self) -> None:
        """The backward of a user's own ``autograd.Function`` can hand any tensor a gradient of any layout."""
        if self._watched == backward_id():
            return
        self._watched = backward_id()
        begin_backward(self.model)
        for leaf in self._leaves:
            if leaf.requires_grad:  # it may serve many calls, so its hook must not stay
                after_backward(leaf.register_hook(_whole_gradient).remove)
        if isinstance(self.owner, nn.Module):
            after_backward(partial(_shard_gradients_like_weights, self.owner))


def _shard_gradients_like_weights(model: nn.Module) -> None:
    """No Python runs for a plain weight with a plain gradient, or for one with none."""
    with without_torch_function():
        weights = list(filter(attrgetter("is_leaf"), slots_of(modules_in([model])).tensors))
        grads = list(map(attrgetter("grad"), weights))
    for grad in compress(grads, map(is_foreign, map(type, grads))):
        replace_inside(full_tensor, grad)
    either = map(or_, *(map(isinstance, tensors, repeat(DistributedTensor)) for tensors in (weights, grads)))
    for weight, grad in compress(zip(weights, grads), map(and_, either, map(is_not, grads, repeat(None)))):
        is_pending = type(grad) is PartialTensor and grad.source is not None
        if (
            not (is_pending or isinstance(weight, Proxy))
            and (fitting := shard_like(grad, weight)) is not grad
        ):
            weight.grad = fitting


@unserializable_hook
def _whole_gradient(grad: Tensor) -> Tensor:
    if is_foreign(type(grad)):
        replace_inside(full_tensor, grad)
    return full_tensor(grad)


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
    if isinstance(tensor, ForeignView):
        return isinstance(tensor, nn.Parameter) or is_weight(tensor.viewed)
    return isinstance(tensor, ShardedTensor) and tensor.is_weight


def gathered(tensor: Tensor) -> Tensor:
    """``full_tensor``, except that a micro-batch stays one, and that another library's class is kept."""
    if isinstance(tensor, ForeignView):
        return keeping_class(gathered, tensor)
    if isinstance(tensor := settled(tensor), ShardedTensor) and tensor.group.takes_turns:
        return map_local(full_tensor, tensor) if isinstance(tensor.local, DistributedTensor) else tensor
    return full_tensor(tensor)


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
    share_graphs_between_stand_ins()
    inputs = list(find(Tensor, (args, kwargs)))
    if not {Tensor}.issuperset(map(type, inputs)):
        if any(map(is_dtensor, inputs)):
            inputs = list(find(Tensor, arguments := without_dtensors(owner, args, kwargs)))
            args, kwargs = arguments
        if context is not None:
            for x in inputs:
                take_over(x, group.role, context.for_inputs or context)
    # A backward pass inside the call stays on this thread, where what it recomputes finds the region open.
    same_thread = torch.autograd.set_multithreading_enabled(False)
    with same_thread, without_fallback(), region(axis, group, context), pending_sums(), Scope() as scope:
        leave = Exit(axis, group, owner, inputs if torch.is_grad_enabled() else (), context and context.model)
        result = method(*args, **kwargs)
    number, outlasted = scope.number, ref(scope)
    del scope, inputs
    result = _Results(leave, number, owner is not None and _keeper.get() is owner).hand_out(
        result, (args, kwargs), outlasted
    )
    if isinstance(owner, nn.Module) and torch.is_grad_enabled():
        _closed.append((axis, range(leave.first_node, next_node_number()), group, ref(owner)))
    return result


class _Results:
    """What one region hands out. Its tensors are those of the scope with that ``number``, and later ones."""

    def __init__(self, leave: Exit, number: int, keeps_shards: bool) -> None:
        self.leave, self.number, self.keeps_shards, self.copies = leave, number, keeps_shards, Copies()
        self._done: dict[int, tuple[Tensor, Tensor]] = {}

    def hand_out(self, result: Any, arguments: Any, scope: ref[Scope]) -> Any:
        owner = self.leave.owner
        result = replace(Tensor, self._returned, result, in_place=True)
        replace(Tensor, self._stored, arguments, in_place=True)
        self._done.clear()
        if holds := scope() is not None and _holds_activations(owner, self.number):
            replace(DistributedTensor, self._stored, owner, in_place=True)
        if views := self.copies.finish():
            holders = result, arguments, owner if holds else None
            result = replace(Tensor, lambda x: views.get(id(x), x), holders, in_place=True)[0]
        return result

    def _returned(self, x: Tensor) -> Tensor:
        if id(x) not in self._done:
            self._done[id(x)] = x, self._leaving(x)
        return self._done[id(x)][1]

    def _stored(self, x: Tensor) -> Tensor:
        """An older one is no activation of this call, but an input or an offloaded copy of a split weight."""
        is_sharded = isinstance(bare := x.viewed if isinstance(x, ForeignView) else x, ShardedTensor)
        if is_sharded and (self.copies.has_kept(bare) or not bare.memory.is_newer_than(self.number)):  # type: ignore[attr-defined,arg-type]
            return x
        self.keeps_shards = False
        return self._returned(x)

    def _leaving(self, x: Tensor) -> Tensor:
        if type(x) is Tensor and x.requires_grad:
            self.leave.pass_by(x)
        if has_foreign_class(type(x)) and not isinstance(x, nn.Parameter):
            if replace_inside(self._leaving, x) and is_foreign_wrapper(type(x)):
                return self.leave(x)
            return keeping_class(self._leaving, x) if isinstance(x, ForeignView) else x
        return self.copies.make(x, self._copy) if isinstance(x, DistributedTensor) and not is_weight(x) else x

    def _copy(self, x: Tensor) -> Tensor:
        x = settled(x) if isinstance(x, PartialTensor) else x
        if not isinstance(x, DistributedTensor):
            self.leave.pass_by(x)
            return x
        if self.keeps_shards:
            return self.leave(settled(x))
        if x.spec.placement.group.size > 1 and x.context.replicated is not None:
            x.context.replicated.note("the result", x.shape, x.dtype, lambda: type(self.leave.owner).__name__)
        return self.leave(gathered(x))


def _holds_activations(owner: Any, scope_number: int) -> bool:
    """Whether it is worth searching in Python. Autograd's graph, too, keeps activations alive."""
    tensors = Snapshot(owner).tensors
    held = list(compress(tensors, map(issubclass, map(type, tensors), repeat(DistributedTensor))))
    scopes = set(map(attrgetter("memory.scope"), held)) - {None}
    return not {ShardedTensor}.issuperset(map(type, held)) or any(x.number >= scope_number for x in scopes)


@dataclass(frozen=True)
class Boundary:
    """A wrapper for a method of ``owner``. The outermost one on the stack opens a region."""

    axis: str
    group: Group
    name: str
    owner: Any = None
    context: Context | None = None

    def _traced(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_torch_exporting() and self.group.size > 1:
            refuse_torch_export(self.name)
        is_needless = (self.axis in open_regions() and self.group.replicas is None) or is_torch_exporting()
        return method(*args, **kwargs) if is_needless else NotImplemented

    @compiling_the_method(_traced)
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.group.is_compiled:  # the compiler would break its graph at each operation
            method = without_compiler(method)
        if self.axis in open_regions():
            return method(*args, **kwargs)
        if group := self._recomputing_on(args, kwargs):
            with region(self.axis, group, self.context):  # compiled code sees only those that are open
                return method(*args, **kwargs)
        with consistency_check(self.name, (args, kwargs), self.group, self.owner) as check:
            result = run_in_region(self.axis, self.group, self.owner, method, args, kwargs, self.context)
            return check.returning(result)

    def _recomputing_on(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Group | None:
        """The group of the region that the backward pass is running a part of again, if it is."""
        if (group := active_group(self.axis)) or backward_id() == -1:
            return group
        # No exit led here. A sharded argument shows the group, unless such a one comes from the caller.
        is_entrance = any(axis == self.axis and opener() is self.owner for axis, _, _, opener in _closed)
        layouts = (each for x in operands(args, kwargs) if not is_entrance for each in layouts_of(x))
        groups = (layout.group for layout in layouts if layout.group.level == self.group.level)
        own = (group for group in groups if group.size > 1 or self.group.size == 1)
        return next(chain(own, self._regions_around(running_node_number())), None)

    def _regions_around(self, node: int) -> Iterator[Group]:
        """The groups of those in which ``node`` was recorded, and that a module around this one opened."""
        for axis, nodes, group, opener in reversed(_closed):
            is_outer = axis == self.axis and node in nodes and opener() not in (None, self.owner)
            if is_outer and self.owner in opener().modules():  # type: ignore[union-attr]
                yield group
