"""Hollow tensors, and the account of the memory that they would take.

A hollow tensor is a plain host tensor whose storage has a size and takes no memory. Its geometry comes
from a meta kernel. It is no meta tensor itself because a model can tell: on that device it has no
autocast and no fused attention, and can't mix in small real tensors.
"""

import mmap
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from surgery._meta import Geometry
from surgery._torch import forbid_writes
from surgery.analysis.planning.units import quantity

#: Tensors up to this size keep their values, so that code can branch on a mask or on positions.
MOST_REAL_ELEMENTS = 1 << 16

NO_VALUES = "it needs the values of a tensor whose shape alone is known"


@dataclass(eq=False)
class Allocation:
    """One storage. Later ones have higher numbers."""

    number: int
    nbytes: int
    hollow: bool
    watcher: weakref.ref[UntypedStorage]


class Ledger:
    """Knows every storage of a simulation while it lives, and the most bytes that they took at once."""

    def __init__(self) -> None:
        self.live = self.peak = self.count = 0
        self._allocations: dict[int, Allocation] = {}

    def allocation_of(self, tensor: Tensor) -> Allocation | None:
        """None for a tensor from outside the simulation."""
        return self._allocations.get(id(tensor.untyped_storage()))

    def is_hollow(self, tensor: Tensor) -> bool:
        return (allocation := self.allocation_of(tensor)) is not None and allocation.hollow

    def since(self, count: int) -> Iterator[Allocation]:
        """The live allocations that were made after the first ``count``."""
        return takewhile(lambda made: made.number > count, reversed(list(self._allocations.values())))

    def admit(self, tensor: Tensor, hollow: bool = False) -> Tensor:
        """Count the storage of ``tensor``, unless it is counted already."""
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._allocations:
            self.count += 1
            watcher = weakref.ref(storage, partial(self._release, key))
            self._allocations[key] = Allocation(self.count, storage.nbytes(), hollow, watcher)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
        return tensor

    def hollow(self, like: Tensor) -> Tensor:
        """A new hollow tensor with the geometry and the storage size of the meta tensor ``like``."""
        nbytes = like.untyped_storage().nbytes()
        if not nbytes:
            return self.admit(on_storage(UntypedStorage(device="cpu"), Geometry.of(like)))
        tensor = on_storage(_zero_pages(nbytes.bit_length())[:nbytes], Geometry.of(like))
        forbid_writes(tensor)
        return self.admit(tensor, hollow=True)

    def forget(self, tensor: Tensor) -> None:
        """Make ``tensor`` hollow, and with it all that share its storage."""
        if tensor.numel():
            self.writable(tensor).hollow = True

    def writable(self, tensor: Tensor) -> Allocation:
        if (allocation := self.allocation_of(tensor)) is None:
            raise RuntimeError("it writes to a tensor that is kept outside the model and its inputs")
        return allocation

    def _release(self, key: int, _: Any) -> None:
        self.live -= self._allocations.pop(key).nbytes


def on_storage(storage: UntypedStorage, geometry: Geometry) -> Tensor:
    shape, stride, offset, dtype = geometry
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, stride)


@cache
def _zero_pages(bits: int) -> UntypedStorage:
    """Addresses with no memory behind them. Unlike at a null pointer, a debugger that reads there is safe."""
    try:
        pages = mmap.mmap(-1, 1 << bits, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    except (OSError, OverflowError) as error:
        raise ValueError(f"a tensor of over {quantity(1 << bits - 1, 'B')} is too large to plan") from error
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that they are not writable
        return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
