"""Ways to convolve that call torch's own kernels. ``winograd`` has the others."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.comm.intervals import Interval
from surgery.local.blocks import Block, split, within_budget
from surgery.local.device import gives_contiguous_results, without_unfolding
from surgery.local.lazy import ZERO, Index, LazyView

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

    def inputs_for(self, axis: int, start: int, stop: int) -> Interval:
        return start * self.stride[axis], (stop - 1) * self.stride[axis] + self.extents[axis]

    def output_shape(self, shape: Sequence[int]) -> list[int]:
        """For an input that has its padding already."""
        spatial = zip(shape[self.first_spatial :], self.extents, self.stride)
        sizes = ((size - extent) // step + 1 for size, extent, step in spatial)
        return [*shape[: self.first_spatial - 1], self.out_channels, *sizes]

    def window(self, x: LazyView, block: Block) -> LazyView:
        """The input for a block of the output."""
        lead = self.first_spatial
        window = x.window(0, block[0].start, block[0].stop) if lead > 1 else x
        for axis, side in enumerate(block[lead:]):
            # With what a stride skips after it, so that the windows cover the input and its padding.
            first, last = self.inputs_for(axis, side.start, side.stop)
            window = window.window(
                lead + axis, first, min(last + self.stride[axis] - 1, x.shape[lead + axis])
            )
        return window


class Algorithm:
    """One way to convolve ``x``, which has its padding already. This one is torch's kernel as it is."""

    name = "torch"

    def __init__(self, conv: ConvolutionCall, x: LazyView) -> None:
        self.conv, self.x, self.shape = conv, x, conv.output_shape(x.shape)

    def serves(self) -> bool:
        """Whether it can, with an error that suits the dtype. That may change with torch's settings."""
        return True

    @property
    def order(self) -> Sequence[int]:
        """The dims of its result, from the outermost in memory."""
        return self.conv.order

    @property
    def weight_form(self) -> object:
        """Equal where ``prepare`` does the same. None if it does nothing."""
        return None

    def prepare(self, weight: Tensor) -> Tensor:
        """The weight as the steps take it."""
        return weight

    @property
    def channels_at_once(self) -> int:
        """For how many output channels to prepare a weight that is not kept. The steps take any number."""
        return self.conv.out_channels

    @cached_property
    def steps(self) -> list[tuple[Block, Convolver]]:
        """Blocks of the output, each with what computes it."""
        return [(block, self._plan_block(self.conv.window(self.x, block))) for block in self._blocks()]

    def _blocks(self) -> Iterator[Block]:
        conv, lead = self.conv, self.conv.first_spatial

        def fits(sides: list[int]) -> bool:
            spatial = (
                n * step + extent - 1 for n, step, extent in zip(sides[lead:], conv.stride, conv.extents)
            )
            inputs = [*sides[: lead - 1], self.x.shape[lead - 1], *spatial]
            return within_budget(conv.dtype, conv.device, math.prod(inputs), math.prod(sides))

        return split(self.shape, conv.divisible_dims, fits)

    def _plan_block(self, x: LazyView) -> Convolver:
        conv = self.conv
        x, padding = _without_zero_margins(x, conv.first_spatial)
        read, function = x.reader(self.order), without_unfolding(conv.function, x.shape)
        options = conv.stride, padding, conv.dilation, conv.groups
        return lambda parts, weight, bias: function(read(parts), weight, bias, *options)


class ChannelsLast(Algorithm):
    """Torch's kernel on channels-last tensors, which tensor cores read without transposing them."""

    name = "channels_last"

    def serves(self) -> bool:
        conv = self.conv
        return conv.first_spatial == 2 and len(conv.kernel) > 1 and not gives_contiguous_results(conv.device)

    @property
    def order(self) -> Sequence[int]:
        return channels_last(len(self.shape))

    @property
    def weight_form(self) -> object:
        return self.name

    def prepare(self, weight: Tensor) -> Tensor:
        return dense_in(weight, self.order)


class FramesAsBatch(Algorithm):
    """Conv3d as a Conv2d for each tap in time, on a batch of frames."""

    name = "conv2d"

    def serves(self) -> bool:
        return self.conv.first_spatial == 2 and len(self.conv.kernel) == 3

    @property
    def order(self) -> Sequence[int]:
        return (2, 0, 1, 3, 4) if gives_contiguous_results(self.conv.device) else (2, 0, 3, 4, 1)

    @property
    def weight_form(self) -> object:
        return self.name

    def prepare(self, weight: Tensor) -> Tensor:
        return dense_in(weight, self.order).movedim(2, 0)

    def _plan_block(self, x: LazyView) -> Convolver:
        conv, order = self.conv, self.order
        count, step = conv.output_shape(x.shape)[2], conv.stride[0]
        starts = range(0, conv.extents[0], conv.dilation[0])
        x, padding = _without_zero_margins(x, 3)
        read, options = x.reader(order), (conv.stride[1:], padding, conv.dilation[1:], conv.groups)

        def convolve(parts: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
            frames = dense_in(read(parts), order).movedim(2, 0)
            terms = (
                F.conv2d(frames[at::step][:count].flatten(0, 1), tap, None if at else bias, *options)
                for at, tap in zip(starts, weight)
            )
            out = next(terms)
            for term in terms:
                out += term
            return out.unflatten(0, (count, -1)).movedim(0, 2)

        return convolve


def channels_last(ndim: int) -> tuple[int, ...]:
    return 0, *range(2, ndim), 1


def dense_in(x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permute(*order).contiguous().movedim(tuple(range(len(order))), tuple(order))


def _without_zero_margins(x: LazyView, first: int) -> tuple[LazyView, list[int]]:
    """Zeros at both ends are left to the kernel. Often the rest is then a view, and is not copied."""
    padding = [_zero_margin(index) for index in x.indices[first:]]
    for dim, margin in enumerate(padding, first):
        x = x.window(dim, margin, x.shape[dim] - margin)
    return x, padding


def _zero_margin(index: Index) -> int:
    margin = 0
    while 2 * margin + 2 < len(index) and index[margin] == index[-1 - margin] == ZERO:
        margin += 1
    return margin
