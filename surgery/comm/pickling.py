"""Pickling for another process of the same Python, closures and a notebook's classes included."""

import dataclasses
import io
import marshal
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if value is dataclasses.MISSING:  # it is compared by identity
            return getattr, (dataclasses, "MISSING")
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    """What ``pickle.loads`` takes."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
