"""Kernels on a rank whose shard is empty, which many of them refuse."""

from collections.abc import Callable

import torch
from torch import Tensor


def nonempty(local: Tensor, dim: int, length: int = 1) -> Tensor:
    """``local``, or zeros in place of an empty one."""
    if local.size(dim):
        return local
    zeros = local.new_zeros((*local.shape[:dim], length, *local.shape[dim + 1 :]))
    return torch.cat([local, zeros], dim)


def on_shard(function: Callable[[Tensor], Tensor], local: Tensor, dim: int, length: int = 1) -> Tensor:
    """Apply ``function`` to a local shard that may be empty along ``dim``.

    An idle rank runs it on zeros and keeps nothing. That gives it the right dtype and shape, and the
    same autograd graph as the others, whose collectives it must join in the backward pass.
    """
    if local.size(dim):
        return function(local)
    return function(nonempty(local, dim, length)).narrow(dim, 0, 0)
