"""Questions about a class that are asked on every call."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache ``function``, so that ``map`` can ask it without running any Python."""
    return lru_cache(maxsize=4096)(function)
