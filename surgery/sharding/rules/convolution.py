"""Convolutions and transposed convolutions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._torch import suggest_memory_format
from surgery.comm.collectives import Interval
from surgery.sharding.pieces import on_piece, pad_dim, per_dim, shared_weights, windowed
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import ShardedTensor, piece


def keeps_layout(x: ShardedTensor, spatial_dims: int) -> bool:
    """Whether a convolution can run on ``x`` as it is cut: along the batch or a whole spatial dim."""
    channels = x.ndim - spatial_dims - 1
    return x.cut.dim < channels or (x.cut.dim > channels and x.cut.outer == 1)


@rule(F.conv1d, F.conv2d, F.conv3d)
def convolution(
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    count = weight.ndim - 2
    if not isinstance(input, ShardedTensor) or not keeps_layout(input, count):
        return None
    dim, first_spatial = input.cut.dim, input.ndim - count
    memory_format = _memory_format(input, weight)
    weights = shared_weights(input.cut, weight, bias)

    def convolve(local: Tensor, padding: Any) -> Tensor:
        return call.func(local, *weights, stride, padding, dilation, groups)

    if dim < first_spatial:
        local = on_piece(lambda local: convolve(local, padding), piece(input, input.cut), dim)
        return call.wrap(local, input.cut, memory_format)

    axis, extents = dim - first_spatial, _extents(weight, dilation)
    if padding == "same":  # an even kernel takes the odd cell at the far end
        pads, extras = [(n - 1) // 2 for n in extents], [(n - 1) % 2 for n in extents]
    else:
        pads, extras = per_dim(0 if padding == "valid" else padding, count), [0] * count
    step, halo = per_dim(stride, count)[axis], pads[axis]
    pads[axis] = extras[axis] = 0  # the fetch supplies these zeros

    def needs(start: int, stop: int) -> Interval:
        return start * step - halo, (stop - 1) * step - halo + extents[axis]

    def compute(local: Tensor, start: int, stop: int) -> Tensor:
        for other, extra in enumerate(extras):
            if extra:
                local = pad_dim(local, first_spatial + other, 0, extra)
        return convolve(local, pads)

    return call.wrap(*windowed(input, call.out.size(dim), needs, compute), memory_format)


@rule(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
def transposed_convolution(
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor | None:
    count = weight.ndim - 2
    if not isinstance(input, ShardedTensor) or not keeps_layout(input, count):
        return None
    dim, axis = input.cut.dim, input.cut.dim - (input.ndim - count)
    memory_format = _memory_format(input, weight)
    weights = shared_weights(input.cut, weight, bias)
    pads, output_pads = per_dim(padding, count), per_dim(output_padding, count)

    def convolve(local: Tensor) -> Tensor:
        return call.func(local, *weights, stride, pads, output_pads, groups, dilation)

    if axis < 0:
        return call.wrap(on_piece(convolve, piece(input, input.cut), dim), input.cut, memory_format)

    step, extent, cropped = per_dim(stride, count)[axis], _extents(weight, dilation)[axis], pads[axis]
    pads[axis] = output_pads[axis] = 0

    def needs(start: int, stop: int) -> Interval:
        """Input i reaches ``extent`` outputs from ``i * step - cropped``, and may leave a gap after."""
        first, last = start + cropped, stop - 1 + cropped
        return (
            min(first // step, (first - extent) // step + 1),
            max(last // step, (last - extent) // step + 1) + 1,
        )

    def compute(local: Tensor, start: int, stop: int) -> Tensor:
        return convolve(local).narrow(dim, start + cropped - needs(start, stop)[0] * step, stop - start)

    return call.wrap(*windowed(input, call.out.size(dim), needs, compute), memory_format)


def _extents(weight: Tensor, dilation: Any) -> list[int]:
    return [d * (k - 1) + 1 for k, d in zip(weight.shape[2:], per_dim(dilation, weight.ndim - 2))]


def _memory_format(input: Tensor, weight: Tensor) -> torch.memory_format:
    """Channels-last if either operand is."""
    formats = {suggest_memory_format(input), suggest_memory_format(weight)} - {torch.contiguous_format}
    return formats.pop() if formats and input.ndim == weight.ndim > 3 else torch.contiguous_format
