"""Tensors that a method creates in order to fill them."""

import dis
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surgery._torch.compiler import IdleInGraph, compiling_the_method, without_compiler
from surgery._tree import operands
from surgery.comm.group import Group, Role
from surgery.layers.conv import AXIS, Sharding
from surgery.sharding.layout import Layout
from surgery.sharding.region import active_group
from surgery.sharding.subclass import Proxy, ShardedTensor
from surgery.sharding.tensor import distribute

_FACTORIES = frozenset({torch.empty, torch.zeros, Tensor.new_empty, Tensor.new_zeros})


def filling_methods(module: nn.Module) -> list[str]:
    """The methods whose code creates a blank tensor, and assigns to a subscript."""
    cls: type = type(module)
    return _filling_methods(cls)


@cache
def _filling_methods(cls: type) -> list[str]:
    def fills(function: Any) -> bool:
        if not inspect.isfunction(function) or not inspect.isfunction(function := inspect.unwrap(function)):
            return False
        creates = any(factory.__name__ in function.__code__.co_names for factory in _FACTORIES)
        return creates and any(op.opname in ("STORE_SUBSCR", "STORE_SLICE") for op in dis.Bytecode(function))

    return [name for name in dir(cls) if fills(inspect.getattr_static(cls, name, None))]


@dataclass(frozen=True)
class ShardBuffers(IdleInGraph):
    """A wrapper for a method of ``owner``, which shards the blank tensors that it creates.

    A plain one could only take a sharded result by gathering it. Those are sharded that have the device and
    the number of dims of the method's first tensor argument. In a compiled method they stay plain.
    """

    wrap_priority: ClassVar[int] = -1  # inside the wrappers that choose the ranks, such as that of the tiles

    owner: nn.Module
    sharding: Sharding

    @compiling_the_method()
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if without_compiler(method) is not method:
            return method(*args, **kwargs)
        x, group = next(operands(args, kwargs), None), active_group(AXIS)
        if group is None or group.size == 1 or x is None or x.ndim < 4 or isinstance(x, Proxy):
            return method(*args, **kwargs)
        if isinstance(x, ShardedTensor) and x.group.role is not Role.POSITIONS:
            return method(*args, **kwargs)
        with _ShardingBlanks(self, group, x.ndim, x.device):
            return method(*args, **kwargs)


@dataclass
class _ShardingBlanks(TorchFunctionMode):
    wrapper: ShardBuffers
    group: Group
    ndim: int
    device: torch.device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func in _FACTORIES
            and set(types) <= {Tensor, ShardedTensor}
            and kwargs.keys() <= {"dtype", "device"}
        ):
            caller: Any = inspect.currentframe()
            is_own = caller.f_back.f_locals.get("self") is self.wrapper.owner  # not the engine's or a child's
            if is_own and (buffer := self._created(func, args, kwargs)) is not None:
                return buffer
        return func(*args, **kwargs)

    def _created(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        if args and isinstance(args[0], Tensor):
            kwargs = {name: kwargs.get(name) or getattr(args[0], name) for name in ("dtype", "device")}
            args = args[1:]
        size = args[0] if args and isinstance(args[0], Sequence) else args
        sharding = self.wrapper.sharding
        if len(size) != self.ndim or min(size) < 1:
            return None
        layouts = [
            Layout.even(group, self.ndim + dim, size[dim])
            for dim, group in sharding.grid or [(sharding.dim, self.group)]
            if size[dim] >= group.size
        ]
        if not layouts or (element := torch.zeros((), **kwargs)).device != self.device:
            return None
        return distribute(element.expand(*size), layouts[0], sharding.context, *layouts[1:])
