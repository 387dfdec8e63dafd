"""The private API of ``torch.compile``. None of it imports the compiler for those who don't use it."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, wraps
from inspect import getattr_static
from itertools import repeat
from operator import attrgetter
from types import FunctionType, MethodType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import (
    _FrameAction,
    _FrameExecStrategy,
    set_code_exec_strategy,
    set_eval_frame,
)
from torch._guards import _TLS
from torch._subclasses.fake_tensor import FakeTensor, UnsupportedFakeTensorException
from torch._subclasses.functional_tensor import FunctionalTensor

from surgery._torch import constant_in_graph
from surgery._torch.bulk import modules_in
from surgery._torch.higher_order import Capturable, is_capturing, is_in_branch

F = TypeVar("F", bound=Callable[..., Any])

#: The classes that stand for plain tensors while the compiler traces.
TRACED_TYPES = (FakeTensor, FunctionalTensor)


def is_tracing() -> bool:
    """Whether the compiler is running this code on fake tensors, to record its operations."""
    return _TLS.__dict__.get("tracing_context") is not None  # TracingContext.try_get is five times slower


def refuse_to_trace(reason: str) -> NoReturn:
    """Have the compiler break its graph, and leave the current operation to run eagerly."""
    raise UnsupportedFakeTensorException(reason)


def forbids_graph_breaks() -> bool:
    """Whether what is being traced was compiled with ``fullgraph=True``."""
    from torch._dynamo.symbolic_convert import tls

    return bool(getattr(getattr(tls, "current_tx", None), "one_graph", False))


def refuse_to_cache() -> NoReturn:
    from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache

    raise BypassAOTAutogradCache("what a sharded tensor is traced into depends on the job")


class Flatten:
    """The method ``__tensor_flatten__``, for a class of which the compiler may take only some tensors.

    It would treat the others as objects that are no tensors, so code that has one is left to run eagerly.
    A higher-order operator can't be left so. While one captures its functions, the tensor has no metadata and
    only the inner tensor ``blank``, from which ``__tensor_unflatten__`` is to make a plain one.
    """

    def __init__(self, method: Callable[[Any], Any] | None = None, only_if: Any = None) -> None:
        self.method, self.only_if = method, only_if

    def __get__(self, tensor: Tensor | None, owner: type) -> Any:
        if is_capturing() and issubclass(owner, Capturable):
            return lambda *_: (["blank"], None)
        if self.method and (tensor is None or self.only_if is None or self.only_if(tensor)):
            return self.method.__get__(tensor, owner)
        if tensor is not None and is_tracing() and is_reading_bytecode():
            from torch._dynamo.exc import SkipFrame

            raise SkipFrame(f"this {owner.__name__} can't be compiled")
        raise AttributeError("__tensor_flatten__")


def is_reading_bytecode() -> bool:
    """As opposed to running operations on fake tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is None


