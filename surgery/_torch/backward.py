"""What autograd knows of the backward pass that is running."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat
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


def renew_hooks(tensors: Sequence[Tensor]) -> None:
    """``swap_tensors``, which ``Module.to`` may use, leaves a tensor's hooks listed but not called."""
    list(map(setattr, tensors, repeat("_backward_hooks"), map(attrgetter("_backward_hooks"), tensors)))


def node_since(tensor: Tensor, first: int) -> Any:
    """The node that has made ``tensor`` or its base, if its number is ``first`` or later."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    return node if node is not None and node._sequence_nr() >= first else None


def is_observed(tensor: Tensor) -> bool:
    """Whether anything would see the gradient of a tensor that is no leaf."""
    return bool(tensor._backward_hooks) or tensor.retains_grad


def is_unshared(grad: Any) -> bool:
    """Whether no other node is given this gradient or a view of it, as both operands of a sum are.

    The running node and Python refer to it, and it and Python to its base and its storage.
    """
    is_plain = type(grad) is Tensor
    if not is_plain or grad._use_count() > 2:
        return False
    base, storage = grad._base, grad.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata)
    return bool(users <= 2 if base is None else users <= 3 and base._use_count() <= 2)


def persistent_buffers(modules: Iterable[torch.nn.Module]) -> list[Tensor]:
    """The modules' own."""
    return [
        buffer
        for module in filter(attrgetter("_buffers"), modules)
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    ]
