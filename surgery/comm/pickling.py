"""Pickling for another process of the same Python, closures and a notebook's classes included.

An answer refers to the classes that came with the question by number. Were they sent back whole,
cloudpickle would give the caller's own classes new methods that no longer see the notebook's globals.
"""

import dataclasses
import io
import marshal
import pickle
from collections.abc import Sequence
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, shared: Sequence[type]) -> None:
        super().__init__(file)
        self.copied: list[type] = []
        self._numbers = {id(cls): number for number, cls in enumerate(shared)}

    def persistent_id(self, value: Any) -> int | None:
        return self._numbers.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if value is dataclasses.MISSING:  # it is compared by identity
            return getattr, (dataclasses, "MISSING")
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.copied.append(value)
        return reduced


class _Unpickler(pickle.Unpickler):
    shared: Sequence[type]

    def persistent_load(self, number: int) -> type:
        return self.shared[number]


def dumps(value: Any, shared: Sequence[type] = ()) -> tuple[bytes, list[type]]:
    """The bytes, and the classes that they hold copies of. The other side has the ``shared`` ones."""
    pickler = _Pickler(file := io.BytesIO(), shared)
    pickler.dump(value)
    pickler.dump(copied := list(pickler.copied))
    return file.getvalue(), copied


def loads(data: bytes, shared: Sequence[type] = ()) -> tuple[Any, list[type]]:
    """The inverse of ``dumps``."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.shared = shared
    return unpickler.load(), unpickler.load()
