"""Where a batch gets sharded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from operator import is_not
from typing import Any

import torch
from torch import Tensor

from surgery._torch.compiler import uncompiled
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

    def obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Why the batch of this call can't be split, if there is a reason."""
        if found := self.find(args, kwargs):
            return None if found[0].size(self.dim) > 1 else f"the batch, along dim {self.dim}, has one sample"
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


@dataclass(frozen=True)
class ShardBatch:
    """A method wrapper that shards the method's batch, unless it is already.

    With ``takes_turns``, it is for guidance to say whether inference on a single sample shares any work.
    """

    batch: Batch
    context: Context
    boundary: Boundary
    takes_turns: bool = False

    @uncompiled
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (group := active_group(AXIS)) is None:
            return self.boundary(partial(self, method), *args, **kwargs)
        self.context.entries.note(self._obstacle(args, kwargs) if group.size > 1 else None)
        return self.batch.call(method, args, kwargs, group, self.context)

    def _obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if (obstacle := self.batch.obstacle(args, kwargs)) is None:
            return None
        if any(isinstance(value, Proxy) for value in (*args, *kwargs.values())):  # its work is done elsewhere
            return None
        is_inference = not (torch.is_grad_enabled() or self.boundary.owner.training)
        return None if self.takes_turns and is_inference and self.batch.find(args, kwargs) else obstacle
