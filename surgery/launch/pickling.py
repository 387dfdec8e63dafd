"""Pickling for another process of the same Python, closures and a notebook's classes included.

An answer refers to the classes that came with the question by number. Were they sent back whole,
cloudpickle would give the caller's own classes new methods that no longer see the notebook's globals.

A pickled tensor names the accelerator that it was on. Each rank loads it onto its own instead.
"""

import dataclasses
import io
import marshal
import pickle
from collections.abc import Sequence
from functools import partial
from types import CodeType
from typing import Any

import cloudpickle
import torch

from surgery._torch import STORAGE_LOADER


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, shared: Sequence[type]) -> None:
        super().__init__(file)
        self.copied: list[type] = []
        self._numbers = {id(cls): number for number, cls in enumerate(shared)}

    def persistent_id(self, value: Any) -> int | tuple[str, int] | None:
        if isinstance(value, torch.device) and value.index is not None:
            return value.type, value.index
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
    device: torch.device | None

    def persistent_load(self, key: int | tuple[str, int]) -> type | torch.device:
        if isinstance(key, int):
            return self.shared[key]
        return self.device if self.device and self.device.type == key[0] else torch.device(*key)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is STORAGE_LOADER and self.device and self.device.type != "cpu":
            return partial(_load_storage, self.device)
        return found


def _load_storage(device: torch.device, data: bytes) -> Any:
    def restore(storage: Any, location: str) -> Any:
        is_like = location.partition(":")[0] == device.type
        return torch.serialization.default_restore_location(storage, str(device) if is_like else location)

    return torch.load(io.BytesIO(data), map_location=restore, weights_only=False)


def dumps(value: Any, shared: Sequence[type] = ()) -> tuple[bytes, list[type]]:
    """The bytes, and the classes that they hold copies of. The other side has the ``shared`` ones."""
    pickler = _Pickler(file := io.BytesIO(), shared)
    pickler.dump(value)
    pickler.dump(copied := list(pickler.copied))
    return file.getvalue(), copied


def loads(
    data: bytes, shared: Sequence[type] = (), device: torch.device | None = None
) -> tuple[Any, list[type]]:
    """The inverse of ``dumps``. What was on any device of the type of ``device`` goes to that one."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.shared, unpickler.device = shared, device
    return unpickler.load(), unpickler.load()
