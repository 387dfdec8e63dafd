"""The tensors of a model that belong in a checkpoint."""

from collections.abc import Sequence

from torch import Tensor, nn

from surgery.comm.group import Group
from surgery.comm.messages import digest, gather_numbers

_MOST_NAMES = 8


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """The ``state_dict``, with the parameters and buffers themselves."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"a checkpoint is of one nn.Module, such as pipe.transformer, not of a {type(model).__name__}"
        )
    state = model.state_dict(keep_vars=True)
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}, and safetensors holds only tensors")
        if nn.parameter.is_lazy(value):
            raise ValueError(f"{name} is lazy: run the model once first")
    return state


def check_same_model(state: dict[str, Tensor], group: Group) -> None:
    outline = repr([(name, tuple(tensor.shape), tensor.dtype) for name, tensor in state.items()])
    digests = gather_numbers([digest(outline.encode())], group)
    if others := [rank for rank, own in zip(group.ranks, digests) if own != digests[0]]:
        raise ValueError(
            f"the keys, shapes or dtypes of the model on ranks {others} differ from those on rank 0"
        )


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
