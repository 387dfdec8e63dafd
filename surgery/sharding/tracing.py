"""Sharded tensors under ``torch.compile``.

The compiler runs the rules on fake shards, and records this rank's operations and collectives. Layouts
are worked out from real numbers, so a graph serves one shape.

A graph keeps no ``Memory`` up to date. So it is not allowed to write to the sharded tensors that it is
given, and the views that it hands out find their memory again by the storage of their shards.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from surgery._meta import Geometry, dense_like, numbers
from surgery._torch import storage_id
from surgery._torch.compiler import (
    coerce_plain_gradients,
    is_tracing,
    mark_static,
    refuse_to_trace,
)
from surgery._tree import map_operands, operands
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout, Partial
from surgery.sharding.memory import Memory
from surgery.sharding.replica import ReplicaView
from surgery.sharding.spec import Inner, Spec
from surgery.sharding.subclass import DistributedTensor, PartialTensor, ShardedTensor, attach, new_tensor
from surgery.sharding.tensor import full_tensor, local_shard, total_of, wrap

# The memory of the tensors that have gone into a graph or come out of one, by the storage of their shards.
_crossed: "WeakValueDictionary[tuple[int, int], Memory]" = WeakValueDictionary()
_outlines: "WeakKeyDictionary[Spec, tuple[Outline, Outline]]" = WeakKeyDictionary()


class Outline(NamedTuple):
    """A distributed tensor without its values and its shape. The compiler keeps it, and compares it.

    A spec would keep the model alive, so contexts are given by their ids.
    """

    placement: Layout | Partial
    offset: int
    context: int
    inner: tuple[Any, ...]
    stepped: bool
    written: bool

    def __deepcopy__(self, memo: Any) -> "Outline":
        return self


def flatten(x: ShardedTensor | PartialTensor) -> tuple[list[str], Outline]:
    """The compiler's guards call this for each distributed input of each call."""
    spec, memory = x.spec, x.memory
    name = "local" if type(x) is ShardedTensor else "taken"
    if is_tracing():
        mark_static(x)
        mark_static(getattr(x, name))
    elif name == "local" and not x.is_weight:
        _crossed[_storage_of(x.local)] = memory
    if (outlines := _outlines.get(spec)) is None:
        fields = spec.placement, spec.geometry.offset, id(spec.context), _by_id(spec.inner), spec.stepped
        outlines = _outlines[spec] = Outline(*fields, False), Outline(*fields, True)
    return [name], outlines[memory.writes > 0]


def unflatten(inner: dict[str, Tensor], outline: Outline | None, shape: Any, stride: Any) -> Tensor:
    if outline is None:
        return inner["blank"].new_empty_strided(shape, stride)
    (held,) = inner.values()
    geometry = Geometry(torch.Size(numbers(shape)), tuple(numbers(stride)), outline.offset, held.dtype)
    placed = outline.placement, _context(outline.context), _with_contexts(outline.inner), outline.stepped
    spec, memory = Spec.of(geometry, held.device, *placed), Memory()
    memory.writes, memory.frozen = int(outline.written), is_tracing()
    if not spec.is_sharded:
        pending = new_tensor(PartialTensor, spec, memory)
        pending.term, pending.total = None, held
        return pending
    if is_tracing():
        coerce_plain_gradients(as_tangent)
    elif (earlier := _crossed.setdefault(_storage_of(held), memory)) is not memory:
        memory, earlier.unlinked = earlier, True
    return attach(held, spec, memory)


def taken(x: PartialTensor) -> Tensor:
    """What a graph gets of a pending sum."""
    return x.total if x.term is None else total_of(x)


def as_tangent(grad: Tensor, outline: Any, kind: type | None = None) -> Tensor | None:
    """``grad`` as the compiled backward pass expects it, or None if it expects a stranger's class."""
    if isinstance(outline, Outline):
        assert isinstance(outline.placement, Layout)
        local = local_shard(grad, outline.placement).clone()
        return wrap(
            local,
            outline.placement,
            dense_like(grad),
            _context(outline.context),
            _with_contexts(outline.inner),
        )
    return full_tensor(grad) if isinstance(grad, DistributedTensor) and kind is Tensor else None


def _storage_of(x: Tensor) -> tuple[int, int]:
    """That of the innermost shard, and how deep that lies. Each level has a memory of its own."""
    depth = 0
    while type(x) is ShardedTensor:
        x, depth = x.local, depth + 1
    return storage_id(x), depth


def _context(number: int) -> Context:
    return Context.by_id.get(number) or Context()


def _by_id(inner: tuple[Inner, ...]) -> tuple[Any, ...]:
    return tuple([(layout, id(context), _by_id(beneath)) for layout, context, beneath in inner])


def _with_contexts(inner: tuple[Any, ...]) -> tuple[Inner, ...]:
    return tuple(
        [Inner(layout, _context(number), _with_contexts(beneath)) for layout, number, beneath in inner]
    )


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
