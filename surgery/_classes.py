"""Questions about a class that are asked on every call, and changing a class for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T")


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache ``function``, so that ``map`` can ask it without running any Python."""
    return lru_cache(maxsize=4096)(function)


@contextmanager
def patched(cls: type, members: Mapping[str, Any]) -> Iterator[None]:
    """Inside, ``cls`` has these members, in all threads."""
    own = {name: vars(cls)[name] for name in members if name in vars(cls)}
    for name, member in members.items():
        setattr(cls, name, member)
    try:
        yield
    finally:
        for name in members:
            if name in own:
                setattr(cls, name, own[name])
            else:
                delattr(cls, name)
