"""Pieces that are written out only when something other than a convolution reads them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import ClassVar
from weakref import WeakSet

import torch
from torch import Tensor

from surgery._torch.compiler import refuse_to_trace
from surgery.local.mosaic import Mosaic

next_memory_number = count().__next__


@dataclass(eq=False)
class Memory:
    """What all views of one sharded allocation share."""

    alive: ClassVar["WeakSet[Memory]"] = WeakSet()

    writes: int = 0
    #: Whether a view steps along the sharded dim. Its pieces can have gaps that the whole has not.
    stepped: bool = False
    #: Whether it belongs to a plain tensor, whose writes are not seen.
    borrowed: bool = False
    #: Whether it is an input of the graph that the compiler is tracing.
    frozen: bool = False
    #: Whether a compiled graph has returned a view of it, which autograd takes for another tensor.
    unlinked: bool = False
    #: Rises with each allocation.
    number: int = field(default_factory=next_memory_number)

    def __post_init__(self) -> None:
        Memory.alive.add(self)

    @cached_property
    def readers(self) -> "WeakSet[Deferred]":
        """The deferred pieces that show it."""
        return WeakSet()

    def prepare_write(self, with_autograd: bool = False) -> None:
        if self.frozen:
            refuse_to_trace("a graph can't write to a sharded tensor that it was given")
        if self.unlinked and with_autograd:
            raise RuntimeError(
                "a compiled graph returned a view of this sharded tensor's memory, so autograd can't follow "
                "a write to it: clone() it first, or compile a larger part of the model"
            )
        while self.readers:
            self.readers.pop().tensor()


class Deferred:
    """A piece as a mosaic of the memory in ``sources``. ``write`` gives it as a tensor.

    Writing it out involves no other rank, so the ranks need not do so at the same time.
    """

    def __init__(self, mosaic: Mosaic, sources: Iterable[Memory], write: Callable[[], Tensor]) -> None:
        self.dtype, self.device = mosaic.sample.dtype, mosaic.sample.device
        self.mosaic: Mosaic | None = mosaic
        self.sources = tuple(sources)
        self._piece: Tensor | Callable[[], Tensor] = write
        self._inference = torch.is_inference_mode_enabled()
        for memory in self.sources:
            memory.readers.add(self)

    def tensor(self) -> Tensor:
        if not isinstance(self._piece, Tensor):
            with torch.inference_mode(self._inference), torch.no_grad():
                self._piece = self._piece()
            self.mosaic, self.sources = None, ()
        return self._piece
