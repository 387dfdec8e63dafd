"""Transposed convolutions of one rank's data, split into blocks as the tuning says."""

import math
from collections.abc import Sequence

from surgery.comm.intervals import Interval
from surgery.local.algorithms import ConvolutionCall, Convolver
from surgery.local.blocks import Block, assemble, split, within_budget
from surgery.local.lazy import LazyView


class TransposedConvolution(ConvolutionCall):
    """Positions in its output count from the start that it has with no padding."""

    def plan(self, x: LazyView, starts: Sequence[int], sizes: Sequence[int]) -> Convolver:
        """For ``sizes`` outputs from ``starts``, in each spatial dim."""
        lead, order = self.first_spatial, self.order
        shape = [*x.shape[: lead - 1], self.out_channels, *sizes]

        def fits(sides: list[int]) -> bool:
            inputs, outputs = [*sides[: lead - 1], x.shape[lead - 1]], sides[:lead]
            for side, extent, step in zip(sides[lead:], self.extents, self.stride):
                inputs.append((side + extent) // step + 2)
                outputs.append(inputs[-1] * step + extent)
            return within_budget(self.dtype, self.device, math.prod(inputs), math.prod(outputs))

        steps = [
            (block, self._plan_block(x, block, starts)) for block in split(shape, self.divisible_dims, fits)
        ]
        return lambda *tensors: assemble(
            shape, order, ((block, convolve(*tensors)) for block, convolve in steps)
        )

    def inputs_for(self, axis: int, start: int, stop: int) -> Interval:
        """Input ``i`` reaches ``extent`` outputs from ``i * step``, and may leave a gap after them."""
        step, extent = self.stride[axis], self.extents[axis]
        first = min(start // step, (start - extent) // step + 1)
        last = max((stop - 1) // step, (stop - 1 - extent) // step + 1)
        return first, last + 1

    def _plan_block(self, x: LazyView, block: Block, starts: Sequence[int]) -> Convolver:
        lead = self.first_spatial
        window = x.window(0, block[0].start, block[0].stop) if lead > 1 else x
        kept = [slice(None)] * lead
        for axis, (side, origin) in enumerate(zip(block[lead:], starts)):
            start, stop, step = origin + side.start, origin + side.stop, self.stride[axis]
            first, last = self.inputs_for(axis, start, stop)
            # Zeros beyond the ends are needed only where the output would fall short without them.
            last = max(min(last, x.shape[lead + axis]), math.ceil((stop - self.extents[axis]) / step) + 1)
            first = max(min(first, last - 1), 0)
            window = window.window(lead + axis, first, last)
            kept.append(slice(start - first * step, stop - first * step))
        read, function, key = window.reader(self.order), self.function, tuple(kept)
        options = self.stride, 0, 0, self.groups, self.dilation
        return lambda parts, weight, bias: function(read(parts), weight, bias, *options)[key]
