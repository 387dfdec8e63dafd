"""Tensors as hashable descriptions, from which their like can be built."""

import ctypes
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surgery._meta import Geometry
from surgery.analysis.planning.memory import Allocation, Ledger, on_storage
from surgery.sharding.memory import LazyShard, Memory
from surgery.sharding.spec import Spec
from surgery.sharding.subclass import ShardedTensor, attach, new_tensor


class Indescribable(Exception):
    """A tensor is of an unknown class, or from outside the simulation."""


class _Storage(NamedTuple):
    number: int
    nbytes: int
    values: bytes | None


class _Memory(NamedTuple):
    number: int
    writes: int
    borrowed: bool


class _Plain(NamedTuple):
    geometry: Geometry
    storage: _Storage


class _Sharded(NamedTuple):
    spec: Spec
    memory: _Memory
    #: The local shard, or those of a lazy one.
    parts: tuple[Hashable, ...]
    sources: frozenset[_Memory]


class Sketcher:
    """Numbers storages in the order in which it meets them, so that its sketches show what is shared.

    It can build from another's sketches, if both have first sketched like tensors.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.allocations: set[Allocation] = set()
        self._numbers: dict[int, int] = {}
        self._shared: dict[int, Any] = {}

    def sketch(self, tensor: Tensor) -> Hashable:
        if type(tensor) is ShardedTensor:
            lazy = tensor.lazy_shard if tensor.is_lazy else None
            spec = tensor.spec.replace(geometry=_anywhere(tensor), lazy=lazy and tensor.spec.lazy)
            memory, parts = self._sketch_memory(tensor.memory), tuple(map(self.sketch, tensor.parts))
            return _Sharded(
                spec, memory, parts, frozenset(map(self._sketch_memory, lazy.sources if lazy else ()))
            )
        if type(tensor) not in (Tensor, nn.Parameter) or not (
            allocation := self.ledger.allocation_of(tensor)
        ):
            raise Indescribable
        self.allocations.add(allocation)
        storage = tensor.untyped_storage()
        values = None if allocation.fake else ctypes.string_at(storage.data_ptr(), storage.nbytes())
        geometry = _anywhere(tensor) if allocation.fake else Geometry.of(tensor)
        return _Plain(geometry, _Storage(self._number(storage), allocation.nbytes, values))

    def build(self, sketch: Any) -> Tensor:
        if isinstance(sketch, _Plain):
            return on_storage(self._build_storage(sketch.storage), sketch.geometry)
        spec, parts, memory = (
            sketch.spec,
            list(map(self.build, sketch.parts)),
            self._build_memory(sketch.memory),
        )
        if spec.lazy is None:
            return attach(parts[0], spec, memory)
        tensor = new_tensor(ShardedTensor, spec, memory)
        tensor.lazy_shard = LazyShard(
            parts, map(self._build_memory, sketch.sources), spec.lazy.writer(spec.order)
        )
        return tensor

    def _number(self, shared: object) -> int:
        number = self._numbers.setdefault(id(shared), len(self._numbers))
        self._shared[number] = shared
        return number

    def _sketch_memory(self, memory: Memory) -> _Memory:
        return _Memory(self._number(memory), memory.writes, memory.borrowed)

    def _build_storage(self, sketch: _Storage) -> torch.UntypedStorage:
        if sketch.number not in self._shared:
            if sketch.values:
                data = self.ledger.admit(torch.frombuffer(bytearray(sketch.values), dtype=torch.uint8))
            else:
                data = self.ledger.fake(torch.empty(sketch.nbytes, dtype=torch.uint8, device="meta"))
            self._shared[sketch.number] = data.untyped_storage()
        storage: torch.UntypedStorage = self._shared[sketch.number]
        return storage

    def _build_memory(self, sketch: _Memory) -> Memory:
        if sketch.number not in self._shared:
            new = self._shared[sketch.number] = Memory()
            new.writes, new.borrowed = sketch.writes, sketch.borrowed
        memory: Memory = self._shared[sketch.number]
        return memory


def _anywhere(tensor: Tensor) -> Geometry:
    """The geometry with an offset of 0 or 1, so that fake frames of one video have equal sketches."""
    return Geometry(tensor.shape, tensor.stride(), min(int(tensor.storage_offset()), 1), tensor.dtype)
