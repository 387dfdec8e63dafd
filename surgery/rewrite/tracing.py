"""Tracing one module's own ``forward``, and refusing where the graph would differ from the code.

Nothing is patched: what watches the code is local to the thread, and the code runs on a copy of the module.
"""

import dis
import inspect
import operator
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import chain
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.fx.proxy import Attribute, TraceError

from surgery._device import accelerator_type
from surgery._snapshot import Snapshot
from surgery._torch import MODULE_CALL, TorchDispatchMode
from surgery._torch.tracers import without_fx_patches
from surgery._tree import ATOMS, operands
from surgery.rewrite.edits import through
from surgery.rewrite.twins import Twins

__all__ = ["TraceError"]

# Keys in a node's ``meta``.
_IS_TENSOR, _CONSTANT_TYPE = "surgery_is_tensor", "surgery_constant_type"


class Holder(nn.Module):
    """The root of a graph: the module is at ``module``, and the one placeholder is the list of tensors."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module


#: A call's arguments, with ``(Tensor, i)`` for the tensor at ``i`` in the graph's list of inputs, and with
#: ``(fx.Node, i)`` for an input of which not even the type is known.
Outline = tuple[tuple[Any, ...], dict[str, Any]]


def outline(args: tuple[Any, ...], kwargs: Mapping[str, Any], inputs: list[Any]) -> Outline:
    """Add the distinct tensors of a call to ``inputs``. Code may ask whether two arguments are the same.

    What a graph can't take is given as ``...``.
    """
    return _outline(args, inputs), {name: _outline(value, inputs) for name, value in kwargs.items()}


def _outline(value: Any, inputs: list[Any]) -> Any:
    if type(value) is tuple:
        return tuple([_outline(item, inputs) for item in value])
    if isinstance(value, (Tensor, fx.Proxy, fx.Node)):
        is_tensor = not isinstance(value, fx.Node) or _IS_TENSOR in value.meta
        for index, other in enumerate(inputs):
            if other is value:
                return Tensor if is_tensor else fx.Node, index
        inputs.append(value)
        return Tensor if is_tensor else fx.Node, len(inputs) - 1
    if isinstance(value, torch.Size):
        return torch.Size(_outline(tuple(value), inputs))
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) and torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(value)
    return value if isinstance(value, ATOMS) else ...


def trial_call(module: nn.Module) -> Outline:
    """A tensor for each required argument of ``forward``."""
    parameters = inspect.signature(own_forward(type(module))).parameters.values()
    required = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    slots = {p: (Tensor, index) for index, p in enumerate(required[1:])}
    return (
        tuple(slot for p, slot in slots.items() if p.kind is not p.KEYWORD_ONLY),
        {p.name: slot for p, slot in slots.items() if p.kind is p.KEYWORD_ONLY},
    )


def own_forward(cls: type) -> Any:
    """The ``forward`` of a class, under any that a built-in pass has put before it."""
    forward = next(vars(c)["forward"] for c in cls.__mro__ if "forward" in vars(c) and not is_ours(c))
    if not inspect.isfunction(forward):
        raise TraceError("its forward is not a Python function")
    return forward


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("surgery.layers.")


def trace_graph(module: nn.Module, call: Outline, wrappers: Sequence[Any] = ()) -> fx.Graph:
    """The graph of the module's own ``forward``, inside these wrappers. Its root is a ``Holder``."""
    tracer = _Tracer(Holder(module))
    twin = tracer.twins.of(module)
    tensors: Any = tracer.create_proxy("placeholder", "tensors", (), {})
    proxies: dict[int, fx.Proxy] = {}

    def argument(value: Any) -> Any:
        if value is ...:
            raise TraceError("an argument is not a tensor, a constant or a tuple of these")
        if type(value) is not tuple:
            return value
        if not value or (value[0] is not Tensor and value[0] is not fx.Node):
            return tuple(map(argument, value))
        kind, index = value
        if index not in proxies:
            proxies[index] = tensors[index]
            proxies[index].node.meta.update({_IS_TENSOR: True} if kind is Tensor else {})
        return proxies[index]

    args, kwargs = argument(call[0]), {name: argument(value) for name, value in call[1].items()}
    forward = through(wrappers, partial(tracer.twins.function(own_forward(type(module))), twin))
    before = Snapshot(twin)
    try:
        with _running(tracer), _NothingFrozen(tracer), _watching_calls(tracer):
            result = forward(*args, **kwargs)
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


