"""Tensors as hashable descriptions, from which their like can be built."""

import ctypes
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surgery._meta import Geometry, stride_order
from surgery.analysis.planning.memory import Allocation, Ledger, on_storage
from surgery.local.mosaic import Index, Mosaic, Part
from surgery.sharding.context import Context
from surgery.sharding.deferral import Deferred, Memory
from surgery.sharding.layout import Layout
from surgery.sharding.tensor import ShardedTensor


class Indescribable(Exception):
    """A tensor is of an unknown class, or from outside the simulation."""


class _Storage(NamedTuple):
    number: int
    nbytes: int
    values: bytes | None


class _Memory(NamedTuple):
    number: int
    writes: int
    stepped: bool
    borrowed: bool


class _Plain(NamedTuple):
    geometry: Geometry
    storage: _Storage


class _Deferred(NamedTuple):
    parts: tuple[tuple[tuple[int, ...], Hashable], ...]
    indices: tuple[Index, ...]
    sources: frozenset[_Memory]


class _Sharded(NamedTuple):
    geometry: Geometry
    cut: Layout
    context: Context
    memory: _Memory
    held: Hashable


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
            memory, deferred = self._sketch_memory(tensor.memory), tensor.deferred
            held = self._sketch_deferred(deferred) if deferred else self.sketch(tensor.local)
            return _Sharded(_anywhere(tensor), tensor.cut, tensor.context, memory, held)
        if type(tensor) not in (Tensor, nn.Parameter) or not (
            allocation := self.ledger.allocation_of(tensor)
        ):
            raise Indescribable
        self.allocations.add(allocation)
        storage = tensor.untyped_storage()
        values = None if allocation.hollow else ctypes.string_at(storage.data_ptr(), storage.nbytes())
        geometry = _anywhere(tensor) if allocation.hollow else Geometry.of(tensor)
        return _Plain(geometry, _Storage(self._number(storage), allocation.nbytes, values))

    def build(self, sketch: Any) -> Tensor:
        if isinstance(sketch, _Plain):
            return on_storage(self._build_storage(sketch.storage), sketch.geometry)
        like, held = sketch.geometry.on_meta(), sketch.held
        piece = self._build_deferred(held, like) if isinstance(held, _Deferred) else self.build(held)
        return ShardedTensor(piece, sketch.cut, like, sketch.context, self._build_memory(sketch.memory))

    def _number(self, shared: object) -> int:
        number = self._numbers.setdefault(id(shared), len(self._numbers))
        self._shared[number] = shared
        return number

    def _sketch_memory(self, memory: Memory) -> _Memory:
        return _Memory(self._number(memory), memory.writes, memory.stepped, memory.borrowed)

    def _sketch_deferred(self, deferred: Deferred) -> _Deferred:
        assert deferred.mosaic is not None
        parts = tuple((origin, self.sketch(tensor)) for origin, tensor in deferred.mosaic.parts)
        return _Deferred(
            parts, deferred.mosaic.indices, frozenset(map(self._sketch_memory, deferred.sources))
        )

    def _build_storage(self, sketch: _Storage) -> torch.UntypedStorage:
        if sketch.number not in self._shared:
            if sketch.values:
                data = self.ledger.admit(torch.frombuffer(bytearray(sketch.values), dtype=torch.uint8))
            else:
                data = self.ledger.hollow(torch.empty(sketch.nbytes, dtype=torch.uint8, device="meta"))
            self._shared[sketch.number] = data.untyped_storage()
        storage: torch.UntypedStorage = self._shared[sketch.number]
        return storage

    def _build_memory(self, sketch: _Memory) -> Memory:
        if sketch.number not in self._shared:
            self._shared[sketch.number] = Memory(sketch.writes, sketch.stepped, sketch.borrowed)
        memory: Memory = self._shared[sketch.number]
        return memory

    def _build_deferred(self, sketch: _Deferred, like: Tensor) -> Deferred:
        mosaic = Mosaic(tuple(Part(at, self.build(part)) for at, part in sketch.parts), sketch.indices)
        return Deferred(
            mosaic, map(self._build_memory, sketch.sources), partial(mosaic.write, stride_order(like))
        )


def _anywhere(tensor: Tensor) -> Geometry:
    """Without values, one frame of a video is like the next. All that matters of an offset is if it is 0."""
    return Geometry(tensor.shape, tensor.stride(), min(int(tensor.storage_offset()), 1), tensor.dtype)
