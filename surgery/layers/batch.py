"""Where a batch gets sharded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from operator import is_not
from typing import Any

import torch
from torch import Tensor

from surgery._torch.compiler import compiling_the_method, only_inlined
from surgery.comm.group import Group
from surgery.sharding.context import Context
from surgery.sharding.entry import shard_evenly
from surgery.sharding.region import Boundary, active_group
from surgery.sharding.stand_ins import call_with_stand_ins
from surgery.sharding.subclass import Proxy

#: The region's name. Its group spans the mesh axes ``data`` and ``cfg``.
AXIS = "batch"


@dataclass(frozen=True)
class Batch:
    """Finds the arguments that hold a method's batch along ``dim``.

    A wrong guess costs no exactness: a sharded tensor computes as the whole one, however it is sharded.
    """

    dim: int
    parameters: Sequence[str]

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The first tensor with two dims or more, and the floating-point ones of its batch size.

        Masks and positions stay whole, since models branch on their values. So does everything if a list
        with a tensor for each sample comes first: the tensors after it are tables or conditions.
        """
        values = [*args, *(kwargs.get(name) for name in self.parameters), *kwargs.values()]
        tensors = [
            x for x in values if isinstance(x, Tensor) and not isinstance(x, Proxy) and not x.is_nested
        ]
        tensors = list({id(x): x for x in tensors if x.ndim > max(self.dim, 1)}.values())
        if not tensors:
            return []
        size = tensors[0].size(self.dim)
        for value in takewhile(partial(is_not, tensors[0]), values):
            first = value[0] if isinstance(value, (list, tuple)) and value else None
            if isinstance(first, Tensor) and first.ndim > max(self.dim, 1) and first.size(self.dim) != size:
                return []
        return tensors[:1] + [x for x in tensors[1:] if x.is_floating_point() and x.size(self.dim) == size]

    def latents(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor | None, int]:
        """The first of the tensors that hold the batch, or the first sample in a list, and the batch size."""
        if samples := self.samples(args, kwargs):
            return samples[0], len(samples)
        found = self.find(args, kwargs)
        return (found[0], found[0].size(self.dim)) if found else (None, 0)

    def samples(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Tensor]:
        """The list with a tensor for each sample, if one comes before any tensor that holds a batch."""
        found = self.find(args, kwargs)
        for value in (*args, *(kwargs.get(name) for name in self.parameters), *kwargs.values()):
            if found and value is found[0]:
                break
            if isinstance(value, (list, tuple)) and value and all(map(_is_sample, value)):
                return value
        return ()

    def obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Why the batch of this call can't be split, if there is a reason."""
        if self.latents(args, kwargs)[1] == 1:
            return f"the batch, along dim {self.dim}, has one sample"
        if self.find(args, kwargs):
            return None
        return "no argument is a tensor that holds the batch; stack the samples, and give no list or dict"

    def call(
        self,
        method: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        group: Group,
        context: Context,
    ) -> Any:
        """Call ``method`` with the batch sharded over ``group``."""
        found = self.find(args, kwargs) if group.size > 1 else []
        pairs = [(x, new) for x in found if (new := shard_evenly(x, group, self.dim, context)) is not x]
        return call_with_stand_ins(method, args, kwargs, pairs, context.model)


def _is_sample(x: Any) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, Proxy) and not x.is_nested and x.ndim > 1


@dataclass(eq=False)
class Listed:
    """How many samples the latest call of a model got as a list."""

    count: int = 0


@dataclass(frozen=True)
class ShardStacked:
    """A wrapper for a block's method. It shards the batch that the model has stacked from a list."""

    batch: Batch
    context: Context
    listed: Listed

    @only_inlined
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.listed.count < 2 or (group := active_group(AXIS)) is None:
            return method(*args, **kwargs)
        found = self.batch.find(args, kwargs)
        if not found or found[0].size(self.batch.dim) != self.listed.count:
            return method(*args, **kwargs)
        self.context.entries.note()
        return self.batch.call(method, args, kwargs, group, self.context)


@dataclass(frozen=True)
class ShardBatch:
    """A method wrapper that shards the method's batch, unless it is already.

    With ``takes_turns``, it is for guidance to say whether inference on a single sample shares any work.
    """

    batch: Batch
    context: Context
    boundary: Boundary
    takes_turns: bool = False
    listed: Listed = field(default_factory=Listed)

    def _traced(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented

    @compiling_the_method(_traced)
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (group := active_group(AXIS)) is None:
            return self.boundary(partial(self, method), *args, **kwargs)
        self.context.entries.note(self._obstacle(args, kwargs) if group.size > 1 else None)
        self.listed.count = len(self.batch.samples(args, kwargs)) if group.size > 1 else 0
        return self.batch.call(method, args, kwargs, group, self.context)

    def _obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if (obstacle := self.batch.obstacle(args, kwargs)) is None:
            return None
        if any(isinstance(value, Proxy) for value in (*args, *kwargs.values())):  # its work is done elsewhere
            return None
        is_inference = not (torch.is_grad_enabled() or self.boundary.owner.training)
        is_branch = self.takes_turns and is_inference and self.batch.latents(args, kwargs)[1] == 1
        return None if is_branch else obstacle
