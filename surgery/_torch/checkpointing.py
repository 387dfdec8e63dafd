"""What ``torch.distributed.checkpoint`` and ``torch.optim`` need to know of a sharded tensor.

The former is slow to import, so that waits until it calls here.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_PACKAGE = "torch.distributed.checkpoint"
#: The modules in which ``async_save`` copies a state dict to the host.
STAGERS = {f"{_PACKAGE}.staging", f"{_PACKAGE}._state_dict_stager"}
#: Those that pickle on one rank alone, or on a thread beside the training loop.
PICKLERS = {f"{_PACKAGE}.filesystem", f"{_PACKAGE}._async_process_executor"}


def chunk(offsets: Sequence[int], shape: Sequence[int]) -> Any:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return ChunkStorageMetadata(torch.Size(offsets), torch.Size(shape))


def write_item(name: str, tensor: Tensor, part: Any) -> Any:
    """The request to save the chunk ``part`` of ``tensor``."""
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    data = TensorWriteData(part, TensorProperties(tensor.dtype), torch.Size(tensor.shape))
    return WriteItem(MetadataIndex(name, part.offsets), WriteItemType.SHARD, tensor_data=data)


def on_loading_optimizer_state(prepare: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Have every ``Optimizer.load_state_dict`` take ``prepare(value, parameter)`` for each saved tensor.

    That comes before the move to the parameter's device. Torch's hooks for this are for one optimizer.
    """
    cast = Optimizer._process_value_according_to_param_policy

    @wraps(cast)
    def prepared(param: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return cast(param, prepare(value, param), *args, **kwargs)

    Optimizer._process_value_according_to_param_policy = staticmethod(prepared)  # type: ignore[method-assign]
