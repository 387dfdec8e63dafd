"""Convolutions and transposed convolutions."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._meta import stride_order
from surgery._torch import suggest_memory_format
from surgery.comm.collectives import Interval, tracks_grad
from surgery.local.convolution import Convolution
from surgery.local.mosaic import Mosaic
from surgery.local.transposed import TransposedConvolution
from surgery.sharding.halos import convolve_with_halos
from surgery.sharding.layout import Layout
from surgery.sharding.pieces import on_piece, per_dim, shared_out, shared_weights, windowed
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import ShardedTensor, piece, wrap


def keeps_layout(cut: Layout, first_spatial: int) -> bool:
    """Whether a convolution can run on a tensor as it is cut: along the batch or a whole spatial dim."""
    spatial = cut.dim >= first_spatial and cut.outer == 1 and not cut.group.level
    return cut.group.size == 1 or cut.dim < first_spatial - 1 or spatial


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
    if not isinstance(input, ShardedTensor) or not keeps_layout(input.cut, input.ndim - count):
        return None
    cut, like = input.cut, call.like(_memory_format(input, weight))
    tracked = tracks_grad(input, weight) or (bias is not None and tracks_grad(bias))
    weight, bias = shared_weights(cut, weight, bias)
    if cut.group.level:
        options = weight, bias, stride, padding, dilation, groups
        return _on_samples(call, input, lambda x: call.func(x, *options), like)
    conv = Convolution(
        call.func, weight, bias, per_dim(stride, count), per_dim(dilation, count), groups, stride_order(like)
    )
    if padding == "same":  # an even kernel takes the odd cell at the far end
        pads = [((extent - 1) // 2, extent // 2) for extent in conv.extents]
    else:
        pads = [(size, size) for size in per_dim(0 if padding == "valid" else padding, count)]

    def padded(x: Mosaic) -> Mosaic:
        """Along the cut, the fetch supplies the zeros."""
        for dim, (before, after) in enumerate(pads, conv.first_spatial):
            x = x if dim == cut.dim else x.pad(dim, before, after)
        return x

    def compute(local: Tensor, *_: int) -> Tensor:
        return conv(padded(Mosaic.of(local)))

    def needs(start: int, stop: int) -> Interval:
        first, last = conv.inputs_for(axis, start, stop)
        return first - pads[axis][0], last - pads[axis][0]

    if (axis := cut.dim - conv.first_spatial) < 0:
        eager = tracked or not input.mosaic.shape[cut.dim]
        local = on_piece(compute, piece(input, cut), cut.dim) if eager else conv(padded(input.mosaic))
    elif tracked:
        local, cut = windowed(input, like.size(cut.dim), needs, compute)
    else:
        layout, wanted = shared_out(cut, like.size(cut.dim), needs)
        local, cut = convolve_with_halos(conv, padded(input.mosaic), cut, wanted), layout
    return wrap(local, cut, like, call.context)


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
    if not isinstance(input, ShardedTensor) or not keeps_layout(input.cut, input.ndim - count):
        return None
    cut, like = input.cut, call.like(_memory_format(input, weight))
    weight, bias = shared_weights(cut, weight, bias)
    if cut.group.level:
        options = weight, bias, stride, padding, output_padding, groups, dilation
        return _on_samples(call, input, lambda x: call.func(x, *options), like)
    conv = TransposedConvolution(
        call.func, weight, bias, per_dim(stride, count), per_dim(dilation, count), groups, stride_order(like)
    )
    axis, cropped, sizes = cut.dim - conv.first_spatial, per_dim(padding, count), list(like.shape[-count:])
    if axis < 0:
        local = on_piece(lambda local: conv(local, cropped, sizes), piece(input, cut), cut.dim)
        return wrap(local, cut, like, call.context)

    def needs(start: int, stop: int) -> Interval:
        return conv.inputs_for(axis, start + cropped[axis], stop + cropped[axis])

    def compute(local: Tensor, start: int, stop: int) -> Tensor:
        first = start + cropped[axis] - needs(start, stop)[0] * conv.stride[axis]
        starts = [*cropped[:axis], first, *cropped[axis + 1 :]]
        return conv(local, starts, [*sizes[:axis], stop - start, *sizes[axis + 1 :]])

    return wrap(*windowed(input, like.size(cut.dim), needs, compute), like, call.context)


def _on_samples(call: Call, x: ShardedTensor, convolve: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """A piece of the batch may be sharded again, so it gets the call as it was made."""
    return wrap(on_piece(convolve, piece(x, x.cut), x.cut.dim), x.cut, like, call.context)


def _memory_format(input: Tensor, weight: Tensor) -> torch.memory_format:
    """Channels-last if either operand is."""
    formats = {suggest_memory_format(input), suggest_memory_format(weight)} - {torch.contiguous_format}
    return formats.pop() if formats and input.ndim == weight.ndim > 3 else torch.contiguous_format
