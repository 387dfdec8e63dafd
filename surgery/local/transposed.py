"""Transposed convolutions of one rank's data, cut into blocks as the tuning says."""

import math
from collections.abc import Sequence

from torch import Tensor

from surgery.comm.collectives import Interval
from surgery.local.blocks import Block, assemble, split, within_budget
from surgery.local.convolution import Kernel
from surgery.local.mosaic import Mosaic


class TransposedConvolution(Kernel):
    """Positions in its output count from the start that it has with no padding."""

    def __call__(self, x: Tensor, starts: Sequence[int], sizes: Sequence[int]) -> Tensor:
        """``sizes`` outputs from ``starts``, in each spatial dim."""
        lead = self.first_spatial
        shape = [*x.shape[: lead - 1], self.weight.size(1) * self.groups, *sizes]

        def fits(sides: list[int]) -> bool:
            inputs, outputs = [*sides[: lead - 1], x.size(lead - 1)], sides[:lead]
            for side, extent, step in zip(sides[lead:], self.extents, self.stride):
                inputs.append((side + extent) // step + 2)
                outputs.append(inputs[-1] * step + extent)
            return within_budget(x, math.prod(inputs), math.prod(outputs))

        blocks = split(shape, self.divisible_dims, fits)
        return assemble(shape, self.order, ((block, self._compute(x, block, starts)) for block in blocks))

    def inputs_for(self, axis: int, start: int, stop: int) -> Interval:
        """Input ``i`` reaches ``extent`` outputs from ``i * step``, and may leave a gap after them."""
        step, extent = self.stride[axis], self.extents[axis]
        first = min(start // step, (start - extent) // step + 1)
        last = max((stop - 1) // step, (stop - 1 - extent) // step + 1)
        return first, last + 1

    def _compute(self, x: Tensor, block: Block, starts: Sequence[int]) -> Tensor:
        lead = self.first_spatial
        window = Mosaic.of(x[block[0].start : block[0].stop] if lead > 1 else x)
        kept = [slice(None)] * lead
        for axis, (side, origin) in enumerate(zip(block[lead:], starts)):
            start, stop, step = origin + side.start, origin + side.stop, self.stride[axis]
            first, last = self.inputs_for(axis, start, stop)
            # Zeros beyond the ends are needed only where the output would fall short without them.
            last = max(min(last, x.size(lead + axis)), math.ceil((stop - self.extents[axis]) / step) + 1)
            first = max(min(first, last - 1), 0)
            window = window.window(lead + axis, first, last)
            kept.append(slice(start - first * step, stop - first * step))
        inputs = window.read(self.order)
        out = self.function(inputs, self.weight, self.bias, self.stride, 0, 0, self.groups, self.dilation)
        return out[tuple(kept)]
