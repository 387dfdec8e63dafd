"""A convolution and the batch norm after it, as one convolution."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from surgery._torch.convolution import convolve
from surgery.layers.conv import PatchConv, run_sharded
from surgery.rewrite.edits import through, wraps_on


def conv_batch_norm(x: Tensor, conv: Any, norm: Any) -> Any:
    """``norm(conv(x))``, for a norm that has running statistics.

    The weights are folded in every call. So they are never stale, and all of them get their gradients.
    """
    if x.dim() != len(conv.kernel_size) + 2 or norm.training:  # without a batch, dim 1 is not the channels
        return norm(conv(x))
    forward: Any = partial(convolve, conv, *_folded(conv, norm))
    if isinstance(conv, PatchConv):
        forward = partial(run_sharded, conv, forward)
    if "forward" in vars(conv):
        forward = through([wrap.wrapper for wrap in wraps_on(conv)], forward)
    return forward(x)


def _folded(conv: Any, norm: Any) -> tuple[Tensor, Tensor]:
    """Torch's ``fuse_conv_bn_weights`` detaches its results, and misses the groups of a transposed one."""
    weight, bias, gain, offset = conv.weight, conv.bias, norm.weight, norm.bias
    exact = torch.promote_types(weight.dtype, torch.float32)
    scale = torch.rsqrt(norm.running_var.to(exact) + norm.eps)
    if gain is not None:
        scale = scale * gain
    mean = norm.running_mean.to(exact)
    shift = (-mean if bias is None else bias - mean) * scale
    if offset is not None:
        shift = shift + offset
    taps = (1,) * len(conv.kernel_size)
    if conv.transposed:  # (in, out / groups, ...)
        grouped = weight.unflatten(0, (conv.groups, -1)) * scale.view(conv.groups, 1, -1, *taps)
        scaled = grouped.flatten(0, 1)
    else:
        scaled = weight * scale.view(-1, 1, *taps)
    return scaled.to(weight.dtype), shift.to(weight.dtype)
