"""Convolutions and transposed convolutions."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._meta import stride_order
from surgery._torch import suggest_memory_format
from surgery._torch.compiler import is_tracing
from surgery.comm.group import Role
from surgery.comm.intervals import Interval
from surgery.comm.simulation import simulation
from surgery.local.algorithms import ConvolutionCall, Convolver
from surgery.local.convolution import Convolution
from surgery.local.device import gives_contiguous_results, least_large_work
from surgery.local.lazy import LazyView
from surgery.local.transposed import TransposedConvolution
from surgery.local.tuning import current_tuning
from surgery.sharding.halos import with_halos
from surgery.sharding.layout import Layout
from surgery.sharding.plan import Call, HeldPlan, Operand, OpPlan, Sharded, rule
from surgery.sharding.rules.common import Kernel, may_be_lazy, per_dim, replicas, unless_idle
from surgery.sharding.rules.windows import shared_out, windowed

C = TypeVar("C", bound=ConvolutionCall)


def keeps_layout(layout: Layout, first_spatial: int) -> bool:
    """Whether a convolution can run on a tensor as it is sharded: along the batch or a whole spatial dim."""
    spatial = layout.dim >= first_spatial and layout.outer == 1 and layout.group.role is Role.POSITIONS
    return layout.group.size == 1 or layout.dim < first_spatial - 1 or spatial


@rule(F.conv1d, F.conv2d, F.conv3d)
def convolution(
    call: Call,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> OpPlan | None:
    count = weight.ndim - 2
    if not isinstance(input, Sharded) or not keeps_layout(input.layout, input.ndim - count):
        return None
    layout, like = input.layout, call.in_format(_memory_format(input, weight))
    dim, weights = layout.dim, replicas(layout, weight, bias)
    if layout.group.level and _is_along_batch(input, count):
        return _on_samples(call, input, weight, bias, like, stride, padding, dilation, groups)
    conv = _described(Convolution, call, input, weight, like, stride, dilation, groups)
    if padding == "same":  # an even kernel takes the odd cell at the far end
        pads = [((extent - 1) // 2, extent // 2) for extent in conv.extents]
    else:
        pads = [(size, size) for size in per_dim(0 if padding == "valid" else padding, count)]

    def padded(x: LazyView) -> LazyView:
        """Along the sharded dim, the fetch supplies the zeros."""
        for other, (before, after) in enumerate(pads, conv.first_spatial):
            x = x if other == dim else x.pad(other, before, after)
        return x

    def needs(start: int, stop: int) -> Interval:
        first, last = conv.inputs_for(axis, start, stop)
        return first - pads[axis][0], last - pads[axis][0]

    def on_tensor(length: int) -> Kernel:
        return partial(_on_one_part, conv.plan(padded(_view_of_length(input, length))))

    is_lazy = not any(x.tracked for x in call.tensors) and not is_tracing()
    if is_lazy and not layout.group.level and _is_worth_tuning(input, weight, like):
        conv = replace(conv, is_tuned=True)
    axis = dim - conv.first_spatial
    if layout.group.level:
        on_slab = partial(_on_slab, conv, [*pads[:axis], (0, 0), *pads[axis + 1 :]])
        kernel, source, layout = windowed(input, like.size(dim), needs, lambda *_: on_slab)
    elif axis < 0 and is_lazy and layout.length:
        kernel, source = conv.plan(padded(input.view)), input.parts
    elif axis < 0:
        kernel, source = unless_idle(on_tensor(layout.length or 1), layout), input.local
    elif is_lazy and layout.segments == 1:
        layout, wanted = shared_out(layout, like.size(dim), needs)
        kernel, source = with_halos(conv, input.view, padded, input.layout, wanted), input.parts
    else:
        kernel, source, layout = windowed(
            input, like.size(dim), needs, lambda *own: on_tensor(len(range(*needs(*own))))
        )
    output = call.sharded(layout, like)
    may_hold = may_be_lazy(input, like) and not (
        torch.is_grad_enabled() or gives_contiguous_results(input.device)
    )
    if conv.is_tuned and may_hold and layout.length:
        return HeldPlan(kernel, [source, *weights], output.held)
    return OpPlan(kernel, [source, *weights], output)


def _is_worth_tuning(x: Sharded, weight: Operand, out: Tensor) -> bool:
    if (job := simulation()) and not job.has_values:
        return False
    if (algorithm := current_tuning().algorithm) != "auto":
        return algorithm is not None
    return out.numel() * math.prod(weight.shape[1:]) >= x.group.size * least_large_work(x.device)


@rule(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
def transposed_convolution(
    call: Call,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> OpPlan | None:
    count = weight.ndim - 2
    if not isinstance(input, Sharded) or not keeps_layout(input.layout, input.ndim - count):
        return None
    layout, like = input.layout, call.in_format(_memory_format(input, weight))
    if layout.group.level and _is_along_batch(input, count):
        return _on_samples(call, input, weight, bias, like, stride, padding, output_padding, groups, dilation)
    conv = _described(TransposedConvolution, call, input, weight, like, stride, dilation, groups)
    axis, cropped, sizes = layout.dim - conv.first_spatial, per_dim(padding, count), list(like.shape[-count:])
    margins = ([*each[:axis], 0, *each[axis + 1 :]] for each in (cropped, per_dim(output_padding, count)))
    dim, options = layout.dim, (stride, *margins, groups, dilation)

    def needs(start: int, stop: int) -> Interval:
        return conv.inputs_for(axis, start + cropped[axis], stop + cropped[axis])

    def kernel_for(start: int, stop: int) -> Kernel:
        first, last = needs(start, stop)
        starts = [*cropped[:axis], start + cropped[axis] - first * conv.stride[axis], *cropped[axis + 1 :]]
        if input.group.level:
            return lambda *tensors: call.func(*tensors, *options).narrow(dim, starts[axis], stop - start)
        own = [*sizes[:axis], stop - start, *sizes[axis + 1 :]]
        return partial(_on_one_part, conv.plan(_view_of_length(input, last - first), starts, own))

    if axis < 0:
        convolve = conv.plan(_view_of_length(input, layout.length or 1), cropped, sizes)
        kernel, source = unless_idle(partial(_on_one_part, convolve), layout), input.local
    else:
        kernel, source, layout = windowed(input, like.size(layout.dim), needs, kernel_for)
    return OpPlan(kernel, [source, *replicas(layout, weight, bias)], call.sharded(layout, like))


def _described(
    kind: type[C],
    call: Call,
    x: Operand,
    weight: Operand,
    like: Tensor,
    stride: Any,
    dilation: Any,
    groups: int,
) -> C:
    count = weight.ndim - 2
    steps = per_dim(stride, count), per_dim(dilation, count)
    return kind(
        call.func,
        weight.shape[2:],
        like.size(-count - 1),
        *steps,
        groups,
        stride_order(like),
        x.dtype,
        x.device,
    )


def _view_of_length(x: Sharded, length: int) -> LazyView:
    return LazyView.of((*x.shape[: x.layout.dim], length, *x.shape[x.layout.dim + 1 :]))


def _on_one_part(convolve: Convolver, local: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return convolve((local,), weight, bias)


def _on_slab(
    conv: Convolution, pads: list[Interval], local: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """The shard has its halos, and may be sharded again along another spatial dim."""
    if any(before != after for before, after in pads):
        local = F.pad(local, [size for before, after in reversed(pads) for size in (0, after - before)])
    padding = [before for before, _ in pads]
    return conv.function(local, weight, bias, conv.stride, padding, conv.dilation, conv.groups)


def _is_along_batch(x: Sharded, spatial_dims: int) -> bool:
    return x.layout.dim < x.ndim - spatial_dims


def _on_samples(
    call: Call, x: Sharded, weight: Operand, bias: Operand | None, like: Tensor, *options: Any
) -> OpPlan:
    """A shard of the batch may be sharded again, so it gets the call as it was made."""
    func = call.func
    kernel = unless_idle(lambda *tensors: func(*tensors, *options), x.layout)
    return OpPlan(kernel, [x.local, *replicas(x.layout, weight, bias)], call.sharded(x.layout, like))


def _memory_format(input: Operand, weight: Operand) -> torch.memory_format:
    """Channels-last if either operand is."""
    formats = {suggest_memory_format(input.meta), suggest_memory_format(weight.meta)} - {
        torch.contiguous_format
    }
    return formats.pop() if formats and input.ndim == weight.ndim > 3 else torch.contiguous_format
