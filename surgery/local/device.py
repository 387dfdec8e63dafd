"""How the kernels of each kind of device behave."""

import math
import platform
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from surgery._torch.compiler import is_tracing
from surgery.comm.functional import is_in_graph
from surgery.comm.simulation import simulation

_UNFOLDED_UP_TO = 20480


def block_bytes(device: torch.device) -> int:
    """The default size of a convolution's blocks.

    On the host it is small enough that the allocator reuses its pages. An accelerator needs large kernels.
    A simulated device is an accelerator.
    """
    return 16 << 20 if device.type == "cpu" and not simulation() else 1 << 30


def gains_from_sweeps(device: torch.device) -> bool:
    """Whether cheap steps are faster in blocks that stay cached. An accelerator needs large kernels."""
    return device.type == "cpu"


def cached_bytes(device: torch.device) -> int:
    """The size of such a block."""
    return (512 << 10) * torch.get_num_threads()


def kept_bytes(device: torch.device) -> int:
    """The default budget for transformed weights.

    An accelerator is short of memory and quick to transform, and would have to be waited for to check them.
    """
    return 2 << 30 if device.type == "cpu" else 0


def least_large_work(device: torch.device) -> int:
    """The multiplications from which a convolution's algorithm matters more than the Python around it."""
    return 1 << (26 if device.type == "cpu" else 32)


def overlap_share(device: torch.device) -> float:
    """Halos travel during a convolution if at most this share of its outputs reads one.

    Those are computed twice, the second time by a thin and inefficient kernel. The host waits little anyway.
    """
    return 1 / 256 if device.type == "cpu" and not simulation() else 1 / 64


def multiplies_exactly(device: torch.device) -> bool:
    """Whether a matrix product in float32 keeps all its bits, which autocast, TF32 and HF32 do not."""
    if torch.is_autocast_enabled(device.type):
        return False
    if device.type == "npu":
        return not torch.get_device_module("npu").matmul.allow_hf32
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")


def describe_device(device: torch.device) -> str:
    """What timings on it depend on."""
    if device.type == "cpu":
        name = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} x {torch.get_num_threads()}"
    else:
        name = torch.get_device_module(device.type).get_device_name(device)
    return f"{name}, torch {torch.__version__}"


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
            and not is_in_graph()
        ):
            return convolve(x.to_mkldnn(), weight, *args).to_dense()
        return convolve(x, weight, *args)

    return (
        call if len(shape) == 5 and math.prod(shape[:4]) <= _UNFOLDED_UP_TO < math.prod(shape) else convolve
    )
