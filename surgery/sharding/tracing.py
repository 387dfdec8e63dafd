"""Distributed tensors under ``torch.compile``.

The compiler runs the rules on fake shards, and records this rank's operations and collectives. Under
``dynamic=True`` sizes stay open, until they meet a rule that is not marked ``any_size``.

A graph keeps no ``Memory`` up to date. So it is not allowed to write to the sharded tensors that it is
given, and the views that it hands out find their memory again by the storage of their shards.
"""

from collections.abc import Callable
from typing import Any, cast
from weakref import ref

from torch import Tensor

from surgery._meta import dense_like
from surgery._symbols import numbers, simplified
from surgery._torch import PARAMETER_FLAG
from surgery._torch.compiler import coerce_plain_gradients, is_reading_bytecode, is_tracing, refuse_to_trace
from surgery._torch.higher_order import is_opaque
from surgery._torch.symbols import (
    fix_sizes_early,
    is_unguarded,
    mark_sizes,
    require,
    shorten_arithmetic,
    sizes_stay_open,
    takes_symbols,
)
from surgery._tree import map_operands, operands
from surgery.sharding.memory import Memory
from surgery.sharding.outline import Outline, with_numbers
from surgery.sharding.plan import ANY_SIZE, RULES
from surgery.sharding.replica import ReplicaView
from surgery.sharding.spec import OpenSpec, Spec
from surgery.sharding.subclass import DistributedTensor, PartialTensor, ShardedTensor, attach, new_tensor
from surgery.sharding.tensor import from_shard, full_tensor, local_shard, total_of


def flatten(x: Any) -> tuple[list[str], Outline | None]:
    """The compiler's guards call this twice for each distributed input of each call."""
    spec, memory = x.spec, x.memory
    if is_tracing() or type(spec) is OpenSpec:
        return _flatten_traced(x)
    outline = spec.outlines.get((memory.writes > 0, memory.is_copied)) or _outline(x)
    if type(x) is PartialTensor:
        return ["taken"], outline
    if not x.has_crossed:
        _memory_at(x.local, memory)
        x.has_crossed = True
    return ["local"], outline


def _flatten_traced(x: Any) -> tuple[list[str], Outline | None]:
    name = "taken" if type(x) is PartialTensor else "local"
    is_activation = name == "local" and PARAMETER_FLAG not in x.__dict__
    mark_sizes(x, getattr(x, name), x.spec.layout.dim if is_activation else None)
    if type(x.spec) is OpenSpec and is_reading_bytecode():
        return [name], None  # it asks about each intermediate result, whose sizes an outline might fix
    held: Any = x
    while isinstance(held, (ShardedTensor, PartialTensor)):
        held = taken(held) if isinstance(held, PartialTensor) else held.local
    with sizes_stay_open(held):
        return [name], _outline(x)


def _outline(x: DistributedTensor) -> Outline:
    state, known = (x.memory.writes > 0, x.memory.is_copied), x.spec.outlines
    if (outline := known.get(state)) is None:
        outline = known[state] = Outline.of(x.spec, *state)
    return cast(Outline, outline)


def unflatten(inner: dict[str, Tensor], outline: Outline | None, shape: Any, stride: Any) -> Tensor:
    """The compiler calls this for each distributed result of each call."""
    if outline is None:
        return inner["blank"].new_empty_strided(shape, stride)
    (held,) = inner.values()
    memory = Memory()
    memory.writes, memory.is_copied = outline.written, outline.is_copied
    if is_tracing():
        spec, memory.frozen = _traced_spec(outline, shape, stride, held, "local" in inner), True
    else:
        spec = outline.kept_spec(tuple(shape), tuple(stride), held.dtype, held.device)
    if "taken" in inner:
        pending = new_tensor(PartialTensor, spec, memory)
        pending.term, pending.total = None, held
        return pending
    if not memory.frozen and (earlier := _memory_at(held, memory)) is not memory:
        memory, earlier.unlinked = earlier, True
    tensor = attach(held, spec, memory)
    tensor.has_crossed = True
    return tensor


def _traced_spec(outline: Outline, shape: Any, stride: Any, held: Tensor, is_sharded: bool) -> Spec:
    shorten_arithmetic()
    coerce_plain_gradients(as_tangent)
    is_fixed = not takes_symbols() or is_unguarded([*shape, *held.shape])
    shape, stride, own = (numbers if is_fixed else simplified)((shape, stride, held.shape))
    spec = outline.spec(shape, stride, held.dtype, held.device)
    for size, planned in zip(own, spec.local_shape if is_sharded else shape):
        require(size == planned)
    return spec


def taken(x: PartialTensor) -> Tensor:
    """What a graph gets of a pending sum."""
    return x.total if x.term is None else total_of(x)


def as_tangent(grad: Tensor, outline: Any, kind: type | None = None) -> Tensor | None:
    """``grad`` as the compiled backward pass expects it, or None if it expects a stranger's class."""
    if isinstance(outline, Outline):
        spec = outline.spec(grad.shape, dense_like(grad).stride(), grad.dtype, grad.device).dense
        return from_shard(local_shard(grad, spec.layout).clone(), spec)
    return full_tensor(grad) if isinstance(grad, DistributedTensor) and kind is Tensor else None


def _memory_at(local: Tensor, memory: Memory) -> Memory:
    """The one that has gone into a graph or come out of one with this storage. Or else ``memory``."""
    level = "memory"
    while type(local) is ShardedTensor:  # each level has one of its own
        local, level = local.local, f"outer {level}"
    notes = vars(local.untyped_storage())
    if level in notes and (earlier := notes[level]()) is not None:
        return cast(Memory, earlier)
    notes[level] = ref(memory)
    return memory


def prepared(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a call, with numbers in place of the symbols that its rule can't take."""
    shorten_arithmetic()
    if takes_symbols() and (RULES[func] in ANY_SIZE if func in RULES else not is_opaque(func)):
        return simplified(args), simplified(kwargs)
    return map_operands(_with_numbers, numbers(args), numbers(kwargs))


def _with_numbers(x: Tensor) -> Tensor:
    if isinstance(x, DistributedTensor):
        x.spec = with_numbers(x.spec)
        return x
    return x if all(type(size) is int for size in x.shape) else x.view(numbers(x.shape))


def traced(function: Callable[..., Any], func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``function`` as one node of the graph that the compiler has read from the model's code.

    It carries out the operation ``func``, if any.
    """
    fix_sizes_early()
    args, kwargs = prepared(func, args, kwargs)
    result = function(*args, **kwargs)
    if any(isinstance(x, ReplicaView) for x in operands((result,), {})):
        refuse_to_trace("this view of a sharded tensor needs a replica")
    return result
