"""Sizes that the compiler leaves open, so that one graph serves many shapes.

Plans are worked out from such symbols just as from numbers. Each comparison becomes a condition of the graph,
and whatever needs the number itself ties the graph to it. But a symbol can't be hashed.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar

import torch

from surgery._torch.symbols import simplest

T = TypeVar("T")

_SYMBOLS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def numbers(value: Any) -> Any:
    """``value`` with numbers in place of the compiler's symbols. That ties its graph to these numbers."""
    return _substituted(value, _number)


def simplified(value: Any) -> Any:
    """As ``numbers``, but sizes that are still open stay so."""
    return _substituted(value, lambda x: simplest(x) if type(x) is torch.SymInt else _number(x))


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


def _number(symbol: Any) -> Any:
    return _SYMBOLS[type(symbol)](symbol)


def _substituted(value: Any, function: Callable[[Any], Any]) -> Any:
    if type(value) in _SYMBOLS:
        return function(value)
    if type(value) in (list, tuple, torch.Size):
        return type(value)([_substituted(item, function) for item in value])
    if type(value) is dict:
        return {name: _substituted(item, function) for name, item in value.items()}
    if type(value) is slice:
        return slice(*_substituted((value.start, value.stop, value.step), function))
    return value
