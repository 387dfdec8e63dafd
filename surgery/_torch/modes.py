"""What a dispatch mode that stands in for the kernels needs to know of torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import BaseTorchDispatchMode, _disable_current_modes

#: The product of each expert's tokens with its weights.
GROUPED_MM = torch.ops.aten._grouped_mm.default


@cache
def has_cpu_kernel(op: OpOverload) -> bool:
    """Some composite operators have one too, such as ``silu_backward``, and are then not decomposed."""
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU))


@contextmanager
def keeping_dispatch_flags() -> Iterator[None]:
    """Put back the flags that say whether a mode is on. Threads whose modes overlap can leave them set."""
    with BaseTorchDispatchMode(), _disable_current_modes():
        yield
