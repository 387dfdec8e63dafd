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
class Convolution:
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
            inputs = Mosaic(x.parts, (*x.indices[:lead], *(run.index for run in runs)))
            for block, window in folded._windows(inputs):
                outputs = (run.outputs[side.start : side.stop] for run, side in zip(runs, block[lead:]))
                yield (*block[:lead], *outputs), folded._compute(window)

    def _windows(self, x: Mosaic) -> Iterator[tuple[Block, Mosaic]]:
        """Blocks of the output, each with its input."""
        lead, channels = self.first_spatial, x.shape[self.first_spatial - 1]

        def fits(sides: list[int]) -> bool:
            spans = (
                n * step + extent - 1 for n, step, extent in zip(sides[lead:], self.stride, self.extents)
            )
            return within_budget(
                x.sample, math.prod([*sides[: lead - 1], channels, *spans]), math.prod(sides)
            )

        for block in split(self._output_shape(x.shape), self._dims_to_cut(), fits):
            window = x.window(0, block[0].start, block[0].stop) if lead > 1 else x
            for axis, side in enumerate(block[lead:]):
                # With what a stride skips after it, so that the windows cover the input and its padding.
                first, last = self.inputs_for(axis, side.start, side.stop)
                last = min(last + self.stride[axis] - 1, x.shape[lead + axis])
                window = window.window(lead + axis, first, last)
            yield block, window

    def _dims_to_cut(self) -> list[int]:
        return [dim for dim in reversed(range(len(self.order))) if dim != self.first_spatial - 1]

    def _compute(self, x: Mosaic) -> Tensor:
        """Zeros at both ends are left to the kernel. Often the rest is then a view, and is not copied."""
        padding = [_zero_margin(index) for index in x.indices[self.first_spatial :]]
        for dim, margin in enumerate(padding, self.first_spatial):
            x = x.window(dim, margin, x.shape[dim] - margin)
        function = self.function if current_tuning().budget is None else without_unfolding(self.function)
        return function(
            x.read(self.order), self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )


class TransposedConvolution(Convolution):
    """Its ``function`` is one such as ``F.conv_transpose3d``."""

    def between(self, x: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
        """``sizes`` outputs in each spatial dim, from ``starts`` in the output without padding."""
        lead = self.first_spatial
        shape = [*x.shape[: lead - 1], self.weight.size(1) * self.groups, *sizes]

        def fits(sides: list[int]) -> bool:
            spatial = zip(sides[lead:], self.extents, self.stride)
            inputs = [(side + extent) // step + 2 for side, extent, step in spatial]
            outputs = [
                count * step + extent for count, extent, step in zip(inputs, self.extents, self.stride)
            ]
            return within_budget(
                x,
                math.prod([*sides[: lead - 1], x.size(lead - 1), *inputs]),
                math.prod(sides[:lead] + outputs),
            )

        def compute(block: Block) -> Tensor:
            window = Mosaic.of(x[block[0].start : block[0].stop] if lead > 1 else x)
            kept = [slice(None)] * lead
            for axis, (side, start) in enumerate(zip(block[lead:], starts)):
                first, last = self._inputs_in(
                    x.size(lead + axis), axis, start + side.start, start + side.stop
                )
                window = window.window(lead + axis, first, last)
                offset = start + side.start - first * self.stride[axis]
                kept.append(slice(offset, offset + len(side)))
            out = self.function(
                window.read(self.order), self.weight, self.bias, self.stride, 0, 0, self.groups, self.dilation
            )
            return out[tuple(kept)]

        blocks = split(shape, self._dims_to_cut(), fits)
        return assemble(shape, self.order, ((block, compute(block)) for block in blocks))

    def inputs_for(self, axis: int, start: int, stop: int) -> Interval:
        """Input ``i`` reaches ``extent`` outputs from ``i * step``, and may leave a gap after them."""
        step, extent, last = self.stride[axis], self.extents[axis], stop - 1
        return min(start // step, (start - extent) // step + 1), max(
            last // step, (last - extent) // step + 1
        ) + 1

    def _inputs_in(self, size: int, axis: int, start: int, stop: int) -> Interval:
        """``inputs_for``, without the zeros beyond the ends unless the output would fall short."""
        first, last = self.inputs_for(axis, start, stop)
        last = max(min(last, size), math.ceil((stop - self.extents[axis]) / self.stride[axis]) + 1)
        return max(min(first, last - 1), 0), last


def _zero_margin(index: Index) -> int:
    margin = 0
    while 2 * margin + 2 < len(index) and index[margin] == index[-1 - margin] == ZERO:
        margin += 1
    return margin