def uncompiled(function: F) -> F:
    """``torch.compiler.disable``, at no cost for a call."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return inlined_or_eager(function)


def hidden_method(cls: type, name: str) -> Any:
    """For traced code: a method of a class that is allowed in graphs, and so closed to the compiler."""
    return getattr(_Hidden, _reveal(cls, name))


@constant_in_graph
def _reveal(cls: type, name: str) -> str:
    from torch._dynamo.trace_rules import is_callable_allowed

    key, method = f"{name}_{id(cls)}", getattr_static(cls, name, None)
    if is_callable_allowed(cls) and isinstance(method, FunctionType):
        setattr(_Hidden, key, method)
        return key
    return "nothing"


class _Hidden:
    nothing = None


def only_inlined(function: F) -> F:
    """The compiler traces through ``function`` from a caller, but starts no graph at it.

    Code that all modules share would soon reach the limit on recompilations.
    """
    return _skipped(function, _FrameAction.DEFAULT)


def inlined_or_eager(function: F) -> F:
    """As ``only_inlined``, and no graph starts in what it calls either."""
    return _skipped(function, _FrameAction.SKIP)


def _skipped(function: F, inside: _FrameAction) -> F:
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, inside))
    return function


class IdleInGraph:
    """The base of a wrapper that a graph does without. The compiler does not even trace it."""


def compiling_the_method(traced: Callable[..., Any] | None = None) -> Callable[[F], F]:
    """For a wrapper ``(self, method, ...)`` that runs eagerly, and lets the compiler have the method.

    Reached from code that is being compiled, ``traced`` stands in for it, unless it returns NotImplemented.
    """

    def decorate(wrapper: F) -> Any:
        @only_inlined
        @wraps(wrapper)
        def call(self: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                if traced is None or is_in_branch():  # such an operator will run it on whole tensors
                    return method(*args, **kwargs)
                result = traced(self, method, *args, **kwargs)
                return wrapper(self, method, *args, **kwargs) if result is NotImplemented else result
            if (compiler := set_eval_frame(None)) is None:
                return wrapper(self, method, *args, **kwargs)
            try:
                return wrapper(self, partial(_under, compiler, _visible(method)), *args, **kwargs)
            finally:
                set_eval_frame(compiler)

        uncompiled(wrapper)
        return call

    return decorate


def _visible(method: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler starts no graph in torch's own code, such as the ``forward`` of an ``nn.Sequential``."""
    is_torchs = type(method) is MethodType and method.__module__.startswith("torch.nn.")
    return partial(_call, method) if is_torchs and method.__self__._modules else method  # type: ignore[attr-defined]


def _call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


def without_compiler(method: Callable[..., Any]) -> Callable[..., Any]:
    """For such a wrapper, in a call where the method had better run eagerly."""
    return method.args[1] if isinstance(method, partial) and method.func is _under else method


def excuse_from_compiling(method: Callable[..., Any]) -> None:
    """For such a call. Under ``fullgraph=True`` it would raise if the compiler got nothing at all."""
    if without_compiler(method) is not method:
        _under(method.args[0], _nothing)  # type: ignore[attr-defined]


def _nothing() -> None:
    torch.is_grad_enabled()


def has_compiled_part(model: torch.nn.Module) -> bool:
    """By ``module.compile()``, ``torch.compile(module)``, or ``torch.compile`` on a ``forward``."""
    modules = modules_in([model]) if "torch._dynamo" in sys.modules else []
    forwards = map(attrgetter("forward"), modules)
    is_wrapped = map(hasattr, forwards, repeat("_torchdynamo_orig_callable"))
    return any(map(attrgetter("_compiled_call_impl"), modules)) or any(is_wrapped)


def _under(compiler: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer = set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        set_eval_frame(outer)


class StandIn:
    """The base of an object that takes the place of one module's method."""


def share_graphs_between_stand_ins() -> None:
    """Call this before compiled code may meet one."""
    if "torch._dynamo" in sys.modules:
        _guard_stand_ins_by_type()


@cache
def _guard_stand_ins_by_type() -> None:
    """The compiler ties a graph to the very object that replaces a ``forward``, so blocks would share none.

    A stand-in is traced like any other object, which guards all that is read from it.
    """
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables import nn_module

    by_identity = nn_module.guard_to_detect_forward_monkeypatching

    def guard(source: Any, mod: torch.nn.Module) -> None:
        if source and isinstance(vars(mod).get("forward"), StandIn):
            install_guard(AttrSource(source, "forward").make_guard(GuardBuilder.TYPE_MATCH))
        else:
            by_identity(source, mod)

    nn_module.guard_to_detect_forward_monkeypatching = guard


def coerce_plain_gradients(coerce: Callable[[Tensor, Any, type | None], Tensor | None]) -> None:
    """A compiled backward asks a gradient of the wrong class to convert itself, which a plain one can't."""
    Tensor.__coerce_same_metadata_as_tangent__ = coerce  # type: ignore[attr-defined]


def unnoticed_write(tensor: Tensor, values: Tensor) -> None:
    """Copy ``values`` into a tensor that autograd has saved, for when they are the same."""
    with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(tensor):
        tensor.copy_(values)


def eagerly() -> AbstractContextManager[Any]:
    """Inside, what was compiled runs as it was written. If nothing was, the compiler is not imported."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
