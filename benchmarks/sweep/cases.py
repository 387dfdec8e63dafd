"""One call on one model, built alike in every process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Case:
    """``inputs`` gives the keyword arguments of ``method``, or else its only argument."""

    name: str
    model: Callable[[], nn.Module]
    inputs: Callable[[], Tensor | Mapping[str, Any]]
    method: str = "forward"

    def build(self) -> tuple[nn.Module, Callable[[], Tensor]]:
        """The model with seeded weights, and the call, which gives its main output."""
        torch.manual_seed(0)
        model = self.model().eval()
        with torch.no_grad():
            for weight in model.parameters():
                if weight.min() == weight.max():  # constant weights would hide errors
                    weight.add_(0.05 * torch.randn_like(weight))

        def call() -> Tensor:
            torch.manual_seed(1)
            inputs, method = self.inputs(), model if self.method == "forward" else getattr(model, self.method)
            return _main_tensor(method(inputs) if isinstance(inputs, Tensor) else method(**inputs))

        return model, call


@dataclass(frozen=True)
class Suite:
    """Each case runs under each of ``passes`` in turn."""

    title: str
    passes: Sequence[str]
    cases: list[Case] = field(default_factory=list)


def padding_mask(length: int, *kept: int) -> Tensor:
    return (torch.arange(length) < torch.tensor(kept)[:, None]).long()


def _main_tensor(out: Any) -> Tensor:
    while not isinstance(out, Tensor):
        out = out.parameters if hasattr(out, "mode") else out[0]  # a posterior, or a tuple of some kind
    return out
