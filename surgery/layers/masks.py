"""Where ``lazy_masks`` takes effect: the calls that would make a large mask give a formula."""

import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surgery._torch import saved_tensor_hooks, without_any_torch_function
from surgery._torch.compiler import (
    IdleInGraph,
    compiling_the_method,
    has_compiled_part,
    inlined_or_eager,
    is_tracing,
    without_compiler,
)
from surgery._torch.exporting import is_compiling
from surgery._torch.transforms import active_transform
from surgery._tree import find, operands
from surgery.local.formula import Formula
from surgery.sharding.masks.handlers import CASTS, is_thin, lazy_result
from surgery.sharding.masks.operations import BUILDERS
from surgery.sharding.masks.tensor import LazyMask, written_out

#: A mask is large if it has this many queries and this many keys, and this many of their pairs.
LEAST_SIDE, LEAST_PAIRS = 512, 1 << 20

_NAMES = "zeros", "ones", "full", "empty"
_FACTORIES = {getattr(torch, name): 0 for name in _NAMES} | {
    getattr(Tensor, f"new_{name}"): 1 for name in _NAMES
}
_FULL = torch.full, Tensor.new_full
# Torch does not tell the value of these.
_SETTERS = frozenset({Tensor.data.__set__, Tensor.grad.__set__})  # type: ignore[attr-defined,union-attr]
_WATCHED = frozenset({*BUILDERS, *CASTS, *_FACTORIES, *_SETTERS})
_OFF = object()


class _Thread(threading.local):
    has_made_one = False
    outermost: "DeferMasks | None" = None
    #: The saved-tensor hooks under which masks may be lazy.
    hooks: object = _OFF


_thread = _Thread()


@dataclass(frozen=True)
class DeferMasks(IdleInGraph):
    """A method wrapper, inside which large masks are lazy, or are not.

    A checkpoint must find the same masks lazy when it recomputes, which it does outside the outer wrappers.
    So inside one, masks are lazy only once another wrapper has been entered.
    """

    is_on: bool = True
    model: nn.Module | None = None

    @compiling_the_method()
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if without_compiler(method) is not method or active_transform():
            return method(*args, **kwargs)
        if not self.is_on:
            _write_out_all((args, kwargs))
        first, outer = _thread.outermost, _thread.hooks
        _thread.outermost, _thread.hooks = first or self, saved_tensor_hooks() if self.is_on else _OFF
        try:
            # The compiler can't take a lazy mask in, and traces less well through the mode.
            starts = first is None and not (self.model is not None and has_compiled_part(self.model))
            with _Starting() if starts else nullcontext():
                result = method(*args, **kwargs)
        finally:
            _thread.outermost, _thread.hooks = first, outer
        if first is None and _thread.has_made_one:
            _write_out_all(result)
        return result


def _write_out_all(tree: Any) -> None:
    for mask in list(find(LazyMask, tree)):
        written_out(mask)


class _Starting(TorchFunctionMode):
    @inlined_or_eager
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_compiling() and func in _WATCHED:
            if func in _SETTERS:
                return func(args[0], written_out(args[1]))
            if (mask := _started(func, args, kwargs)) is not NotImplemented:
                _thread.has_made_one = True
                return mask
        return func(*args, **kwargs)


def _started(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func in _FACTORIES:
        return _constant(func, args, kwargs)
    if not args or not is_thin(args[0]) or not all(map(is_thin, tensors := list(operands(args, kwargs)))):
        return NotImplemented
    sides = [max(x.size(dim) if x.ndim >= -dim else 1 for x in tensors) for dim in (-2, -1)]
    if func is Tensor.repeat and len(args) > 1:
        times = args[1] if isinstance(args[1], Sequence) else args[1:]
        sides = [side * count for side, count in zip(sides, [1, 1, *times][-2:])]
    return lazy_result(func, args, kwargs) if _may_defer(sides) else NotImplemented


def _constant(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    like, rest = args[: _FACTORIES[func]], args[_FACTORIES[func] :]
    if "size" in kwargs:
        size, kwargs = kwargs["size"], {name: x for name, x in kwargs.items() if name != "size"}
    else:
        size, rest = (
            (rest[0], rest[1:]) if rest and (func in _FULL or isinstance(rest[0], Sequence)) else (rest, ())
        )
    if not isinstance(size, Sequence) or not kwargs.keys() <= {"dtype", "device", "fill_value"}:
        return NotImplemented
    if len(size) < 2 or not all(type(n) is int and n > 0 for n in size) or not _may_defer(size[-2:]):
        return NotImplemented
    like = tuple(torch.empty(0, dtype=x.dtype, device=x.device) for x in like)
    element = func(*like, [1] * len(size), *rest, **kwargs)
    if type(element) is not Tensor or element.is_meta or element.is_complex():
        return NotImplemented
    with without_any_torch_function():
        return LazyMask(Formula.of(element.expand(size)))


def _may_defer(sides: Sequence[int]) -> bool:
    if min(sides) < LEAST_SIDE or sides[0] * sides[1] < LEAST_PAIRS:
        return False
    return _thread.hooks is saved_tensor_hooks() and not is_tracing() and not _is_for_the_engine()


def _is_for_the_engine() -> bool:
    """Whether the call that the mode has got comes from this package, which wants memory."""
    frame: Any = inspect.currentframe()
    while frame.f_globals is globals() or frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith("surgery.")
