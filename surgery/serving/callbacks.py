"""Which of the caller's arguments stay with it, for the ranks to call back."""

import inspect
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

from torch import nn

from surgery._tree import find

#: An object with one of these is used for its effects, as streamers, queues, events and files are.
_SIGNALLING = ("put", "is_set", "write")


def stays(libraries: Collection[str], value: Any) -> bool:
    """Callable objects of the model's own ``libraries``, such as logits processors, are copied like data."""
    cls = type(value)
    if isinstance(value, nn.Module) or hasattr(cls, "__array_interface__"):
        return False
    if isinstance(value, Iterator) or any(callable(getattr(cls, name, None)) for name in _SIGNALLING):
        return True
    if inspect.isroutine(value):
        return inspect.ismethod(value) or package_of(value) not in ("torch", "numpy")
    return callable(value) and package_of(cls) not in libraries


def package_of(code: Any) -> str:
    return str(getattr(code, "__module__", None)).partition(".")[0]


def warn_of_collecting(arguments: Any) -> None:
    """Of hooks and other functions that become part of the model, and seem to fill the caller's lists."""
    for function in find(FunctionType, arguments):
        with suppress(ValueError):  # a cell is empty
            nonlocals, names, *_ = inspect.getclosurevars(function)
            variables = {**names, **nonlocals}
            if empty := [name for name, x in variables.items() if type(x) in (list, dict, set) and not x]:
                warnings.warn(
                    f"{function.__name__} becomes part of the model, so each rank runs a copy. What that "
                    f"puts into {empty[0]!r} does not reach the caller",
                    stacklevel=5,
                )
