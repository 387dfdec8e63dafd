"""Running a convolution layer with other weights than its own."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

_TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


def convolve(conv: Any, weight: Tensor, bias: Tensor | None, x: Tensor) -> Any:
    """Unlike ``torch.func.functional_call`` it leaves the layer alone, which other threads may be using."""
    if not conv.transposed:
        return conv._conv_forward(x, weight, bias)
    settings = conv.stride, conv.padding, conv.output_padding, conv.groups, conv.dilation
    return _TRANSPOSED[len(conv.kernel_size)](x, weight, bias, *settings)
