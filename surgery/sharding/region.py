"""The stretch of a call inside which tensors may stay sharded."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from torch import Tensor

from surgery._torch import backward_id, was_written
from surgery._tree import operands, replace
from surgery.comm.agreement import lockstep
from surgery.comm.group import Group
from surgery.sharding.tensor import DistributedTensor, ShardedTensor, whole

_open: ContextVar[Mapping[str, Group]] = ContextVar("open_regions", default=MappingProxyType({}))
# Not a context variable, because autograd has threads of its own.
_reopened: dict[str, tuple[int, Group]] = {}


@contextmanager
def region(axis: str, group: Group) -> Iterator[None]:
    """Inside, the layers of mesh axis ``axis`` shard over ``group`` and leave their results sharded."""
    token = _open.set({**_open.get(), axis: group})
    try:
        yield
    finally:
        _open.reset(token)


def reopen_in_backward(axis: str, group: Group | None) -> None:
    """Let activation checkpointing recompute with ``group``, until this backward pass sets None or ends."""
    if group is None:
        _reopened.pop(axis, None)
    else:
        _reopened[axis] = backward_id(), group


def active_group(axis: str) -> Group | None:
    if axis in (groups := _open.get()):
        return groups[axis]
    backward, group = _reopened.get(axis, (None, None))
    return group if backward == backward_id() else None


def unshard(tree: Any) -> Any:
    """``tree`` with plain tensors in place of sharded ones. A cache in it stays the same object."""
    return replace(DistributedTensor, whole, tree, in_place=True)


@dataclass(frozen=True)
class Boundary:
    """A method wrapper. The outermost one on the stack opens a region and returns plain tensors."""

    axis: str
    group: Group
    name: str

    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if active_group(self.axis) is not None:
            return method(*args, **kwargs)
        if any(isinstance(value, DistributedTensor) for value in (*args, *kwargs.values())):
            # Activation checkpointing runs part of a region again, after the region has closed.
            with region(self.axis, self._group_of(args, kwargs)):
                return method(*args, **kwargs)
        with lockstep(self.name, (args, kwargs), self.group), region(self.axis, self.group):
            result = method(*args, **kwargs)
            return unshard(result) if self.group.size > 1 else result

    def _group_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Group:
        groups = (t.cut.group for t in operands(args, kwargs) if isinstance(t, ShardedTensor))
        return next(groups, self.group)


@dataclass(frozen=True)
class Unsharded:
    """A method wrapper that gives the method plain tensors, and keeps its layers from sharding."""

    axis: str

    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with region(self.axis, Group.alone()):
            return call_with_plain_tensors(method, args, kwargs)


def call_with_plain_tensors(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gather the tensor arguments. Lists and dicts are left, as they may be caches that the method updates."""
    sharded = {
        id(value): value for value in (*args, *kwargs.values()) if isinstance(value, DistributedTensor)
    }
    return call_with_stand_ins(method, args, kwargs, [(x, whole(x).clone()) for x in sharded.values()])


def call_with_stand_ins(
    method: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    pairs: list[tuple[Tensor, Tensor]],
) -> Any:
    """Call ``method`` with a new copy in place of some arguments, and pass its writes on to the originals."""
    copies = {id(original): copy for original, copy in pairs}
    result = method(
        *(copies.get(id(value), value) for value in args),
        **{name: copies.get(id(value), value) for name, value in kwargs.items()},
    )
    for original, copy in pairs:
        if copy.memory.writes if isinstance(copy, ShardedTensor) else was_written(copy):
            original.copy_(whole(copy))
    return result
