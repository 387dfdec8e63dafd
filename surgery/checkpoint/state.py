"""The tensors of a model that belong in a checkpoint, and the ranks that must agree on them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from surgery._digest import digest
from surgery.comm.group import Group
from surgery.comm.host import gather_numbers
from surgery.comm.world import position
from surgery.rewrite.history import all_steps
from surgery.sharding.subclass import layouts_of

#: As safetensors spells them.
DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
#: How the name of a shard ends. It has a tag while it waits for the name of an earlier one.
SHARD_SUFFIX = r"-\d{5,}-of-\d{5,}(\.[0-9a-f]{8})?\.safetensors"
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


def ranks_sharing(model: nn.Module) -> set[int]:
    """This rank, and those with which passes make it compute ``model``. Others have models of their own."""
    rank, steps = position()[0], [step for _, step in all_steps(model) if step.applied.axes]
    # A part of a rewritten model has no passes itself.
    teams = [layout.group.ranks for weight in model.parameters() for layout in layouts_of(weight)]
    for step in steps:
        axes = dict.fromkeys(
            axis for other in steps if other.mesh == step.mesh for axis in other.applied.axes
        )
        teams += step.mesh.partition(*axes)
    return {rank}.union(*(team for team in {*teams} if rank in team))


def gather_digests(facts: object, group: Group) -> list[int]:
    """A hash of how each rank's ``facts`` print."""
    return [own for (own,) in gather_numbers([digest(ascii(facts).encode())], group)]


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
