"""Sizes that the compiler leaves open, so that one graph serves many shapes.

Plans are worked out from such symbols just as from numbers. Each comparison becomes a condition of the graph,
and whatever needs the number itself ties the graph to it. But a symbol can't be hashed.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_SYMBOLS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def numbers(value: Any) -> Any:
    """``value`` with numbers in place of the compiler's symbols. That ties its graph to these numbers."""
    return _substituted(value, lambda _: True)


def simplified(value: Any) -> Any:
    """As ``numbers``, but sizes that are still open stay so."""
    from torch.fx.experimental.symbolic_shapes import is_concrete_int

    return _substituted(value, lambda symbol: type(symbol) is not torch.SymInt or is_concrete_int(symbol))


def surely(condition: Any) -> bool:
    """Whether it holds for all sizes. For a shortcut that is not worth a graph of its own."""
    if type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def remembered(size: int) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """``lru_cache``, for a function whose arguments may hold symbols. Those calls are not remembered."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        cached = lru_cache(size)(function)

        @wraps(function)
        def call(*args: Any) -> T:
            try:
                return cached(*args)
            except TypeError:
                pass  # if the error is the function's own, it comes again
            return function(*args)

        return call

    return decorate


def _substituted(value: Any, is_wanted: Callable[[Any], bool]) -> Any:
    if kind := _SYMBOLS.get(type(value)):
        return kind(value) if is_wanted(value) else value
    if type(value) in (list, tuple, torch.Size):
        return type(value)([_substituted(item, is_wanted) for item in value])
    if type(value) is dict:
        return {name: _substituted(item, is_wanted) for name, item in value.items()}
    if type(value) is slice:
        return slice(*_substituted((value.start, value.stop, value.step), is_wanted))
    return value
