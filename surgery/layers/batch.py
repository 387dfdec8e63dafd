"""Where a batch gets sharded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from surgery._torch.compiler import uncompiled
from surgery.comm.group import Group
from surgery.sharding.context import Context
from surgery.sharding.entry import shard_evenly
from surgery.sharding.region import Boundary, active_group, call_with_stand_ins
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

        Masks and positions stay whole, since models branch on their values.
        """
        values = [*args, *(kwargs.get(name) for name in self.parameters), *kwargs.values()]
        tensors = [
            x for x in values if isinstance(x, Tensor) and not isinstance(x, Proxy) and not x.is_nested
        ]
        tensors = list({id(x): x for x in tensors if x.ndim > max(self.dim, 1)}.values())
        size = tensors[0].size(self.dim) if tensors else 0
        return tensors[:1] + [x for x in tensors[1:] if x.is_floating_point() and x.size(self.dim) == size]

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
        return call_with_stand_ins(method, args, kwargs, pairs)


@dataclass(frozen=True)
class ShardBatch:
    """A method wrapper that shards the method's batch, unless it is already."""

    batch: Batch
    context: Context
    boundary: Boundary

    @uncompiled
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (group := active_group(AXIS)) is None:
            return self.boundary(partial(self, method), *args, **kwargs)
        return self.batch.call(method, args, kwargs, group, self.context)
