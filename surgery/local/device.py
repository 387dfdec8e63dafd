"""How the kernels of each kind of device behave."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from surgery._torch.compiler import is_tracing
from surgery.comm.simulation import simulation

_UNFOLDED_UP_TO = 20480


def block_bytes(device: torch.device) -> int:
    """The default size of a convolution's blocks.

    On the host it is small enough that the allocator reuses its pages. An accelerator needs large kernels.
    A simulated device is an accelerator.
    """
    return 16 << 20 if device.type == "cpu" and not simulation() else 1 << 30


def gives_contiguous_results(device: torch.device) -> bool:
    """Whether its kernels ignore the strides of their inputs, which torch's own pass on to the result."""
    return device.type == "npu"


def differentiates_composites(device: torch.device) -> bool:
    """Whether functions such as ``matmul`` have their own backward operators there, with no rule."""
    return device.type == "npu"


def has_fused_statistics(x: Tensor) -> bool:
    """Whether ``batch_norm_update_stats`` serves. On a CPU it loses precision unless ``x`` is contiguous."""
    return type(x) is Tensor and (x.is_cuda or (x.is_cpu and x.is_contiguous())) and not is_tracing()


def without_unfolding(convolve: Callable[..., Tensor], shape: Sequence[int]) -> Callable[..., Tensor]:
    """``convolve`` for inputs of ``shape``, kept from the CPU kernel that copies its input once for each tap.

    torch picks that kernel for a video with few channels, frames and rows, however wide it is.
    """

    def call(x: Tensor, weight: Tensor, *args: Any) -> Tensor:
        if (
            x.is_cpu
            and x.dtype == weight.dtype == torch.float32
            and torch.backends.mkldnn.is_available()
            and torch.backends.mkldnn.enabled
            and not torch.is_autocast_enabled("cpu")
            and not torch.is_grad_enabled()
            and not simulation()
            and not is_tracing()
        ):
            return convolve(x.to_mkldnn(), weight, *args).to_dense()
        return convolve(x, weight, *args)

    return (
        call if len(shape) == 5 and math.prod(shape[:4]) <= _UNFOLDED_UP_TO < math.prod(shape) else convolve
    )
