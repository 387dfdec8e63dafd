"""Watching every operation of a dry run: what it reads, writes and costs, and its use of RNG."""

from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from surgery._torch import (
    OpOverload,
    TorchDispatchMode,
    decompose,
    is_composite,
    named_arguments,
    storage_id,
    written_tensors,
)
from surgery._torch.subclasses import is_foreign_wrapper
from surgery._tree import operands
from surgery.sharding.subclass import DistributedTensor
from surgery.tiling.phantom import NotParallel, Origin, Phantom, imagine

# How far these advance a generator depends on shapes alone.
_REPEATABLE_RANDOM_OPS = ("rand", "normal", "uniform", "bernoulli", "exponential", "native_dropout")


@dataclass
class Observed:
    """What one per-tile call has done so far."""

    index: int
    #: The storages of its arguments.
    inputs: set[int]
    #: Elements computed, the measure of its cost.
    cost: int = 0
    reads: set[Origin] = field(default_factory=set)
    random_ops: list[tuple[OpOverload, tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    #: Its phantom allocations that are still alive.
    allocations: WeakSet[Origin] = field(default_factory=WeakSet)
    #: Storages that it built from no input, such as masks and cast weights. They hold real values.
    constants: set[int] = field(default_factory=set)


class Tracer(TorchDispatchMode):
    """Gives phantoms for operations on phantoms or on a per-tile call's inputs, and computes the others.

    Args:
        state: The tensors that exist beforehand. The method runs several times, so it may not write to them.
    """

    def __init__(self, state: list[Tensor]) -> None:
        super().__init__()
        self.call: Observed | None = None
        #: Whether the outer method has made random numbers in the shape of a phantom.
        self.skipped_random_op = False
        self._protected = {storage_id(tensor) for tensor in state}
        # Real tensors that a phantom was written into. Holding them keeps their ids from being reused.
        self._tainted: dict[int, tuple[Tensor, Origin]] = {}

    def origin_of(self, tensor: Tensor) -> Origin | None:
        """None for a tensor whose values are real."""
        if isinstance(tensor, Phantom):
            return tensor.origin
        return self._tainted.get(storage_id(tensor), (None, None))[1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_composite(func):
            with self:
                return decompose(func, args, kwargs)
        tensors, written = list(operands(args, kwargs)), written_tensors(func, args, kwargs)
        if any(isinstance(tensor, DistributedTensor) for tensor in tensors):
            raise NotParallel("it is given a sharded tensor inside a list or an object")
        if self.call is not None and "c10d" in func.namespace:
            raise NotParallel("a tile's call communicates, as FSDP does, so every rank has to make it")
        if wrappers := [type(tensor) for tensor in tensors if is_foreign_wrapper(type(tensor))]:
            return self._call_wrapper(wrappers[0], func, types, args, kwargs)
        if not all(map(self._may_write, written)):
            raise NotParallel(f"{func} writes in place to a tensor that outlives one tile")
        origins = [origin for tensor in tensors if (origin := self.origin_of(tensor))]

        if (call := self.call) is None:
            if not origins:
                return func(*args, **kwargs)
            self.skipped_random_op |= _uses_rng(func, args, kwargs)
            for origin in origins:
                origin.read = True
        elif _uses_rng(func, args, kwargs):
            call.random_ops.append((func, args, kwargs))
        elif not origins and call.inputs.isdisjoint(map(storage_id, tensors)):
            result = func(*args, **kwargs)
            if func is torch.ops.aten.lift_fresh.default or not func.is_view:
                call.constants.update(map(storage_id, operands((result,), {})))
            return result

        origin = self._origin_of_result(func, args, written, origins)
        result = imagine(func, args, kwargs, origin)
        if call is not None and not func.is_view:
            call.reads.update(read for read in origins if read.owner != call.index)
            call.cost += sum(tensor.numel() for tensor in operands((result,), {}))
        return result

    def _call_wrapper(self, cls: Any, func: Any, *call: Any) -> Any:
        """Follow what another library's tensor does with those that it holds, as a quantised weight does."""
        with self:
            result = cls.__torch_dispatch__(func, *call)
        is_wrapped = any(is_foreign_wrapper(type(tensor)) for tensor in operands((result,), {}))
        if result is NotImplemented or (is_wrapped and not func.is_view):
            raise NotParallel(f"{func} gives a {cls.__name__}, whose values only that class can reach")
        return result

    def _may_write(self, tensor: Tensor) -> bool:
        if self.call is None:
            return isinstance(tensor, Phantom) or storage_id(tensor) not in self._protected
        if (origin := self.origin_of(tensor)) is not None:
            return origin.owner == self.call.index
        return storage_id(tensor) in self.call.constants

    def _origin_of_result(
        self, op: OpOverload, args: Any, written: list[Tensor], read: list[Origin]
    ) -> Origin:
        if op.is_view:
            origin = self.origin_of(args[0]) or Origin()
            if self.call is not None and origin.owner != self.call.index:
                self.call.reads.add(origin)
            return origin
        origin = Origin(frozenset().union(*(source.calls for source in read)))
        if self.call is not None:
            origin.calls, origin.owner = frozenset([self.call.index]), self.call.index
            self.call.allocations.add(origin)
        for tensor in written:
            if (target := self.origin_of(tensor)) is None:
                self._tainted[storage_id(tensor)] = tensor, replace(origin)
            else:
                target.calls |= origin.calls
        return origin


def _uses_rng(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    arguments = named_arguments(op, args, kwargs)
    if arguments.get("dropout_p") == 0 or arguments.get("keep_prob") == 1:  # attention without dropout
        return False
    if not op.__name__.startswith(_REPEATABLE_RANDOM_OPS):
        raise NotParallel(f"{op} uses the RNG in a way that other ranks can't skip over")
    return True
