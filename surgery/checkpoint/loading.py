"""Filling a model from a checkpoint: all of it, or nothing."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from surgery._files import PathLike
from surgery.checkpoint.reading import Stored, list_tensors
from surgery.checkpoint.state import gather_digests, listed, ranks_sharing, state_of
from surgery.comm.failure import failing_together
from surgery.comm.group import Group
from surgery.rewrite.paths import join
from surgery.sharding.subclass import ShardedTensor, layouts_of
from surgery.sharding.weights import install, obstacle

M = TypeVar("M", bound=nn.Module)

_HOST = torch.device("cpu")


def load_checkpoint(
    model: M, path: PathLike, *, device: torch.device | str | None = None, allow_extra: bool = False
) -> M:
    """Fill ``model`` from safetensors, and return it. Every rank calls this, and reads only what it keeps.

    The model may be on ``meta``, and passes may have split it over any number of ranks. It keeps its
    dtypes. If anything is wrong on any rank, all raise, and the model is left as it was.

    Args:
        model: The module whose ``state_dict`` has the checkpoint's keys.
        path: A safetensors file, the JSON index of several, or a folder with one checkpoint.
        device: Where all parameters and buffers go. By default they stay, or go from ``meta`` to the host.
        allow_extra: Ignore keys that the model does not have.
    """
    world = Group.world()
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as rollback:
        with failing_together(world):
            sources = _match(model, list_tensors(Path(path).expanduser()), path, allow_extra)
            target = None if device is None else torch.empty(0, device=device).device
            if target is not None and target.type == "meta":
                raise ValueError("a checkpoint can't be loaded onto meta, which holds no values")
        with failing_together(world):
            overwrites = []
            for weight, stored in sources.items():
                if weight.is_meta or target not in (None, weight.device):
                    _exchange(weight, _read(weight, stored, target or _HOST), rollback)
                else:  # kept on the host until nothing can fail any more
                    overwrites.append((weight, _read(weight, stored, _HOST)))
            for buffer in model.buffers():
                if target not in (None, buffer.device):
                    _exchange(buffer, _local(buffer).to(target), rollback)
        _check_same_values([stored[0] for stored in sources.values()], path, ranks_sharing(model), world)
        rollback.pop_all()
        for weight, part in overwrites:
            _local(weight).copy_(part)
    return model


def _match(
    model: nn.Module, stored: Mapping[str, Stored], path: PathLike, allow_extra: bool
) -> dict[Tensor, list[Stored]]:
    """Where each of the model's tensors is stored. A tied one may be so under several names."""
    state = state_of(model)
    _check_loadable(model, state)
    sources: dict[Tensor, list[Stored]] = {weight: [] for weight in state.values()}
    for name, weight in state.items():
        if name in stored:
            sources[weight].append(stored[name])
    problems = {
        "missing keys": [name for name, weight in state.items() if not sources[weight]],
        "keys that the model lacks (allow_extra=True ignores them)": [
            name for name in stored if name not in state and not allow_extra
        ],
        "wrong shapes": [
            f"{name} is {stored[name].shape} in the file and {tuple(weight.shape)} in the model"
            for name, weight in state.items()
            if name in stored and stored[name].shape != weight.shape
        ],
        "integers on one side and floats on the other, as if only one were quantised": [
            f"{name} is {stored[name].dtype} in the file and {weight.dtype} in the model"
            for name, weight in state.items()
            if name in stored
            and isinstance(weight, nn.Parameter)
            and stored[name].is_integral == (weight.is_floating_point() or weight.is_complex())
        ],
    }
    if lines := [f"\n  {kind}: {listed(names)}" for kind, names in problems.items() if names]:
        raise ValueError(f"{path} does not fit {type(model).__name__}:{''.join(lines)}")
    return sources


def _check_loadable(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    own = {*model.parameters(), *model.buffers()}
    for name, weight in state.items():
        if weight not in own:
            raise ValueError(f"{name} is not a parameter or a buffer, so only load_state_dict can load it")
        if reason := obstacle(weight):
            raise TypeError(f"{name} can't be loaded: {reason}")
    saved = {*state.values()}
    left = [
        join(path, name)
        for path, module in model.named_modules()
        for name, value in chain(module.named_buffers(recurse=False), vars(module).items())
        if isinstance(value, Tensor) and value.is_meta and value not in saved
    ]
    if left:
        raise ValueError(
            f"no checkpoint has these tensors, so they would stay on meta: {listed(left)}. "
            "Build the model under surgery.empty_weights(), which puts only parameters there."
        )


def _check_same_values(tensors: Sequence[Stored], path: PathLike, ranks: set[int], world: Group) -> None:
    """``ranks`` may each have a copy of the checkpoint. Only then do they read all of it, to compare."""
    with failing_together(world):
        stats = {file.resolve(): file.stat() for file in dict.fromkeys(stored.file for stored in tensors)}
    files = gather_digests([(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()], world)
    others = [rank for rank in sorted(ranks) if files[rank] != files[world.rank]]
    with failing_together(world):
        checksums = [stored.checksum() for stored in tensors if others]
    values = gather_digests(checksums, world)
    with failing_together(world):
        if others := [rank for rank in others if values[rank] != values[world.rank]]:
            raise ValueError(
                f"{path} has other values than the checkpoint on ranks {others}, which compute the same "
                "model. Give them all the same checkpoint."
            )


def _read(weight: Tensor, stored: Sequence[Stored], device: torch.device) -> Tensor:
    part = stored[0].read(layouts_of(weight), weight.dtype, device)
    for alias in stored[1:]:
        if not _bits(alias.read(layouts_of(weight), weight.dtype, device)).equal(_bits(part)):
            raise ValueError(
                f"{stored[0].name} and {alias.name} are tied in the model, but differ in the checkpoint"
            )
    return part


def _exchange(weight: Tensor, part: Tensor, rollback: ExitStack) -> None:
    before, grad = _local(weight).detach(), weight.grad
    install(weight, part)
    rollback.callback(setattr, weight, "grad", grad)
    rollback.callback(install, weight, before)


def _local(weight: Tensor) -> Tensor:
    return weight.to_local() if isinstance(weight, ShardedTensor) else weight


def _bits(tensor: Tensor) -> Tensor:
    return tensor.flatten().view(torch.uint8)
