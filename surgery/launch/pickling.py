"""Pickling for another process of the same Python, closures and a notebook's classes included.

An answer refers to the classes that came with the question by number. Were they sent back whole,
cloudpickle would give the caller's own classes new methods that no longer see the notebook's globals.

A pickled tensor names the accelerator that it was on. Each rank loads it onto its own instead.

Given ``buffers``, a pickle holds no values of plain tensors. Each is copied once, and loaded without a copy.
"""

import dataclasses
import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType, ModuleType
from typing import Any, NamedTuple, Protocol

import cloudpickle
import torch
from torch import Tensor

from surgery._digest import bytes_of
from surgery._meta import dense_strides, stride_order
from surgery._rng import set_state, state_of
from surgery._torch import STORAGE_LOADER


class Buffers(Protocol):
    """A list, or a file that acts like one."""

    def __len__(self) -> int: ...

    def append(self, buffer: bytearray, /) -> None: ...


class _Values(NamedTuple):
    """Those of a tensor, which lie in the buffer with this ``number``."""

    number: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: str


class _NoGradient(torch.autograd.Function):
    """Stands for the graph behind a tensor, which has stayed in the other process."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Tensor:
        raise RuntimeError(
            "no gradient passes between the caller and the ranks. To train, use apply_passes under torchrun"
        )


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, buffers: Buffers | None, refer: Any) -> None:
        super().__init__(file)
        self._buffers, self._refer = buffers, refer
        self.copied: list[type] = []

    def persistent_id(self, value: Any) -> Any:
        if self._refer is not None and (token := self._refer(value)) is not None:
            return [token]
        if type(value) is _Values:
            return value._asdict()
        if isinstance(value, torch.device) and value.index is not None:
            return value.type, value.index
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is not ModuleType and isinstance(value, ModuleType) and value.__name__ in sys.modules:
            return importlib.import_module, (value.__name__,)  # such as torch.backends.cudnn
        if value is dataclasses.MISSING:  # it is compared by identity
            return getattr, (dataclasses, "MISSING")
        if self._buffers is not None and type(value) is torch.Generator:
            return torch.Generator, (value.device,), state_of(value), None, None, set_state
        if self._buffers is not None and is_plain(value):
            order = stride_order(value)
            strides = dense_strides(value.shape, order)
            values = _Values(len(self._buffers), tuple(value.shape), strides, value.dtype, str(value.device))
            self._buffers.append(bytes_of(value.detach().permute(order)))
            return _tensor, (values, value.requires_grad, value.is_leaf, vars(value))
        if (
            self._buffers is not None
            and type(value).__reduce_ex__ is Tensor.__reduce_ex__
            and not value.is_leaf
        ):
            return _tensor, (value.detach(), True, False, vars(value))  # torch would make it a leaf
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.copied.append(value)
        return reduced


class _Unpickler(pickle.Unpickler):
    device: torch.device | None
    buffers: Sequence[Any]
    resolve: Any
    from_host: bool

    def persistent_load(self, key: Any) -> Any:
        if isinstance(key, list):
            return self.resolve(key[0])
        if isinstance(key, dict):
            return self._load_values(_Values(**key))
        return self.device if self.device and self.device.type == key[0] else torch.device(*key)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is STORAGE_LOADER and self.device and self.device.type != "cpu":
            return partial(_load_storage, self.device)
        return found

    def _load_values(self, values: _Values) -> Tensor:
        buffer, device = self.buffers[values.number], torch.device(values.device)
        if self.device and (self.from_host or device.type != "cpu"):
            device = self.device
        if not len(buffer):
            return torch.empty(values.shape, dtype=values.dtype, device=device)
        storage = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
        tensor = torch.empty(0, dtype=values.dtype, device="cpu")
        return tensor.set_(storage, 0, values.shape, values.strides).to(device)


def is_plain(value: Any) -> bool:
    is_dense = type(value) is Tensor and value.layout is torch.strided
    return is_dense and not (value.is_meta or value.is_quantized or value.is_nested)


def _tensor(values: Tensor, requires_grad: bool, is_leaf: bool, attributes: dict[str, Any]) -> Tensor:
    values.requires_grad_(requires_grad)
    if not is_leaf:
        with torch.enable_grad():
            values = _NoGradient.apply(values)
    vars(values).update(attributes)
    return values


def _load_storage(device: torch.device, data: bytes) -> Any:
    def restore(storage: Any, location: str) -> Any:
        is_like = location.partition(":")[0] == device.type
        return torch.serialization.default_restore_location(storage, str(device) if is_like else location)

    return torch.load(io.BytesIO(data), map_location=restore, weights_only=False)


def dumps(
    value: Any, *, buffers: Buffers | None = None, refer: Callable[[Any], Any] | None = None
) -> tuple[bytes, list[type]]:
    """The bytes, and the classes that they hold copies of.

    ``refer`` may give a token to send in place of an object, or None.
    """
    pickler = _Pickler(file := io.BytesIO(), buffers, refer)
    pickler.dump(value)
    pickler.dump(copied := list(pickler.copied))
    return file.getvalue(), copied


def loads(
    data: bytes,
    *,
    device: torch.device | None = None,
    buffers: Sequence[Any] = (),
    resolve: Callable[[Any], Any] | None = None,
    from_host: bool = False,
) -> tuple[Any, list[type]]:
    """The inverse of ``dumps``. What was on any device of the type of ``device`` goes to that one.

    So do the tensors in ``buffers`` that were on any accelerator, and with ``from_host`` all of them.
    """
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.device = device
    unpickler.buffers, unpickler.resolve, unpickler.from_host = buffers, resolve, from_host
    return unpickler.load(), unpickler.load()
