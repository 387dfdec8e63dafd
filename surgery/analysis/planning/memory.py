"""Fake tensors, and the account of the memory that they would take.

A fake tensor is a plain host tensor whose storage has a size and takes no memory. Its geometry comes
from a meta kernel. It is no meta tensor itself because a model can tell: on that device it has no
autocast and no fused attention, and can't mix in small real tensors.
"""

import mmap
import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, takewhile
from operator import sub
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from surgery._meta import Geometry
from surgery._torch import forbid_writes
from surgery.display.units import quantity

_MOST_REAL_FLOATS, _MOST_REAL_INTEGERS = 1 << 16, 1 << 20


class NoValues(RuntimeError):
    """An operation needs the values of a fake tensor."""


@dataclass(eq=False)
class Allocation:
    """One storage. Later ones have higher numbers."""

    number: int
    nbytes: int
    fake: bool
    watcher: weakref.ref[UntypedStorage]
    received: bool = False


class Peak(NamedTuple):
    """The most bytes in use at once."""

    tensors: int = 0
    with_workspace: int = 0

    def shifted(self, nbytes: int) -> "Peak":
        return Peak(self.tensors + nbytes, self.with_workspace + nbytes)

    def joined(self, other: "Peak") -> "Peak":
        return Peak(*map(max, self, other))


class Ledger:
    """Knows every storage of a simulation while it lives, and the most bytes that they took at once."""

    def __init__(self) -> None:
        self.live, self.peak, self.count = 0, Peak(), 0
        self._allocations: dict[int, Allocation] = {}
        #: The ids of the parameters that fake ones stand for.
        self.original_weights: set[int] = set()
        #: If it is a list, it gets each change of ``live``, with the allocation that made it.
        self.history: list[tuple[Allocation, int]] | None = None

    def allocation_of(self, tensor: Tensor) -> Allocation | None:
        """None for a tensor from outside the simulation."""
        return self._allocations.get(id(tensor.untyped_storage()))

    def is_outside(self, tensor: Tensor) -> bool:
        return bool(tensor.numel()) and self.allocation_of(tensor) is None

    def is_fake(self, tensor: Tensor) -> bool:
        return (allocation := self.allocation_of(tensor)) is not None and allocation.fake

    def since(self, count: int) -> Iterator[Allocation]:
        """The live allocations that were made after the first ``count``."""
        return takewhile(lambda made: made.number > count, reversed(list(self._allocations.values())))

    def admit(self, tensor: Tensor, fake: bool = False) -> Tensor:
        """Count the storage of ``tensor``, unless it is counted already."""
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._allocations:
            self.count += 1
            watcher = weakref.ref(storage, partial(self._release, key))
            allocation = self._allocations[key] = Allocation(self.count, storage.nbytes(), fake, watcher)
            # Sharded weights are freed and refilled with this method, which no mode sees.
            vars(storage)["resize_"] = partial(self._resize, key)
            self._change(allocation, allocation.nbytes)
        return tensor

    def peak_without(self, excluded: Collection[Allocation]) -> int:
        """The most that all other allocations have taken at once, as far back as the ``history`` goes."""
        changes = (
            nbytes for allocation, nbytes in reversed(self.history or ()) if allocation not in excluded
        )
        now = self.live - sum(allocation.nbytes for allocation in excluded)
        return max(accumulate(changes, sub, initial=now))

    def note_peak(self, workspace: int = 0) -> None:
        self.peak = self.peak.joined(Peak(self.live, self.live + workspace))

    def restart_peak(self) -> int:
        """Returns the bytes in use now."""
        self.peak = Peak(self.live, self.live)
        return self.live

    def fake(self, like: Tensor) -> Tensor:
        """A new fake tensor with the geometry and the storage size of the meta tensor ``like``."""
        if like.layout != torch.strided:
            raise TypeError("the size of a sparse tensor, such as a sparse gradient, depends on values")
        nbytes = like.untyped_storage().nbytes()
        if not nbytes:
            return self.admit(on_storage(UntypedStorage(device="cpu"), Geometry.of(like)))
        tensor = on_storage(_zero_pages(nbytes.bit_length())[:nbytes], Geometry.of(like))
        forbid_writes(tensor)
        return self.admit(tensor, fake=True)

    def forget(self, tensor: Tensor) -> None:
        """Make ``tensor`` fake, and with it all that share its storage."""
        if tensor.numel():
            self.writable(tensor).fake = True

    def receive(self, tensor: Tensor) -> None:
        """As ``forget``, for what another rank would have written."""
        if tensor.numel():
            self.forget(tensor)
            self.writable(tensor).received = True

    def lacking(self, tensors: Iterable[Tensor], operation: object) -> NoValues:
        """The error for an operation that needs the values of fake tensors."""
        if any(allocation and allocation.received for allocation in map(self.allocation_of, tensors)):
            return NoValues(
                "a pass needs the values that another rank sends, but one rank is played at a time"
            )
        return NoValues(f"{operation} needs the values of a tensor whose shape alone is known")

    def writable(self, tensor: Tensor) -> Allocation:
        if (allocation := self.allocation_of(tensor)) is None:
            raise RuntimeError("it writes to a tensor that is kept outside the model and its inputs")
        return allocation

    def _release(self, key: int, _: Any) -> None:
        allocation = self._allocations.pop(key)
        self._change(allocation, -allocation.nbytes)

    def _resize(self, key: int, nbytes: int) -> UntypedStorage:
        """A fake storage keeps its addresses, and only the account changes."""
        allocation = self._allocations[key]
        storage = allocation.watcher()
        assert storage is not None
        if storage.resizable():
            UntypedStorage.resize_(storage, nbytes)
        change, allocation.nbytes = nbytes - allocation.nbytes, nbytes
        self._change(allocation, change)
        return storage

    def _change(self, allocation: Allocation, nbytes: int) -> None:
        self.live += nbytes
        if self.history is not None:
            self.history.append((allocation, nbytes))
        if nbytes > 0:
            self.note_peak()


def is_small(tensor: Tensor) -> bool:
    """Whether it may keep its values, so that code can branch on a mask or on positions."""
    inexact = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    return tensor.numel() <= (_MOST_REAL_FLOATS if inexact else _MOST_REAL_INTEGERS)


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