def running_tracer() -> "_Tracer | None":
    return _thread.tracer


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Inside, code runs unseen by the tracer that has called it."""
    with without_fx_patches(), _running(None):
        yield


@contextmanager
def _running(tracer: "_Tracer | None") -> Iterator[None]:
    outer, _thread.tracer = _thread.tracer, tracer
    try:
        yield
    finally:
        _thread.tracer = outer


def has_only_real_constants(graph: fx.Graph) -> bool:
    """One that was built under another tracer is fake, and good for that trace only."""
    return all(node.meta.get(_CONSTANT_TYPE, Tensor) is Tensor for node in graph.nodes)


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
        if _IS_TENSOR not in self.node.meta:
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

    def expect_values(self, variables: dict[str, Any]) -> None:
        """A proxy is never None, but what a child returns may be. Have the graph check that."""
        for name, value in variables.items():
            node: Any = value.node if type(value) is _Proxy else None
            while getattr(node, "target", None) is operator.getitem:
                node = node.args[0]
            if getattr(node, "op", None) == "call_module":
                super().create_node("call_function", _refuse_none, (value.node, name), {})

    def create_arg(self, a: Any) -> Any:
        """fx would store a tensor that the code built on the root, and reuse it after a write."""
        if type(a) is OrderedDict:
            return self.create_node("call_function", OrderedDict, (self.create_arg(list(a.items())),), {})
        if isinstance(a, (dict, list)) and type(a) not in (dict, list, immutable_dict, immutable_list):
            raise TraceError(f"a graph would turn a {type(a).__name__} into a plain container")
        if not isinstance(a, Tensor) or a in self.tensor_attrs or id(a) in self.weights:
            return super().create_arg(self.twins.original(a))
        if id(a) not in self._constants:
            self._constants[id(a)] = a, self.create_node("call_function", _constant(a), (), {})
            self._constants[id(a)][1].meta[_CONSTANT_TYPE] = type(a)
        return self._constants[id(a)][1]


def _refuse_none(value: Any, name: str) -> None:
    if value is None:
        raise RuntimeError(
            f"a child returned None for {name!r} in a forward that was traced as if it never did. "
            "Keep the pass away from that module with exclude="
        )


@lru_cache(maxsize=4096)
def _compared_with_none(code: CodeType) -> frozenset[str]:
    """The local variables, which no hook sees being tested with ``is None``."""
    steps = list(dis.get_instructions(code))
    return frozenset(
        load.argval[-1] if isinstance(load.argval, tuple) else load.argval
        for load, test, then in zip(steps, steps[1:], steps[2:])
        if "LOAD_FAST" in load.opname
        and (test.opname.endswith("_NONE") or (test.argval is None and then.opname == "IS_OP"))
    )


def _constant(tensor: Tensor) -> Callable[[], Tensor]:
    def constant() -> Tensor:
        return tensor.clone()

    return constant


class _NothingFrozen(TorchDispatchMode):
    """Sees what is computed without a proxy. Its result would be a constant of the graph."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _thread.tracer is not self.tracer:
            return func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise TraceError("forward draws random numbers of a fixed shape")
        if not self.tracer.weights.isdisjoint(map(id, operands(args, kwargs or {}))):
            raise TraceError("forward computes with a weight that it has not read as an attribute")
        return func(*args, **(kwargs or {}))


class _Thread(threading.local):
    #: Whether the model's own code is inside ``isinstance``.
    is_checking_type = False
    tracer: _Tracer | None = None


_thread = _Thread()


def _is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "surgery", "inspect")


@contextmanager
def _watching_calls(tracer: _Tracer) -> Iterator[None]:
    """A profile function is the one hook on ``isinstance`` that other threads don't see."""
    earlier: Any = sys.getprofile()
    if earlier is not None and not callable(earlier) and not hasattr(earlier, "enable"):
        raise TraceError("a profiler was running")

    def watch(frame: FrameType, event: str, function: Any) -> None:
        if _thread.tracer is not tracer:
            return
        if event == "call" and frame.f_code is MODULE_CALL:
            raise TraceError("forward calls a module that it has not read as an attribute")
        if event == "return" and _is_users(frame):
            tracer.expect_values(
                {name: frame.f_locals.get(name) for name in _compared_with_none(frame.f_code)}
            )
        if function is isinstance:
            is_users = _is_users(frame) or frame.f_code.co_name == "is_tensor"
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
