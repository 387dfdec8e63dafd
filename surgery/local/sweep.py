"""Cheap steps on a large tensor, run block by block so that only the last one's result reaches memory."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from surgery._meta import stride_order
from surgery.local.blocks import Block, assemble, grid, slices
from surgery.local.device import cached_bytes


@dataclass(frozen=True)
class Sweep:
    """``steps`` on ``source`` in turn. Each keeps the shape and dtype, and takes blocks along ``dims``."""

    source: Tensor
    steps: tuple[Callable[[Tensor], Tensor], ...]
    dims: frozenset[int]

    def then(self, step: Callable[[Tensor], Tensor], dims: frozenset[int]) -> "Sweep":
        return Sweep(self.source, (*self.steps, step), self.dims & dims)

    def run(self) -> Tensor:
        x = self.source
        with torch.autocast(x.device.type, enabled=False):  # as it was when the steps were called
            if len(self.steps) == 1:
                return self._apply(x)
            blocks = ((block, self._apply(x[slices(block)])) for block in cached_blocks(x, self.dims))
            return assemble(x.shape, stride_order(x), blocks)

    def _apply(self, x: Tensor) -> Tensor:
        for step in self.steps:
            x = step(x)
        return x


def cached_blocks(x: Tensor, dims: Collection[int]) -> Iterator[Block]:
    """Blocks that stay in the processor's cache, split along ``dims`` from the outermost in memory."""
    sides, most = list(x.shape), cached_bytes(x.device) // x.element_size()
    for dim in filter(dims.__contains__, stride_order(x)):
        sides[dim] = min(max(most * sides[dim] // math.prod(sides), 1), sides[dim])
    return grid(x.shape, sides)
