"""Steps that several rules share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from surgery._torch import without_dispatch_modes
from surgery._torch.compiler import is_tracing
from surgery.local.idle import on_shard
from surgery.sharding.layout import Layout
from surgery.sharding.plan import Input, Operand, Sharded

Kernel = Callable[..., Tensor]

# A lazy view has a Python object for each position along each dim.
_LONGEST_LAZY = 8192


def largest(operands: Iterable[Any]) -> Sharded | None:
    """The sharded operand that would cost most to move, among those of the outermost level."""
    sharded = (x for x in operands if isinstance(x, Sharded))
    return max(sharded, key=lambda x: (x.group.level, x.group.size, x.numel()), default=None)


def may_be_lazy(x: Sharded, result: Tensor) -> bool:
    is_innermost = x.spec.context.defers and not x.group.level and not is_tracing()
    return is_innermost and not x.tracked and max(result.shape) <= _LONGEST_LAZY


def autocast_dtype(function: Callable[[Tensor], Tensor], x: Operand) -> torch.dtype:
    """The dtype of ``function(x)``, if only autocast can change it. It must accept a single element."""
    if x.device.type == "meta" or not torch.is_autocast_enabled(x.device.type):
        return x.dtype
    with without_dispatch_modes():
        return function(torch.zeros([1] * x.ndim, dtype=x.dtype, device=x.device)).dtype


def broadcast_shard(x: Operand, layout: Layout, ndim: int) -> Input:
    """The part of ``x`` that broadcasts against this rank's shard of an ``ndim``-dim result."""
    dim = layout.dim - (ndim - x.ndim)
    if dim < 0 or x.size(dim) != layout.size:
        return x.replicate(layout.group)
    return x.shard(layout.at(dim))


def replicas(layout: Layout, *weights: Operand | None) -> list[Input | None]:
    return [weight and weight.replicate(layout.group) for weight in weights]


def unless_idle(kernel: Kernel, layout: Layout, length: int = 1) -> Kernel:
    """``kernel``, whose first input is a shard under ``layout``. An idle rank runs it on ``length`` zeros."""
    if layout.length:
        return kernel
    return lambda local, *rest: on_shard(lambda zeros: kernel(zeros, *rest), local, layout.dim, length)


def per_dim(value: Any, count: int) -> list[Any]:
    """A size option such as ``stride`` with one entry for each of ``count`` dims."""
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * count if len(values) == 1 else values


def as_parts(dtype: torch.dtype) -> Callable[..., list[Tensor]]:
    """The kernel of a lazy result, which only collects its operands' parts."""
    return lambda *operands: [x if x.dtype is dtype else x.to(dtype) for parts in operands for x in parts]
