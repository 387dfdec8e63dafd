"""The private API of ``torch.compile``. None of it imports the compiler for those who don't use it."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import (
    _FrameAction,
    _FrameExecStrategy,
    set_code_exec_strategy,
    set_eval_frame,
)
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor, UnsupportedFakeTensorException
from torch._subclasses.functional_tensor import FunctionalTensor

F = TypeVar("F", bound=Callable[..., Any])

#: The classes that stand for plain tensors while the compiler traces.
TRACED_TYPES = (FakeTensor, FunctionalTensor)


def is_tracing() -> bool:
    """Whether the compiler is running this code on fake tensors, to record its operations."""
    return TracingContext.try_get() is not None


def refuse_to_trace(reason: str) -> NoReturn:
    """Have the compiler break its graph, and leave the current operation to run eagerly."""
    raise UnsupportedFakeTensorException(reason)


def uncompiled(function: F) -> F:
    """``torch.compiler.disable``, at no cost for a call."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return _skipped(function, _FrameAction.SKIP)


def only_inlined(function: F) -> F:
    """The compiler traces through ``function`` from a caller, but starts no graph at it.

    Code that all modules share would soon reach the limit on recompilations.
    """
    return _skipped(function, _FrameAction.DEFAULT)


def _skipped(function: F, inside: _FrameAction) -> F:
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, inside))
    return function


def compiling_the_method(traced: Callable[..., Any]) -> Callable[[F], F]:
    """For a wrapper ``(self, method, ...)`` that runs eagerly, and lets the compiler have the method.

    Reached from code that is being compiled, ``traced`` stands in for it, unless it returns NotImplemented.
    """

    def decorate(wrapper: F) -> Any:
        @only_inlined
        @wraps(wrapper)
        def call(self: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                result = traced(self, method, *args, **kwargs)
                return wrapper(self, method, *args, **kwargs) if result is NotImplemented else result
            if (compiler := set_eval_frame(None)) is None:
                return wrapper(self, method, *args, **kwargs)
            try:
                return wrapper(self, partial(_under, compiler, method), *args, **kwargs)
            finally:
                set_eval_frame(compiler)

        uncompiled(wrapper)
        return call

    return decorate


def _under(compiler: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer = set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        set_eval_frame(outer)


def mark_static(tensor: Tensor) -> None:
    """Have a graph that takes ``tensor`` serve this one shape."""
    tensor._dynamo_static_indices = set(range(tensor.ndim))  # type: ignore[attr-defined]


def in_order(operator: Any) -> Any:
    """Keep the calls of a custom operator from being dropped, repeated or reordered."""
    from torch._library.effects import EffectType

    operator.register_effect(EffectType.ORDERED)
    return operator


def process_group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def coerce_plain_gradients(coerce: Callable[[Tensor, Any, type | None], Tensor | None]) -> None:
    """A compiled backward asks a gradient of the wrong class to convert itself, which a plain one can't."""
    Tensor.__coerce_same_metadata_as_tangent__ = coerce  # type: ignore[attr-defined]
