"""The plain copies that a call hands out in place of its own tensors, and what they must not lose by that."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor

from surgery._meta import Geometry
from surgery.comm.redistribute import tracks_grad
from surgery.sharding.memory import Memory
from surgery.sharding.replica import may_overlap
from surgery.sharding.subclass import DistributedTensor, ShardedTensor
from surgery.sharding.tensor import full_tensor

#: Copies of tensors that had one allocation, each with its place in that.
Aliases = list[tuple[Geometry, Tensor]]

OUTSIDE_THE_GRAPH = (
    "a tensor that a call returned or stored is a copy, which the model's later layers did not use. So its "
    "hooks and retain_grad() would miss their part of the gradient."
)


class Copies:
    """Those of one call."""

    def __init__(self) -> None:
        self._by_memory: WeakKeyDictionary[Memory, Aliases] = WeakKeyDictionary()
        self._shared: list[Aliases] = []
        self._kept: WeakSet[Memory] = WeakSet()
        self._links: list[tuple[_Link, Tensor]] = []

    def make(self, x: DistributedTensor, gather: Callable[[Tensor], Tensor]) -> Tensor:
        link = _Link(x) if tracks_grad(x) and not x.is_leaf else None
        copy = gather(x if link is None else _Tap.apply(x, link))
        if type(copy) is Tensor:
            aliases = self._by_memory.setdefault(x.memory, [])
            aliases.append((Geometry.of(x), copy))
            self._shared += [aliases] * (len(aliases) == 2)
        elif isinstance(copy, ShardedTensor) and copy.memory is x.memory:  # it was left in its shards
            x.memory.unlinked |= x.memory in self._kept
            self._kept.add(x.memory)
        if link and type(copy) in (Tensor, ShardedTensor) and copy.requires_grad:
            self._links.append((link, copy))
        return copy

    def has_kept(self, x: DistributedTensor) -> bool:
        """Whether a tensor with the same memory was handed out in its shards."""
        return x.memory in self._kept

    def finish(self) -> dict[int, Tensor]:
        """By id, what to put in place of some copies, so that they share memory as the originals do."""
        views: dict[int, Tensor] = {}
        for aliases in self._shared:
            views |= {id(copy): view for (_, copy), view in zip(aliases, in_one_memory(aliases))}
        for link, copy in self._links:
            link.lead_to(views.get(id(copy), copy))
        for held in self._by_memory, self._shared, self._links:  # a caller's closures may keep this object
            held.clear()
        return views


def in_one_memory(aliases: Aliases) -> Sequence[Tensor]:
    """The copies as views of one allocation. That is one of them, if it can be the base of the others."""
    geometries, copies = zip(*aliases)
    if len({(x.dtype, x.device) for x in copies}) > 1:
        return copies
    start = min(each.offset for each in geometries)
    size, is_tracked = max(each.extent for each in geometries) - start, any(x.requires_grad for x in copies)
    for place, base in aliases:
        is_whole = base.numel() == size and base.stride() == place.stride and not may_overlap(base)
        if is_whole and base.requires_grad == is_tracked:
            return [x if x is base else _view_of(base, each, x, start) for each, x in aliases]
    memory = copies[0].new_zeros(size)
    # The gradient goes to the last write, so that must be one that has a gradient.
    for (_, stride, offset, _), copy in sorted(aliases, key=lambda x: (x[1].requires_grad, x[1].numel())):
        once = copy[tuple(slice(None if step else 1) for step in stride)]
        if may_overlap(window := memory.as_strided(once.shape, stride, offset - start)):
            memory = _overlaid(memory, Geometry.of(window), once)
        else:
            window.copy_(once)
    return [_view_of(memory, place, copy, start) for place, copy in aliases]


def _view_of(memory: Tensor, place: Geometry, copy: Tensor, start: int) -> Tensor:
    offset = int(memory.storage_offset()) + place.offset - start
    return (memory if copy.requires_grad else memory.detach()).as_strided(place.shape, place.stride, offset)


def _overlaid(memory: Tensor, place: Geometry, values: Tensor) -> Tensor:
    """For windows that overlap. Each element is taken from one of them, or its gradient would count twice."""
    positions = torch.arange(len(memory), device=memory.device).as_strided(*place[:3]).flatten()
    numbers = torch.arange(len(positions), device=memory.device)
    sources = positions.new_full(memory.shape, -1).scatter_reduce_(0, positions, numbers, "amax")
    return torch.where(sources >= 0, values.flatten()[sources], memory)


class Watched:
    """Tells whether the user has asked to see the gradient of a tensor, which it does not keep alive."""

    def __init__(self, tensor: Tensor) -> None:
        handle = tensor.register_hook(lambda _: None)
        self.hooks, self.tensor = handle.hooks_dict_ref(), ref(tensor)
        handle.remove()

    @property
    def retains_grad(self) -> bool:
        return (tensor := self.tensor()) is not None and tensor.retains_grad


class _Link:
    """Between a distributed tensor and its copy, in the backward pass."""

    def __init__(self, original: Tensor) -> None:
        self.copy: Watched | None = None
        #: The part of the original's gradient that came through the copy.
        self.passed: Tensor | None = None
        self._total: Tensor | None = None
        self._is_retained = original.retains_grad
        original.register_hook(self._check)

    def lead_to(self, copy: Tensor) -> None:
        self.copy = Watched(copy)
        if self._is_retained:
            copy.retain_grad()

    def _is_watched(self) -> bool:
        """The region of another mesh axis may have made a copy of the copy."""
        if self.copy is None:
            return False
        owners = [getattr(hook, "__self__", None) for hook in (self.copy.hooks or {}).values()]
        is_hooked = any(not isinstance(owner, _Link) or owner._is_watched() for owner in owners)
        return is_hooked or (self.copy.retains_grad and not self._is_retained)

    @torch.utils.hooks.unserializable_hook
    def _check(self, grad: Tensor | None) -> None:
        passed, self.passed, copy = self.passed, None, self.copy
        if grad is None or copy is None:
            return
        if grad is not passed and self._is_watched():
            raise RuntimeError(f"{OUTSIDE_THE_GRAPH} Ask for it in a forward hook, or inside the model")
        if self._is_retained:  # so it is on every rank
            whole, tensor = full_tensor(grad), copy.tensor()
            self._total = whole.clone() if self._total is None else self._total + whole
            if tensor is not None:
                tensor.grad = self._total


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, link: _Link) -> Tensor:
        ctx.link = link
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.link.passed = grad
        return grad, None
