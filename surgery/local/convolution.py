"""Convolutions of one rank's data, folded and split into blocks as the tuning says."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from surgery.comm.intervals import Interval
from surgery.local.blocks import Block, assemble, split, within_budget
from surgery.local.device import without_unfolding
from surgery.local.folding import Run, fold, weight_folder
from surgery.local.lazy import ZERO, Index, LazyView
from surgery.local.tuning import current_tuning

#: Takes the parts of a lazy view, the weight and the bias.
Convolver = Callable[[Sequence[Tensor], Tensor, Tensor | None], Tensor]


@dataclass(frozen=True)
class ConvolutionCall:
    """A call of ``function``, such as ``F.conv3d``, but for its tensors and its padding."""

    function: Callable[..., Tensor]
    kernel: Sequence[int]
    out_channels: int
    stride: Sequence[int]
    dilation: Sequence[int]
    groups: int
    #: The dims of new tensors, from the outermost in memory.
    order: Sequence[int]
    dtype: torch.dtype
    device: torch.device

    @cached_property
    def extents(self) -> list[int]:
        """How many positions the kernel spans in each dim."""
        return [step * (size - 1) + 1 for size, step in zip(self.kernel, self.dilation)]

    @property
    def first_spatial(self) -> int:
        return len(self.order) - len(self.stride)

    @property
    def divisible_dims(self) -> list[int]:
        """The dims along which the output may be split into blocks: all but the channels."""
        return [dim for dim in reversed(range(len(self.order))) if dim != self.first_spatial - 1]


class Convolution(ConvolutionCall):
    def plan(self, x: LazyView) -> Convolver:
        """``x`` has its padding already."""
        shape, order = self._output_shape(x.shape), self.order
        folds = list(self._folds(x, shape))
        if len(folds) == len(folds[0][1]) == 1 and folds[0][0] is None:
            return folds[0][1][0][1]

        def blocks(
            parts: Sequence[Tensor], weight: Tensor, bias: Tensor | None
        ) -> Iterator[tuple[Block, Tensor]]:
            for folder, steps in folds:
                folded = weight if folder is None else folder(weight)
                for block, convolve in steps:
                    yield block, convolve(parts, folded, bias)

        return lambda parts, weight, bias: assemble(shape, order, blocks(parts, weight, bias))

    def inputs_for(self, axis: int, start: int, stop: int) -> Interval:
        return start * self.stride[axis], (stop - 1) * self.stride[axis] + self.extents[axis]

    def _output_shape(self, shape: Sequence[int]) -> list[int]:
        spatial = zip(shape[self.first_spatial :], self.extents, self.stride)
        sizes = ((size - extent) // step + 1 for size, extent, step in spatial)
        return [*shape[: self.first_spatial - 1], self.out_channels, *sizes]

    def _folds(
        self, x: LazyView, shape: list[int]
    ) -> Iterator[tuple[Callable[[Tensor], Tensor] | None, list[tuple[Block, Convolver]]]]:
        """Each way to fold the weight, with the blocks of the output that it is for."""
        lead, tuning = self.first_spatial, current_tuning()
        positions, choices = math.prod(shape) // shape[lead - 1], []
        for axis, (index, size) in enumerate(zip(x.indices[lead:], self.kernel)):
            count = shape[lead + axis]
            if self.stride[axis] == self.dilation[axis] == 1:
                choices.append(fold(index, size, positions // count, tuning))
            else:
                choices.append([Run(range(count), tuple(range(size)), index)])
            positions //= len(choices[-1])

        for runs in product(*choices):
            folded, steps = replace(self, kernel=[run.size for run in runs]), []
            inputs = LazyView(x.parts, (*x.indices[:lead], *(run.inputs for run in runs)))
            for block, window in folded._windows(inputs):
                outputs = (run.outputs[side.start : side.stop] for run, side in zip(runs, block[lead:]))
                steps.append(((*block[:lead], *outputs), folded._plan_block(window)))
            yield weight_folder(self.kernel, runs), steps

    def _windows(self, x: LazyView) -> Iterator[tuple[Block, LazyView]]:
        """Blocks of the output, each with its input."""
        lead, channels = self.first_spatial, x.shape[self.first_spatial - 1]

        def fits(sides: list[int]) -> bool:
            spatial = zip(sides[lead:], self.stride, self.extents)
            inputs = [*sides[: lead - 1], channels, *(n * step + extent - 1 for n, step, extent in spatial)]
            return within_budget(self.dtype, self.device, math.prod(inputs), math.prod(sides))

        for block in split(self._output_shape(x.shape), self.divisible_dims, fits):
            window = x.window(0, block[0].start, block[0].stop) if lead > 1 else x
            for axis, side in enumerate(block[lead:]):
                # With what a stride skips after it, so that the windows cover the input and its padding.
                first, last = self.inputs_for(axis, side.start, side.stop)
                last = min(last + self.stride[axis] - 1, x.shape[lead + axis])
                window = window.window(lead + axis, first, last)
            yield block, window

    def _plan_block(self, x: LazyView) -> Convolver:
        """Zeros at both ends are left to the kernel. Often the rest is then a view, and is not copied."""
        padding = [_zero_margin(index) for index in x.indices[self.first_spatial :]]
        for dim, margin in enumerate(padding, self.first_spatial):
            x = x.window(dim, margin, x.shape[dim] - margin)
        read, function = x.reader(self.order), without_unfolding(self.function, x.shape)
        options = self.stride, padding, self.dilation, self.groups
        return lambda parts, weight, bias: function(read(parts), weight, bias, *options)


def _zero_margin(index: Index) -> int:
    margin = 0
    while 2 * margin + 2 < len(index) and index[margin] == index[-1 - margin] == ZERO:
        margin += 1
    return margin
