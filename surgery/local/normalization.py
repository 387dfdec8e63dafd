"""The two halves of a norm, each one fused kernel that computes in float32 whatever the input's precision.

Tensors are (batch, channels, ...), and statistics have one entry for each channel.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._torch import suggest_memory_format
from surgery._torch.compiler import is_tracing
from surgery.comm.collectives import widened
from surgery.comm.redistribute import tracks_grad
from surgery.local.blocks import slices
from surgery.local.device import cached_bytes, has_fused_statistics
from surgery.local.sweep import cached_blocks


def channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The biased variance and the mean."""
    is_plain = type(x) is Tensor and x.is_cpu and not tracks_grad(x) and not is_tracing()
    if is_plain and x.stride(1) == 1 < x.size(1) and x.nbytes > cached_bytes(x.device):
        return _moments_in_blocks(x)
    if not has_fused_statistics(x):
        return torch.var_mean(widened(x), [0, *range(2, x.ndim)], correction=0)
    moments: tuple[Tensor, Tensor] = _Moments.apply(x) if tracks_grad(x) else _fused_moments(x)
    return moments


def channel_affine(x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    """``(x - mean) * scale + shift``, in the dtype of ``x``."""
    if type(x) is not Tensor and not _has_whole_channels(x, mean, scale, shift):  # or it is traced
        per_channel = (-1, *[1] * (x.ndim - 2))
        out = (x - mean.view(per_channel)) * scale.view(per_channel)
        return (out if shift is None else out + shift.view(per_channel)).to(x.dtype)
    if tracks_grad(mean):  # the kernel gives its mean no gradient, so that goes through a shift of zero
        through = (mean.detach() - mean) * scale
        mean, shift = mean.detach(), through if shift is None else through + shift
    shift = None if shift is None else shift.to(scale.dtype).contiguous()
    half = torch.full_like(mean, 0.5)  # with this variance and eps, it divides by exactly 1
    return normalized(x, mean.contiguous(), half, scale.contiguous(), shift, eps=0.5)


def normalized(x: Tensor, mean: Tensor, var: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    """``F.batch_norm`` with the given statistics.

    Its backward on a CPU is wrong for a tensor that is channels-last but for the stride of a dim of size 1.
    """
    if not (torch.is_grad_enabled() and type(x) is Tensor and x.is_cpu):
        return F.batch_norm(x, mean, var, weight, bias, eps=eps)
    out = F.batch_norm(_in_a_clear_format(x), mean, var, weight, bias, eps=eps)
    if out.requires_grad:
        out.register_hook(_in_a_clear_format)
    return out


def _has_whole_channels(x: Tensor, *statistics: Tensor | None) -> bool:
    """Whether ``x`` is sharded again, but only in space."""
    dims = [layout.dim for layout in getattr(x, "placements", ())]
    return min(dims, default=0) > 1 and all(each is None or type(each) is Tensor for each in statistics)


def _in_a_clear_format(x: Tensor) -> Tensor:
    return x if x is None or x.is_contiguous() else x.contiguous(memory_format=suggest_memory_format(x))


def _moments_in_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    """For channels-last, whose sums are vectorised where ``var_mean`` is not."""
    dims = [0, *range(2, x.ndim)]
    mean = x.mean(dims, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    squares = [(x[slices(block)] - mean).square_().sum(dims) for block in cached_blocks(x, dims)]
    return torch.stack(squares).sum(0) / (x.numel() // x.size(1)), mean.flatten()


def _fused_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    # On a CPU, the statistics get the dtype of the running ones.
    running = [x.new_empty(x.size(1), dtype=torch.float32) if x.element_size() < 4 else None for _ in "mv"]
    mean, var = torch.batch_norm_update_stats(x, running[0], running[1], 0.0)
    return var, mean


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        var, mean = _fused_moments(x)
        ctx.save_for_backward(x, mean)
        return var, mean

    @staticmethod
    def backward(ctx: Any, var_grad: Tensor, mean_grad: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        count = x.numel() // x.size(1)
        return channel_affine(x, mean, var_grad * (2 / count), mean_grad / count)
