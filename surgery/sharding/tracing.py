"""Sharded tensors under ``torch.compile``.

The compiler runs the rules on fake shards, and records this rank's operations and collectives. Layouts
are worked out from real numbers, so a graph serves one shape.

A graph keeps no ``Memory`` up to date. So it is not allowed to write to the sharded tensors that it is
given, and the views that it hands out find their memory again by the storage of their shards.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor

from surgery._meta import Geometry, numbers
from surgery._torch import storage_id
from surgery._torch.compiler import (
    coerce_plain_gradients,
    is_tracing,
    mark_static,
    refuse_to_trace,
)
from surgery._tree import map_operands, operands
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout
from surgery.sharding.memory import Memory
from surgery.sharding.replica import ReplicaView
from surgery.sharding.spec import Spec
from surgery.sharding.subclass import DistributedTensor, ShardedTensor, attach
from surgery.sharding.tensor import distribute, full_tensor

# The memory of the tensors that have gone into a graph or come out of one, by the storage of their shards.
_crossed: "WeakValueDictionary[int, Memory]" = WeakValueDictionary()


@dataclass(frozen=True)
class Outline:
    """A sharded tensor without its local shard and its shape. The compiler keeps it, and compares it.

    A spec would keep the model alive.
    """

    layout: Layout
    offset: int
    context: "ref[Context]"
    written: bool
    stepped: bool

    def __deepcopy__(self, memo: Any) -> "Outline":
        return self


def flatten(x: ShardedTensor) -> tuple[list[str], Outline]:
    mark_static(x)
    mark_static(x.local)
    if not is_tracing():
        _crossed[storage_id(x.local)] = x.memory
    spec = x.spec
    return ["local"], Outline(
        spec.layout, spec.geometry.offset, ref(spec.context), x.memory.writes > 0, spec.stepped
    )


def unflatten(inner: dict[str, Tensor], outline: Outline | None, shape: Any, stride: Any) -> Tensor:
    if outline is None:
        return inner["blank"].new_empty_strided(shape, stride)
    local, context = inner["local"], outline.context() or Context()
    geometry = Geometry(torch.Size(numbers(shape)), tuple(numbers(stride)), outline.offset, local.dtype)
    memory = Memory()
    memory.writes, memory.frozen = int(outline.written), is_tracing()
    if is_tracing():
        coerce_plain_gradients(as_tangent)
    elif (earlier := _crossed.setdefault(storage_id(local), memory)) is not memory:
        memory, earlier.unlinked = earlier, True
    return attach(
        local, Spec.of(geometry, local.device, outline.layout, context, stepped=outline.stepped), memory
    )


def as_tangent(grad: Tensor, outline: Any, kind: type | None = None) -> Tensor | None:
    """``grad`` as the compiled backward pass expects it, or None if it expects a stranger's class."""
    if isinstance(outline, Outline):
        return distribute(grad, outline.layout, outline.context() or Context())
    return full_tensor(grad) if isinstance(grad, DistributedTensor) and kind is Tensor else None


def fixed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a call, with numbers in place of the compiler's symbols."""

    def static(x: Tensor) -> Tensor:
        return x if all(type(size) is int for size in x.shape) else x.view(numbers(x.shape))

    return map_operands(static, numbers(args), numbers(kwargs))


def traced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``function`` as one node of the graph that the compiler has read from the model's code."""
    args, kwargs = fixed(args, kwargs)
    result = function(*args, **kwargs)
    if any(isinstance(x, ReplicaView) for x in operands((result,), {})):
        refuse_to_trace("this view of a sharded tensor needs a replica")
    return result
