"""Tracing one module's own ``forward``, and refusing where the graph would differ from the code."""

import builtins
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import TraceError

from surgery._device import accelerator_type
from surgery._snapshot import Snapshot
from surgery._tree import ATOMS, map_operands

__all__ = ["TraceError"]

_isinstance = isinstance


class Holder(nn.Module):
    """The root of a graph: the module is at ``module``, and the one placeholder is the list of tensors."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module


def trace(module: nn.Module, /, *args: Any, **kwargs: Any) -> fx.GraphModule:
    """Trace ``module.forward`` for a call like this one. Its children are called, not entered.

    Tensor arguments become inputs, and only that they are tensors matters. Everything else, ``None``
    and the module's settings included, is fixed in the graph. The result takes a list of the tensors,
    and has the module's members under ``module``.

    Raises:
        TraceError: If the code branches on a tensor, changes state, draws random numbers that the graph would
            freeze, or switches autograd or autocast.
    """
    return fx.GraphModule(Holder(module), trace_graph(module, args, kwargs))


def trace_graph(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Graph:
    if not all(map(is_traceable, (*args, *kwargs.values()))):
        raise TraceError("an argument is not a tensor, a constant or a tuple of these")

    class Call(Holder):
        def forward(self, tensors: Any) -> Any:
            positions, proxies = count(), dict[int, Any]()
            traced_args, traced_kwargs = map_operands(
                lambda tensor: proxies.setdefault(id(tensor), tensors[next(positions)]), args, kwargs
            )
            return type(module).forward(module, *traced_args, **traced_kwargs)

    before, rng_state = Snapshot((module, torch.default_generator)), torch.get_rng_state()
    try:
        with _type_checks_answered():
            graph = _Tracer().trace(Call(module))
        if any(before.changes()) or before.opaque_change():
            raise TraceError("forward changes the module's state")
        if not torch.equal(rng_state, torch.get_rng_state()):
            raise TraceError("forward draws random numbers of a fixed shape")
    except TraceError:
        raise
    except Exception as error:
        raise TraceError(f"{type(error).__name__}: {error}") from error
    finally:
        before.restore()
    return graph


def is_traceable(value: Any) -> bool:
    return all(map(is_traceable, value)) if type(value) is tuple else isinstance(value, (*ATOMS, Tensor))


class _Proxy(fx.Proxy):
    """fx would record ``x += y`` as ``x + y``, which other references to ``x`` don't see."""

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, key, value), {})

    def __iadd__(self, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", operator.iadd, (self, other), {})

    def __isub__(self, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", operator.isub, (self, other), {})

    def __imul__(self, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", operator.imul, (self, other), {})

    def __itruediv__(self, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", operator.itruediv, (self, other), {})

    def __iand__(self, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", operator.iand, (self, other), {})

    def __ior__(self, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", operator.ior, (self, other), {})


def modes() -> tuple[bool, ...]:
    """The switches that a graph does not record."""
    return torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", accelerator_type()))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self) -> None:
        super().__init__()
        self._modes = modes()
        self._constants: dict[int, tuple[Tensor, fx.Node]] = {}

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if modes() != self._modes:
            raise TraceError("forward switches autograd or autocast")
        return super().create_node(*args, **kwargs)

    def create_arg(self, a: Any) -> Any:
        """fx would store a tensor that the code built on the root, and reuse it after a write."""
        if not isinstance(a, Tensor) or a in self.tensor_attrs or any(a is t for t in self._members()):
            return super().create_arg(a)
        if id(a) not in self._constants:
            self._constants[id(a)] = a, self.create_node("call_function", _constant(a), (), {})
        return self._constants[id(a)][1]

    def _members(self) -> Iterator[Tensor]:
        yield from self.root.parameters()
        yield from self.root.buffers()


def _constant(tensor: Tensor) -> Callable[[], Tensor]:
    def constant() -> Tensor:
        return tensor.clone()

    return constant


@contextmanager
def _type_checks_answered() -> Iterator[None]:
    """To a traced ``isinstance(mask, Tensor)``, fx would say no, and the graph would drop the mask."""

    def checked(value: Any, kinds: Any) -> bool:
        if not _isinstance(value, fx.Proxy):
            return _isinstance(value, kinds)
        caller = sys._getframe(1)
        library = caller.f_globals.get("__name__", "").partition(".")[0] in ("torch", "surgery", "inspect")
        if library and caller.f_code.co_name != "is_tensor":
            return _isinstance(value, kinds)
        source = value.node.args[0] if value.node.target is operator.getitem else None
        if getattr(source, "op", None) != "placeholder":
            raise TraceError("forward checks the type of a computed value")
        return issubclass(Tensor, kinds)

    builtins.isinstance = checked
    try:
        yield
    finally:
        builtins.isinstance = _isinstance
