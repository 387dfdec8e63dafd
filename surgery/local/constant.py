"""Small tensors that a plan computes on the host."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from surgery._torch import without_dispatch_modes
from surgery._torch.compiler import is_tracing


@dataclass(frozen=True)
class Constant:
    """Making a tensor from a list waits for the device, so it is done once."""

    values: list[Any]
    _copies: dict[Any, Tensor] = field(default_factory=dict, compare=False, repr=False)

    def on(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        if is_tracing():  # the compiler can't use a tensor that was made outside its trace
            return torch.tensor(self.values, dtype=dtype, device=device)
        if (device, dtype) not in self._copies:
            with without_dispatch_modes(), torch.inference_mode(False):
                self._copies[device, dtype] = torch.tensor(self.values, dtype=dtype, device=device)
        return self._copies[device, dtype]
