"""Copies of a model that each get data of their own."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, ClassVar
from weakref import ref

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from surgery._digest import digest
from surgery._torch import backward_id, base_of, without_any_torch_function
from surgery._torch.backward import persistent_buffers, renew_hooks
from surgery._torch.bulk import distinct, modules_in, parameters_of
from surgery._torch.compiler import IdleInGraph, compiling_the_method
from surgery._tree import find
from surgery.comm import wire
from surgery.comm.collectives import broadcast
from surgery.comm.group import Group
from surgery.comm.lockstep import meet
from surgery.comm.weights import compare_parameters
from surgery.sharding.gradients.origins import Entry, reducer_of
from surgery.sharding.gradients.sums import innermost


@dataclass(eq=False)
class Replicas(IdleInGraph):
    """An edit, and a wrapper for the methods of ``model`` and its parts.

    ``group`` has one rank of each replica. A gradient may reach a weight without passing any result of the
    model, so each weight has a hook that brings the reducer in. Every call looks for weights that are new.
    """

    wrap_priority: ClassVar[int] = 2

    model: nn.Module
    group: Group
    #: Whether there are weights that have not been compared between the replicas.
    has_new: bool = True
    #: Whether the weights have been looked over since the latest backward pass.
    has_all_hooks: bool = False
    _is_in_call: bool = False
    _hooked: dict[int, tuple[Tensor, RemovableHandle]] = field(default_factory=dict)

    def apply(self) -> None:
        self._hook(parameters_of(modules_in([self.model])))

    def revert(self) -> None:
        self._hook([])

    @compiling_the_method()
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_call or backward_id() != -1 or (reducer := reducer_of(self.model)) is None:
            return method(*args, **kwargs)
        if is_tracked := torch.is_grad_enabled():
            self.apply()
            self.has_all_hooks = True
        if is_tracked or reducer.blocks:
            self.compare()
        self._is_in_call = True
        try:
            result = method(*args, **kwargs)
        finally:
            self._is_in_call = False
        # An activation checkpoint may run a backward pass of its own before any weight's hook has run.
        with without_any_torch_function():
            for node in {base_of(x).grad_fn for x in find(Tensor, result)} - {None} if is_tracked else ():
                node.register_prehook(Entry(ref(self.model)))
        return result

    def compare(self) -> None:
        if self.has_new:
            compare_parameters(self.model, reducer_of(self.model).groups.whole.ranks)
            self.has_new = False

    def share_buffers(self, buffers: list[Tensor]) -> None:
        """Give all replicas the first one's. Like a norm's own kernel, it does not count as a write."""
        forms = digest(repr([(x.shape, x.dtype) for x in buffers]).encode())
        meet(self.group.ranks, f"sharing buffers whose shapes have the checksum {forms:x}")
        by_device = defaultdict(list)
        for buffer in buffers:
            by_device[buffer.device].append(buffer.data)
        for same in by_device.values():
            same.sort(key=Tensor.element_size, reverse=True)  # so that each is aligned
            packed = broadcast(torch.cat(list(map(wire.as_bytes, same))), 0, self.group)
            for buffer, part in zip(same, packed.split([x.nbytes for x in same])) if self.group.rank else ():
                buffer.copy_(part.view(buffer.dtype).view(buffer.shape))

    def buffers(self, modules: list[nn.Module]) -> list[Tensor]:
        """What this rank holds of those that a checkpoint would have."""
        found = map(innermost, distinct(persistent_buffers(modules)).values())
        return [
            x
            for x in found
            if type(x) is Tensor and x.layout is torch.strided and x.numel() and all(x.stride())
        ]

    def _hook(self, weights: list[Tensor]) -> None:
        with without_any_torch_function():
            wanted = distinct(list(filter(attrgetter("requires_grad"), weights)))
            for key in self._hooked.keys() - wanted.keys():
                self._hooked.pop(key)[1].remove()
            renew_hooks(list(map(wanted.__getitem__, self._hooked)))
            for key in wanted.keys() - self._hooked.keys():
                handle = wanted[key].register_hook(Entry(ref(self.model)))
                self._hooked[key], self.has_new = (wanted[key], handle), True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hooked": [weight for weight, _ in self._hooked.values()]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of a weight has no hooks."""
        vars(self).update(state, _hooked={})
        self._hook(state["_hooked"])
