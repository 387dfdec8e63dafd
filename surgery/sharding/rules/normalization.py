"""Normalisation layers. Statistics that span the ranks are merged in float32."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._torch import suggest_memory_format
from surgery.comm.collectives import widened
from surgery.sharding.layout import Layout
from surgery.sharding.pieces import broadcast_piece, on_piece, shared_weights
from surgery.sharding.rules.reductions import moments
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import ShardedTensor, piece, reduced, shared


@rule(F.group_norm, torch.group_norm)
def group_norm(
    call: Call,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor | None:
    if not isinstance(input, ShardedTensor) or input.cut.dim == 1:
        return None
    layout, local = input.cut, piece(input, input.cut)
    memory_format = suggest_memory_format(input)
    if layout.dim == 0:
        weight, bias = shared_weights(layout, weight, bias)
        local = torch.group_norm(local, num_groups, weight, bias, eps)
        return call.wrap(local, layout, memory_format)
    dtype = F.group_norm(input.local.new_empty((0, *input.shape[1:])), num_groups, weight, bias).dtype
    per_group = input.size(1) // num_groups
    grouped = local.unflatten(1, (num_groups, per_group))
    stats = moments(grouped, range(2, grouped.ndim), layout.at(layout.dim + 1))
    var, mean = (stat.squeeze(2).repeat_interleave(per_group, 1) for stat in stats)
    local = _normalize(local, var, mean, eps, *_per_channel(layout, local, weight, bias))
    return call.wrap(local.to(dtype), layout, memory_format)


@rule(F.batch_norm)
def batch_norm(
    call: Call,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    dims = [0, *range(2, input.ndim)] if training else None
    return _channel_norm(call, input, dims, running_mean, running_var, weight, bias, momentum, eps)


@rule(F.instance_norm)
def instance_norm(
    call: Call,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    if use_input_stats and isinstance(input, ShardedTensor) and input.cut.dim == 0:
        return group_norm(call, input, input.size(1), weight, bias, eps) if running_mean is None else None
    dims = list(range(2, input.ndim)) if use_input_stats else None
    return _channel_norm(call, input, dims, running_mean, running_var, weight, bias, momentum, eps)


def _channel_norm(
    call: Call,
    x: Tensor,
    dims: list[int] | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor | None:
    """Normalise each channel by its statistics over ``dims``, or by the running ones if that is None."""
    if not isinstance(x, ShardedTensor) or x.cut.dim == 1:
        return None
    layout, local = x.cut, piece(x, x.cut)
    memory_format = suggest_memory_format(x) if call.func is F.batch_norm else None
    if dims is None:
        weight, bias = shared_weights(layout, weight, bias)
        local = on_piece(
            lambda t: F.batch_norm(t, running_mean, running_var, weight, bias, eps=eps), local, layout.dim
        )
        return call.wrap(local, layout, memory_format)
    var, mean = moments(local, dims, layout)
    count = math.prod(x.size(dim) for dim in dims)
    for running, current in (running_mean, mean), (running_var, var * count / (count - 1)):
        if running is not None:  # through .data, as torch's kernel does: earlier calls may have saved it
            running.data.copy_(widened(running).lerp(current.detach().mean(0).flatten(), momentum))
    local = _normalize(local, var, mean, eps, *_per_channel(layout, local, weight, bias))
    return call.wrap(local.to(x.dtype), layout, memory_format)


@rule(F.layer_norm, torch.layer_norm)
def layer_norm(
    call: Call,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor | None:
    if not isinstance(input, ShardedTensor):
        return None
    layout, local = input.cut, piece(input, input.cut)
    dims = range(input.ndim - len(normalized_shape), input.ndim)
    if layout.dim not in dims:
        weight, bias = shared_weights(layout, weight, bias)
        return call.wrap(F.layer_norm(local, normalized_shape, weight, bias, eps), layout)
    dtype = F.layer_norm(input.local.new_empty((0, *normalized_shape)), normalized_shape, weight, bias).dtype
    weight, bias = (None if t is None else broadcast_piece(t, layout, input.ndim) for t in (weight, bias))
    local = _normalize(local, *moments(local, dims, layout), eps, None, None)
    local = local if weight is None else local * weight
    return call.wrap((local if bias is None else local + bias).to(dtype), layout)


@rule(F.rms_norm, torch.rms_norm)
def rms_norm(
    call: Call,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor | None:
    if not isinstance(input, ShardedTensor) or input.is_complex():
        return None
    layout, local = input.cut, piece(input, input.cut)
    dims = list(range(input.ndim - len(normalized_shape), input.ndim))
    if layout.dim not in dims:
        (weight,) = shared_weights(layout, weight)
        return call.wrap(F.rms_norm(local, normalized_shape, weight, eps), layout)
    dtype = F.rms_norm(input.local.new_empty((0, *normalized_shape)), normalized_shape, weight).dtype
    local = widened(local)
    mean_square = reduced(local.square().sum(dims, keepdim=True), layout.group) / math.prod(normalized_shape)
    local = local * torch.rsqrt(mean_square + (torch.finfo(local.dtype).eps if eps is None else eps))
    if weight is not None:
        local = local * broadcast_piece(weight, layout, input.ndim)
    return call.wrap(local.to(dtype), layout)


def _per_channel(layout: Layout, local: Tensor, *weights: Tensor | None) -> list[Tensor | None]:
    shape = (-1, *[1] * (local.ndim - 2))
    return [None if weight is None else shared(weight, layout.group).view(shape) for weight in weights]


def _normalize(
    local: Tensor, var: Tensor, mean: Tensor, eps: float, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """``weight`` is folded into the scale, so it must be as small as the statistics."""
    scale = torch.rsqrt(var + eps)
    out = (local - mean).mul_(scale if weight is None else scale * weight)
    return out if bias is None else out.add_(bias)
