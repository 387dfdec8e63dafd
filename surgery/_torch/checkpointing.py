"""What ``torch.distributed.checkpoint`` and ``torch.optim`` need to know of a sharded tensor.

The former is slow to import, so that waits until it calls here.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

_PACKAGE = "torch.distributed.checkpoint"
STATE_DICTS = f"{_PACKAGE}.state_dict"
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


def on_gathering_state(module: Any, kind: type[Tensor], gather: Callable[[Any], Tensor]) -> None:
    """Have ``full_state_dict=True``, in the module ``STATE_DICTS``, gather tensors of ``kind`` too."""
    finish = module._gather_state_dict

    @wraps(finish)
    def finish_gathered(state: dict[str, Any], **options: Any) -> Any:
        def finished(tensor: Tensor) -> Tensor | None:
            """It is offloaded, or dropped on a rank that gets no state, before the next is gathered."""
            return cast(Tensor | None, finish({"": gather(tensor)}, **options).get(""))

        return finish(tree_map_only(kind, finished, state), **options)

    module._gather_state_dict = finish_gathered


def on_loading_optimizer_state(prepare: Callable[[Tensor, Tensor], Tensor]) -> None:
    """Have every ``Optimizer.load_state_dict`` take ``prepare(value, parameter)`` for each saved tensor.

    That comes before the move to the parameter's device. Torch's hooks for this are for one optimizer.
    """
    convert = Optimizer._process_value_according_to_param_policy

    @wraps(cast)
    def prepared(param: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return convert(param, prepare(value, param), *args, **kwargs)

    Optimizer._process_value_according_to_param_policy = staticmethod(prepared)  # type: ignore[method-assign]
