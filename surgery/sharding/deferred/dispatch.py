"""Where torch hands over an operation on a deferred tensor."""

import inspect
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from surgery._torch import without_torch_function
from surgery._torch.compiler import is_tracing, uncompiled
from surgery._torch.subclasses import GRAPH_QUERIES
from surgery._torch.transforms import active_transform
from surgery._torch.watching import is_in_autograd_function
from surgery._tree import map_operands, operands
from surgery.sharding.deferred import operations  # noqa: F401
from surgery.sharding.deferred.recording import HANDLERS
from surgery.sharding.deferred.steps import thread
from surgery.sharding.deferred.tensor import Deferred, written_out
from surgery.sharding.dispatch import QUERIES
from surgery.sharding.foreign import writes_first_argument

_BYPASSED = (
    "chunk_tokens has gone past this tensor, so autograd won't see its whole gradient. Ask for "
    "that in a forward hook of its layer, or name the layer in the exclude= of chunk_tokens"
)
_QUERIES = QUERIES | GRAPH_QUERIES
_NODE = Tensor.grad_fn.__get__  # type: ignore[union-attr]
_WATCHERS = frozenset({Tensor.register_hook, Tensor.retain_grad})


@uncompiled
def __torch_function__(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if func in _QUERIES and args and isinstance(args[0], Deferred) and _can_answer(args[0], func):
        with without_torch_function():
            return func(*args, **kwargs)
    for x in _deferred(operands(args, kwargs)) if is_in_autograd_function() else ():
        x.note_taken()
    handler = None if active_transform() or is_tracing() else HANDLERS.get(func)
    if (
        handler
        and _takes(handler, len(args), *kwargs)
        and (result := handler(func, *args, **kwargs)) is not None
    ):
        return result
    if func is Tensor.register_hook and _is_for_fsdp(args[0], *args[1:], *kwargs.values()):
        args[0].step.is_watched = True
        with without_torch_function():
            return func(*args, **kwargs)
    for x in _deferred(_watched(func, args, kwargs)):
        if x.step.gradient.is_bypassed:
            raise RuntimeError(_BYPASSED)
        x.step.gradient.is_wanted |= func in _WATCHERS
    values, named = map_operands(written_out, args, kwargs)
    result = func(*values, **named)
    # An autograd.Function that writes to its input has to return that very tensor.
    is_first = not torch.is_grad_enabled() and args and result is values[0] and writes_first_argument(func)
    return args[0] if is_first else result


def _deferred(tensors: Iterable[Tensor]) -> list[Deferred]:
    return [x for x in tensors if isinstance(x, Deferred)]


def _can_answer(x: Deferred, query: Any) -> bool:
    """Inside the model, who asks for the node may hook it, as ``register_backward_hook`` does."""
    may_hook = query == _NODE and thread.steps is not None and x.requires_grad
    return x.step.value is None and not may_hook


@cache
def _takes(handler: Any, count: int, *names: str) -> bool:
    try:
        inspect.signature(handler).bind(*[None] * (count + 1), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def _is_for_fsdp(x: Deferred, hook: Any) -> bool:
    """It hooks all that a module returns, only to learn when the backward pass begins."""
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return x.step.gradient.is_bypassed and module.split(".")[:2] == ["torch", "distributed"]


def _watched(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose gradients the call asks for."""
    if func in _WATCHERS:
        return [args[0]]
    if func is torch.autograd.grad:
        return list(operands(args[1:2], {}))
    return (
        list(operands((kwargs.get("inputs"),), {}))
        if func in (torch.autograd.backward, Tensor.backward)
        else []
    )


Deferred.__torch_function__ = classmethod(__torch_function__)  # type: ignore[assignment]
