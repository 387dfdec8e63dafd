"""The methods by which ``torch.distributed.checkpoint`` saves and loads each rank's shard where it lies.

None of them communicates: the ranks write different tensors, in any order, and maybe on another thread.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from surgery._stack import is_called_from
from surgery._torch.checkpointing import PICKLERS, STAGERS, chunk, write_item
from surgery._torch.compiler import uncompiled
from surgery.sharding.boxes import Box, boxes, held_spans
from surgery.sharding.layout import WEIGHT_ROLES
from surgery.sharding.subclass import DistributedTensor, ForeignView, ShardedTensor, layouts_of


def __create_write_items__(self: DistributedTensor, name: str, _: object) -> list[Any]:
    return [write_item(name, self, chunk(box.offsets, box.shape)) for box in _boxes(self).values()]


def __create_chunk_list__(self: DistributedTensor) -> list[Any]:
    """The parts to load, which are then written behind the tensor's back."""
    self.memory.prepare_write()
    self.memory.writes += 1
    torch.autograd.graph.increment_version(self)
    return [chunk(box.offsets, box.shape) for box in _boxes(self).values()]


def __get_tensor_shard__(self: DistributedTensor, index: Any) -> Tensor:
    local = _sharded(self)
    while isinstance(local, ShardedTensor):
        local = local.local
    return local[_boxes(self)[tuple(index.offset)].local]


@uncompiled
def data_ptr(self: ShardedTensor) -> int:
    """``async_save`` takes a tensor at address 0 for a wrapper, and copies it with its layout."""
    if self.group.role in WEIGHT_ROLES and is_called_from(STAGERS):
        return 0
    return DistributedTensor.data_ptr(self)


@uncompiled
def __reduce_ex__(self: ShardedTensor, protocol: Any) -> Any:
    if is_called_from(PICKLERS):
        raise RuntimeError(
            "a sharded tensor would be gathered for pickling, but the other ranks would not take part. "
            "torch.distributed.checkpoint saves one only as a value of a dict or list, not inside another "
            "object such as a quantised weight, and async_save only from a thread, not from a process"
        )
    return DistributedTensor.__reduce_ex__(self, protocol)


def _sharded(tensor: Tensor) -> Tensor:
    return tensor.viewed if isinstance(tensor, ForeignView) else tensor


def _boxes(tensor: Tensor) -> Mapping[tuple[int, ...], Box]:
    return boxes(held_spans(tensor.shape, layouts_of(_sharded(tensor))))


for _method in __create_write_items__, __create_chunk_list__, __get_tensor_shard__:
    setattr(ShardedTensor, _method.__name__, _method)
    setattr(ForeignView, _method.__name__, _method)
for _override in data_ptr, __reduce_ex__:
    setattr(ShardedTensor, _override.__name__, _override)
