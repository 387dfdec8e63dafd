"""Normalisation layers. Statistics that span the ranks are merged in float32, between two fused kernels."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._meta import dense_meta
from surgery._torch import suggest_memory_format, without_dispatch_modes
from surgery.comm.collectives import widened
from surgery.local.normalization import channel_affine, channel_moments, normalized
from surgery.sharding.plan import Call, Operand, OpPlan, Sharded, any_size, rule
from surgery.sharding.rules.common import broadcast_shard, replicas, unless_idle
from surgery.sharding.rules.held import held, is_held
from surgery.sharding.rules.moments import Moments


@rule(F.group_norm, torch.group_norm)
def group_norm(
    call: Call,
    input: Operand,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> OpPlan | None:
    if not isinstance(input, Sharded) or input.layout.dim == 1:
        return None
    layout, weights = input.layout, replicas(input.layout, weight, bias)
    output = call.sharded(layout, call.in_format(suggest_memory_format(input.meta)))
    if layout.dim == 0 and not (is_held(input) and layout.group.size == 1):  # its kernel prefers contiguous
        return OpPlan(
            lambda x, w, b: torch.group_norm(x, num_groups, w, b, eps),
            [input.local, *weights],
            output,
        )
    dtype = _result_dtype(
        lambda x, *weights: F.group_norm(x, num_groups, *weights), input, input.shape[1:], weight, bias
    )
    groups = input.size(0), num_groups, input.size(1) // num_groups
    moments = Moments.of(call, input, groups, partial(_row_moments, 2))

    def coefficients(gathered: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Any, ...]:
        var, mean = moments.merged(gathered, pool_last_dim=True)
        scale = torch.rsqrt(var + eps) if weight is None else torch.rsqrt(var + eps) * weight.view(groups[1:])
        shift = None if bias is None else bias.view(groups[1:]).expand(groups).flatten()
        return mean.expand(groups).flatten(), scale.expand(groups).flatten(), shift

    def kernel(local: Tensor, coefficients: tuple[Any, ...]) -> Tensor:
        return _row_affine(2, local.to(dtype), *coefficients)

    inputs = [input.local, OpPlan(coefficients, [moments.gathered, *weights]).given]
    plan = OpPlan(unless_idle(kernel, layout), inputs, output)
    return held(call, plan, range(2, input.ndim) if dtype == input.dtype else None)


@rule(F.batch_norm)
def batch_norm(
    call: Call,
    input: Operand,
    running_mean: Operand | None,
    running_var: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> OpPlan | None:
    return _channel_norm(call, input, training, running_mean, running_var, weight, bias, momentum, eps)


@rule(F.instance_norm)
def instance_norm(
    call: Call,
    input: Operand,
    running_mean: Operand | None = None,
    running_var: Operand | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> OpPlan | None:
    if use_input_stats and isinstance(input, Sharded) and input.layout.dim == 0:
        return group_norm(call, input, input.size(1), weight, bias, eps) if running_mean is None else None
    return _channel_norm(call, input, use_input_stats, running_mean, running_var, weight, bias, momentum, eps)


def _channel_norm(
    call: Call,
    x: Operand,
    uses_own_statistics: bool,
    running_mean: Operand | None,
    running_var: Operand | None,
    weight: Operand | None,
    bias: Operand | None,
    momentum: float,
    eps: float,
) -> OpPlan | None:
    if not isinstance(x, Sharded) or x.layout.dim == 1:
        return None
    layout, per_sample = x.layout, call.func is F.instance_norm
    output = call.sharded(layout, call.in_format(None if per_sample else suggest_memory_format(x.meta)))
    inputs = [
        x.local,
        *(each and each.given for each in (running_mean, running_var)),
        *replicas(layout, weight, bias),
    ]
    if not uses_own_statistics:
        plan = OpPlan(unless_idle(partial(normalized, eps=eps), layout), inputs, output)
        return held(call, plan)
    shape = x.shape[:2] if per_sample else (1, x.size(1))
    moments = Moments.of(call, x, shape, partial(_row_moments, 2) if per_sample else channel_moments)
    count = x.numel() // math.prod(shape)

    def kernel(local: Tensor, means: Any, variances: Any, weight: Any, bias: Any, gathered: Tensor) -> Tensor:
        var, mean = moments.merged(gathered)
        for running, current, factor in (means, mean, 1), (variances, var, count / (count - 1)):
            if running is not None:  # through .data, as torch's kernel does: earlier calls may have saved it
                running.data.copy_(widened(running).lerp(current.detach().mean(0) * factor, momentum))
        scale = torch.rsqrt(var + eps) if weight is None else torch.rsqrt(var + eps) * weight
        if per_sample:
            return _row_affine(2, local, mean, scale, None if bias is None else bias.expand(shape))
        return channel_affine(local, mean[0], scale[0], bias)

    return held(call, OpPlan(unless_idle(kernel, layout), [*inputs, moments.gathered], output))


@rule(F.layer_norm, torch.layer_norm)
@any_size
def layer_norm(
    call: Call,
    input: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> OpPlan | None:
    if not isinstance(input, Sharded):
        return None
    layout, lead, output = input.layout, input.ndim - len(normalized_shape), call.sharded(input.layout)

    def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return torch.layer_norm(x, normalized_shape, weight, bias, eps)

    if layout.dim < lead:
        return held(call, OpPlan(norm, [input.local, *replicas(layout, weight, bias)], output))
    dtype = _result_dtype(norm, input, normalized_shape, weight, bias)
    moments = Moments.of(call, input, input.shape[:lead], partial(_row_moments, lead))

    def kernel(local: Tensor, gathered: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        var, mean = moments.merged(gathered)
        out = _row_affine(lead, local.to(dtype), mean, torch.rsqrt(var + eps), None)
        if weight is not None:
            return (out * weight if bias is None else torch.addcmul(bias, out, weight)).to(dtype)
        return out if bias is None else (out + bias).to(dtype)

    weights = [each and broadcast_shard(each, layout, input.ndim) for each in (weight, bias)]
    return OpPlan(kernel, [input.local, moments.gathered, *weights], output)


@rule(F.rms_norm, torch.rms_norm)
@any_size
def rms_norm(
    call: Call,
    input: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    eps: float | None = None,
) -> OpPlan | None:
    if not isinstance(input, Sharded) or input.dtype.is_complex:
        return None
    layout, lead, output = input.layout, input.ndim - len(normalized_shape), call.sharded(input.layout)

    def norm(x: Tensor, weight: Tensor | None) -> Tensor:
        return torch.rms_norm(x, normalized_shape, weight, eps)

    if layout.dim < lead:
        return held(call, OpPlan(norm, [input.local, *replicas(layout, weight)], output))
    dtype, wide = (
        _result_dtype(norm, input, normalized_shape, weight),
        torch.promote_types(input.dtype, torch.float32),
    )
    dims, count = list(range(lead, input.ndim)), math.prod(normalized_shape)
    floor = count * (torch.finfo(wide).eps if eps is None else eps)

    def sum_of_squares(local: Tensor) -> Tensor:
        return torch.linalg.vector_norm(local, 2, dims, True, dtype=wide).square()

    def kernel(local: Tensor, squares: Tensor, weight: Tensor | None) -> Tensor:
        scale = torch.rsqrt((squares + floor) / count)
        out = (
            local * scale if dtype == wide else _row_affine(lead, local, torch.zeros_like(scale), scale, None)
        )
        return (out if weight is None else out * weight).to(dtype)

    like = dense_meta((*input.shape[:lead], *[1] * len(dims)), wide)
    squares = OpPlan(sum_of_squares, [input.local], call.summed(layout.group, like)).replicate(layout.group)
    return OpPlan(
        kernel, [input.local, squares, weight and broadcast_shard(weight, layout, input.ndim)], output
    )


def _result_dtype(
    norm: Callable[..., Tensor], x: Operand, row: Sequence[int], *weights: Operand | None
) -> torch.dtype:
    """By a call on no rows, which also raises if the device's kernel refuses these dtypes."""
    with without_dispatch_modes():
        probes = (w and torch.ones(w.shape, dtype=w.dtype, device=w.device) for w in weights)
        return norm(torch.empty((0, *row), dtype=x.dtype, device=x.device), *probes).dtype


def _as_channels(lead: int, x: Tensor) -> Tensor:
    """With a channel for each position in the first ``lead`` dims."""
    return x.reshape(1, math.prod(x.shape[:lead]), *x.shape[lead:])


def _row_moments(lead: int, x: Tensor) -> tuple[Tensor, Tensor]:
    return channel_moments(_as_channels(lead, x))


def _row_affine(lead: int, x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    """As ``channel_affine``, with statistics for each position in the first ``lead`` dims."""
    rows = mean.reshape(-1), scale.reshape(-1), None if shift is None else shift.reshape(-1)
    return channel_affine(_as_channels(lead, x), *rows).reshape(x.shape)
