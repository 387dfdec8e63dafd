"""Calling a method with a copy in place of an argument: a sharded one for a plain one, or the reverse."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from surgery._meta import Geometry
from surgery._snapshot import Snapshot
from surgery._torch import storage_id, without_any_torch_function, without_dispatch_modes, write_count
from surgery._torch.compiler import uncompiled
from surgery._tree import find, replace
from surgery.comm.group import Group
from surgery.sharding.foreign import keeping_class, without_class
from surgery.sharding.region import gathered, is_weight, plain_tensors, region
from surgery.sharding.subclass import DistributedTensor, Proxy
from surgery.sharding.tensor import full_tensor

Pairs = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Unsharded:
    """A method wrapper that gives the method plain tensors, and keeps its layers from sharding."""

    axis: str

    @uncompiled
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with region(self.axis, Group.alone()), plain_tensors():
            return call_with_plain_tensors(method, args, kwargs)


def call_with_plain_tensors(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gather the arguments. Lists and dicts stay the same objects: they may be caches that get updated."""
    pairs: Pairs = []

    def gather(tensor: Tensor) -> Tensor:
        if is_weight(tensor):
            return tensor
        pairs.append((tensor, keeping_class(lambda x: full_tensor(x).clone(), tensor)))
        return pairs[-1][1]

    args, kwargs = replace(DistributedTensor, gather, (args, dict(kwargs)), in_place=True)
    return call_with_stand_ins(method, args, kwargs, pairs)


def call_with_stand_ins(
    method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], pairs: Pairs, owner: Any = None
) -> Any:
    """Call a method of ``owner`` with copies of some arguments, and pass its writes on to the originals."""
    args = tuple(_stand_in(value, pairs) for value in args)
    kwargs = {name: _stand_in(value, pairs) for name, value in kwargs.items()}
    counts = [] if torch.compiler.is_compiling() else [_writes(original) for original, _ in pairs]
    result = method(*args, **kwargs)
    for (original, copy), count in zip(pairs, counts):
        others = [x for x, _ in pairs if x is not original]
        if _has_missed_a_write(original, copy, count, (args, kwargs, others), owner):
            raise RuntimeError(
                f"an input of shape {tuple(original.shape)} was modified in place while another tensor of "
                "the call shared its memory, but a pass gives the module a copy. Pass a clone() of the input"
            )
    for original, copy in pairs:
        pass_writes_on(original, copy)
    return result


def pass_writes_on(original: Tensor, copy: Tensor) -> None:
    if copy is not original and _writes(copy) != 0:
        without_class(original).copy_(gathered(without_class(copy)))


def _stand_in(value: Any, pairs: Pairs) -> Any:
    for original, copy in pairs:
        if value is original:
            return copy
    return value


def _writes(tensor: Tensor) -> int | None:
    if isinstance(tensor, DistributedTensor):
        return tensor.memory.writes
    with without_any_torch_function():
        return write_count(tensor)


def _has_missed_a_write(original: Tensor, copy: Tensor, count: int | None, inputs: Any, owner: Any) -> bool:
    """Whether the copy and an alias of the original have come apart, which on one device they can't."""
    if isinstance(copy, DistributedTensor) and copy.memory.borrowed:
        return False
    if _writes(copy):
        return _overlaps_any(original, Snapshot((inputs, owner)).tensors)
    if _writes(original) == count and not (
        None in (count, _writes(copy)) and _overlaps_any(original, find(Tensor, inputs))
    ):
        return False
    with torch.no_grad():  # all views of an allocation share one count, and inference tensors have none
        a, b = (full_tensor(without_class(x)) for x in (original, copy))
        return not a.isclose(b, 0, 0, equal_nan=True).all()


def _overlaps_any(tensor: Tensor, others: Iterable[Tensor]) -> bool:
    with without_any_torch_function():
        memory = memory_of(tensor)
        sharing = (x for x in others if memory is not None and memory_of(x) == memory)
        return any(_overlap(Geometry.of(tensor), Geometry.of(x)) for x in sharing)


def memory_of(x: Tensor) -> object:
    """Equal for the views of one allocation. None if that can't be told."""
    if isinstance(x, DistributedTensor):
        return x.memory
    return None if isinstance(x, Proxy) or x.layout is not torch.strided or x.is_nested else storage_id(x)


@lru_cache(maxsize=256)
def _overlap(a: Geometry, b: Geometry) -> bool:
    if a.dtype.itemsize != b.dtype.itemsize:
        return True
    with without_dispatch_modes():
        marks = torch.zeros(max(a.extent, b.extent), dtype=torch.bool, device="cpu")
        marks.as_strided(a.shape, a.stride, a.offset).fill_(True)
        return bool(marks.as_strided(b.shape, b.stride, b.offset).any())
