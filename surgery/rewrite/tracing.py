"""Tracing one module's own ``forward``, and refusing where the graph would differ from the code.

Nothing is patched: what watches the code is local to the thread, and the code runs on a copy of the module.
"""

import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import Attribute, TraceError

from surgery._device import accelerator_type
from surgery._snapshot import Snapshot
from surgery._torch import MODULE_CALL, TorchDispatchMode
from surgery._tree import ATOMS, map_operands, operands
from surgery.rewrite.drawn import DrawnGraphModule
from surgery.rewrite.twins import Twins

__all__ = ["TraceError"]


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
    return DrawnGraphModule(Holder(module), trace_graph(module, args, kwargs))


def trace_graph(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Graph:
    if not all(map(is_traceable, (*args, *kwargs.values()))):
        raise TraceError("an argument is not a tensor, a constant or a tuple of these")

    tracer = _Tracer(Holder(module))
    twin = tracer.twins.of(module)
    tensors: Any = tracer.create_proxy("placeholder", "tensors", (), {})
    positions, proxies = count(), dict[int, Any]()
    traced_args, traced_kwargs = map_operands(
        lambda tensor: proxies.setdefault(id(tensor), tensors[next(positions)]), args, kwargs
    )
    forward, before = tracer.twins.function(type(module).forward), Snapshot(twin)
    try:
        with _NothingFrozen(tracer.weights), _watching_calls():
            result = forward(twin, *traced_args, **traced_kwargs)
        tracer.create_node("output", "output", (tracer.create_arg(result),), {})
        if any(before.changes()) or before.opaque_change():
            raise TraceError("forward changes the module's state")
    except TraceError:
        raise
    except Exception as error:
        raise TraceError(f"{type(error).__name__}: {error}") from error
    finally:
        if any(before.changes()) or before.opaque_change():
            before.restore()
    return tracer.graph


def is_traceable(value: Any) -> bool:
    return all(map(is_traceable, value)) if type(value) is tuple else isinstance(value, (*ATOMS, Tensor))


class _Proxy(fx.Proxy):
    """fx would record ``x += y`` as ``x + y``, which other references to ``x`` don't see."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Else ``isinstance(mask, Tensor)`` would be false, and the graph would drop the mask.

        Torch's C++ asks too, and must not be told that this is a tensor.
        """
        if not _thread.is_checking_type:
            return type(self)
        _thread.is_checking_type = False
        source = self.node.args[0] if self.node.target is operator.getitem else None
        if getattr(source, "op", None) != "placeholder":
            raise TraceError("forward checks the type of a computed value")
        return Tensor

    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)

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


class _Attribute(_Proxy, Attribute):
    pass


def modes() -> tuple[bool, ...]:
    """The switches that a graph does not record."""
    return torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", accelerator_type()))


class _Tracer(fx.Tracer):
    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.root, self.graph, self.twins = root, fx.Graph(), Twins(self)
        self.weights = set(map(id, chain(root.parameters(), root.buffers())))
        self.tensor_attrs = {
            value: f"{path}.{name}"
            for path, module in root.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
        }
        self._modes = modes()
        self._constants: dict[int, tuple[Tensor, fx.Node]] = {}

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if modes() != self._modes:
            raise TraceError("forward switches autograd or autocast")
        return super().create_node(*args, **kwargs)

    def create_arg(self, a: Any) -> Any:
        """fx would store a tensor that the code built on the root, and reuse it after a write."""
        if not isinstance(a, Tensor) or a in self.tensor_attrs or id(a) in self.weights:
            return super().create_arg(self.twins.original(a))
        if id(a) not in self._constants:
            self._constants[id(a)] = a, self.create_node("call_function", _constant(a), (), {})
        return self._constants[id(a)][1]


def _constant(tensor: Tensor) -> Callable[[], Tensor]:
    def constant() -> Tensor:
        return tensor.clone()

    return constant


class _NothingFrozen(TorchDispatchMode):
    """Sees what is computed without a proxy. Its result would be a constant of the graph."""

    def __init__(self, weights: set[int]) -> None:
        super().__init__()
        self.weights = weights

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise TraceError("forward draws random numbers of a fixed shape")
        if not self.weights.isdisjoint(map(id, operands(args, kwargs or {}))):
            raise TraceError("forward computes with a weight that it has not read as an attribute")
        return func(*args, **(kwargs or {}))


class _Thread(threading.local):
    #: Whether the model's own code is inside ``isinstance``.
    is_checking_type = False


_thread = _Thread()


@contextmanager
def _watching_calls() -> Iterator[None]:
    """A profile function is the one hook on ``isinstance`` that other threads don't see."""
    earlier: Any = sys.getprofile()
    if earlier is not None and not callable(earlier) and not hasattr(earlier, "enable"):
        raise TraceError("a profiler was running")

    def watch(frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and frame.f_code is MODULE_CALL:
            raise TraceError("forward calls a module that it has not read as an attribute")
        if function is isinstance:
            library = frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "surgery", "inspect")
            is_users = not library or frame.f_code.co_name == "is_tensor"
            _thread.is_checking_type = event == "c_call" and is_users

    sys.setprofile(watch)
    try:
        yield
        if sys.getprofile() is not watch:  # an error in it has removed it, and the code has caught that
            raise TraceError("forward calls a module that it has not read as an attribute")
    finally:
        _thread.is_checking_type = False
        sys.setprofile(earlier if callable(earlier) else None)
        if earlier is not None and not callable(earlier):
            earlier.enable()
