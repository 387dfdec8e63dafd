"""What autograd knows of the backward pass that is running."""

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

#: Whether it adds to the ``.grad`` of every leaf, unlike ``autograd.grad`` and ``backward(inputs=...)``.
fills_all_leaves = torch.autograd._is_checkpoint_valid

#: Casts, views and shifts. Their backward is linear, and reads no tensor.
SIMPLE_NODES = frozenset(
    f"{name}Backward0"
    for name in ("ToCopy", "T", "Transpose", "Permute", "View", "Unsqueeze", "Expand", "Add", "Alias")
)


def leaf_beneath(node: Any) -> Tensor | None:
    """The one tensor with a gradient that went into ``node``, if there is just one and it is a leaf."""
    first, *others = (each for each, _ in node.next_functions if each is not None)
    return None if others else getattr(first, "variable", None)


def gradient_hooks(tensors: Sequence[Tensor]) -> Iterable[Any]:
    """All that would see the gradients of these tensors, before or after they are accumulated."""
    tables = map(attrgetter("_backward_hooks", "_post_accumulate_grad_hooks"), tensors)
    return chain.from_iterable(map(dict.values, filter(None, chain.from_iterable(tables))))


def is_observed(tensor: Tensor) -> bool:
    """Whether anything would see the gradient of a tensor that is no leaf."""
    return bool(tensor._backward_hooks) or tensor.retains_grad


def persistent_buffers(modules: Iterable[torch.nn.Module]) -> list[Tensor]:
    """The modules' own."""
    return [
        buffer
        for module in filter(attrgetter("_buffers"), modules)
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    ]
