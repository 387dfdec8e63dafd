"""Views that the local shards can't give.

Such a view is taken from a replica of its base: a gathered copy, or one with other bounds. The
replica is refreshed after a write to the base and written back after a write to the view, so the
two alias as they would on one device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surgery._meta import infer
from surgery._torch import decompose, is_composite, make_wrapper, without_torch_function, written_tensors
from surgery._torch.compiler import uncompiled
from surgery._tree import map_operands, map_result, operands
from surgery.sharding.subclass import DistributedTensor, ShardedTensor
from surgery.sharding.tensor import full_tensor, local_shard


class Replica:
    """A copy of ``base`` that is kept equal to it. One that is ``derived`` from it can't be, and raises."""

    def __init__(self, base: ShardedTensor, copy: Tensor, *, derived: bool = False) -> None:
        self.base, self.copy, self.derived = base, copy, derived
        self._writes_seen = base.memory.writes

    def view(self, value: Any, like: Any = None) -> Any:
        """Mark ``value``, a view of the copy or a list of them, as standing for a view of the base."""
        if isinstance(value, Tensor):
            return ReplicaView(value, self, value if like is None else like)
        return [self.view(item, meta) for item, meta in zip(value, like or value)]

    def refresh(self) -> None:
        if self._writes_seen == self.base.memory.writes:
            return
        if self.derived:
            raise self.base.context.error("a conjugate view was read after its sharded base was changed")
        self.copy.copy_(self.base if isinstance(self.copy, ShardedTensor) else full_tensor(self.base))
        self._writes_seen = self.base.memory.writes

    def write_back(self, with_autograd: bool) -> None:
        if self.derived or may_overlap(self.base):
            raise self.base.context.error(
                "this view of a conjugated, expanded or unfolded sharded tensor can't be written to"
            )
        self.base.memory.prepare_write(with_autograd)
        self.base.local.copy_(local_shard(self.copy, self.base.spec.layout))
        self.base.memory.writes += 1
        self._writes_seen = self.base.memory.writes


class ReplicaView(DistributedTensor):
    """Stands for a view of a sharded tensor, and computes on ``value``, the same view of its replica.

    It has the spec and the memory of its base.
    """

    value: Tensor
    replica: Replica

    def __new__(cls, value: Tensor, replica: Replica, like: Tensor) -> "ReplicaView":
        self = make_wrapper(cls, like, value.dtype, value.device)
        self.value, self.replica, self.spec, self.memory = (
            value,
            replica,
            replica.base.spec,
            replica.base.memory,
        )
        return self

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, with_autograd = kwargs or {}, torch.is_grad_enabled()
        with without_torch_function(), torch.no_grad():
            if is_composite(func):
                return decompose(func, args, kwargs)
            if torch.Tag.inplace_view in func.tags and isinstance(args[0], cls):
                raise args[0].context.error(f"{func} can't reshape this view of a sharded tensor in place")
            if func.is_view:
                base = args[0]
                with torch.inference_mode(base.is_inference()):
                    return base.replica.view(func(base.value, *args[1:], **kwargs), infer(func, args, kwargs))
            written = [tensor for tensor in written_tensors(func, args, kwargs) if isinstance(tensor, cls)]
            values, named_values = map_operands(_current_value, args, kwargs)
            result = func(*values, **named_values)
            for view in written:
                view.replica.write_back(
                    with_autograd and any(t.requires_grad for t in operands(args, kwargs))
                )
            return map_result(_restoring(written), result)


def may_overlap(tensor: Tensor) -> bool:
    """Whether two of its elements may be one in memory."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _current_value(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, ReplicaView):
        return tensor
    tensor.replica.refresh()
    return tensor.value


def _restoring(views: list[ReplicaView]) -> Callable[[Tensor], Tensor]:
    originals = {id(view.value): view for view in views}
    return lambda tensor: originals.get(id(tensor), tensor)
