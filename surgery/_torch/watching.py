"""Noticing what torch does not announce."""

import torch
from torch import Tensor


def assert_without_waiting(condition: Tensor, message: str) -> None:
    """It raises at once on the CPU. An accelerator reports it when it gets there."""
    torch._assert_async(condition, message)


def is_in_autograd_function() -> bool:
    """Unlike ``no_grad``, the ``forward`` of one also turns off forward-mode AD."""
    return not (
        torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )
