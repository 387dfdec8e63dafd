"""Convolutions of one rank's data, folded and cut into blocks as the tuning says."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from torch import Tensor

from surgery.comm.collectives import Interval
from surgery.comm.device import without_unfolding
from surgery.local.blocks import Block, assemble, split, within_budget
from surgery.local.folding import Run, fold, folded_weight
from surgery.local.mosaic import ZERO, Index, Mosaic
from surgery.local.tuning import current_tuning


@dataclass(frozen=True)
class Kernel:
    """A call of ``function``, such as ``F.conv3d``, but for its input and its padding."""

    function: Callable[..., Tensor]
    weight: Tensor
    bias: Tensor | None
    stride: Sequence[int]
    dilation: Sequence[int]
    groups: int
    #: The dims of new tensors, from the outermost in memory.
    order: Sequence[int]

    @cached_property
    def extents(self) -> list[int]:
        """How many positions the kernel spans in each dim."""
        return [step * (size - 1) + 1 for size, step in zip(self.weight.shape[2:], self.dilation)]

    @property
    def first_spatial(self) -> int:
        return len(self.order) - len(self.stride)

    @property
    def divisible_dims(self) -> list[int]:
        """The dims along which the output may be cut into blocks: all but the channels."""
        return [dim for dim in reversed(range(len(self.order))) if dim != self.first_spatial - 1]


class Convolution(Kernel):
    def __call__(self, x: Mosaic) -> Tensor:
        """``x`` has its padding already."""
        shape = self._output_shape(x.shape)
        return assemble(shape, self.order, self._folded_blocks(x, shape))

    def inputs_for(self, axis: int, start: int, stop: int) -> Interval:
        return start * self.stride[axis], (stop - 1) * self.stride[axis] + self.extents[axis]

    def _output_shape(self, shape: Sequence[int]) -> list[int]:
        spatial = zip(shape[self.first_spatial :], self.extents, self.stride)
        sizes = ((size - extent) // step + 1 for size, extent, step in spatial)
        return [*shape[: self.first_spatial - 1], self.weight.size(0), *sizes]

    def _folded_blocks(self, x: Mosaic, shape: list[int]) -> Iterator[tuple[Block, Tensor]]:
        lead, tuning = self.first_spatial, current_tuning()
        positions, choices = math.prod(shape) // shape[lead - 1], []
        for axis, (index, size) in enumerate(zip(x.indices[lead:], self.weight.shape[2:])):
            count = shape[lead + axis]
            if self.stride[axis] == self.dilation[axis] == 1:
                choices.append(fold(index, size, positions // count, tuning))
            else:
                choices.append([Run(range(count), tuple(range(size)), index)])
            positions //= len(choices[-1])

        for runs in product(*choices):
            folded = replace(self, weight=folded_weight(self.weight, runs))
            inputs = Mosaic(x.parts, (*x.indices[:lead], *(run.inputs for run in runs)))
            for block, window in folded._windows(inputs):
                outputs = (run.outputs[side.start : side.stop] for run, side in zip(runs, block[lead:]))
                yield (*block[:lead], *outputs), folded._compute(window)

    def _windows(self, x: Mosaic) -> Iterator[tuple[Block, Mosaic]]:
        """Blocks of the output, each with its input."""
        lead, channels = self.first_spatial, x.shape[self.first_spatial - 1]

        def fits(sides: list[int]) -> bool:
            spatial = zip(sides[lead:], self.stride, self.extents)
            inputs = [*sides[: lead - 1], channels, *(n * step + extent - 1 for n, step, extent in spatial)]
            return within_budget(x.sample, math.prod(inputs), math.prod(sides))

        for block in split(self._output_shape(x.shape), self.divisible_dims, fits):
            window = x.window(0, block[0].start, block[0].stop) if lead > 1 else x
            for axis, side in enumerate(block[lead:]):
                # With what a stride skips after it, so that the windows cover the input and its padding.
                first, last = self.inputs_for(axis, side.start, side.stop)
                last = min(last + self.stride[axis] - 1, x.shape[lead + axis])
                window = window.window(lead + axis, first, last)
            yield block, window

    def _compute(self, x: Mosaic) -> Tensor:
        """Zeros at both ends are left to the kernel. Often the rest is then a view, and is not copied."""
        padding = [_zero_margin(index) for index in x.indices[self.first_spatial :]]
        for dim, margin in enumerate(padding, self.first_spatial):
            x = x.window(dim, margin, x.shape[dim] - margin)
        options = self.bias, self.stride, padding, self.dilation, self.groups
        return without_unfolding(self.function)(x.read(self.order), self.weight, *options)


def _zero_margin(index: Index) -> int:
    margin = 0
    while 2 * margin + 2 < len(index) and index[margin] == index[-1 - margin] == ZERO:
        margin += 1
    return margin
