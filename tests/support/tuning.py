"""What the tests in the files named ``test_tuning.py`` share."""

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

ONE_DEVICE = ["fold_upsample", "fold_padding", "chunk"]


class Kernels(TorchDispatchMode):
    """The most elements that each convolution, pad and upsample kernel has read or written."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, nn.Parameter}:
            return NotImplemented
        out = func(*args, **(kwargs or {}))
        if any(word in func.__name__ for word in ("convolution.", "pad", "upsample")):
            self.sizes.append((args[0].numel(), out.numel()))
        return out
