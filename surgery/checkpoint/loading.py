"""Filling a model from a checkpoint: all of it, or nothing."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from surgery._files import PathLike
from surgery.checkpoint.conventions import Convention
from surgery.checkpoint.reading import checksum, list_tensors
from surgery.checkpoint.sources import Source
from surgery.checkpoint.state import gather_digests, listed, ranks_sharing, state_of
from surgery.comm.failure import failing_together
from surgery.comm.group import Group
from surgery.rewrite.paths import join
from surgery.sharding.subclass import ShardedTensor, layouts_of
from surgery.sharding.weights import install, obstacle

M = TypeVar("M", bound=nn.Module)

_HOST = torch.device("cpu")


def load_checkpoint(
    model: M,
    path: PathLike,
    *,
    device: torch.device | str | None = None,
    allow_extra: bool = False,
    key_mapping: Mapping[str, str] | None = None,
) -> M:
    """Fill ``model`` from safetensors, and return it. Every rank calls this, and reads only what it keeps.

    The model may be on ``meta``, and passes may have split it over any number of ranks. It keeps its
    dtypes. If anything is wrong on any rank, all raise, and the model is left as it was.

    Args:
        model: The module whose ``state_dict`` has the checkpoint's keys. A model of transformers or diffusers
            also takes them as its ``from_pretrained`` does, renamed or packed.
        path: A safetensors file, the JSON index of several, or a folder with one checkpoint.
        device: Where all parameters and buffers go. By default they stay, or go from ``meta`` to the host.
        allow_extra: Ignore keys that the model does not have.
        key_mapping: Regular expressions and their replacements, applied in turn to the checkpoint's keys.
    """
    world = Group.world()
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as rollback:
        with failing_together(world):
            sources = _match(
                model, Path(path).expanduser(), allow_extra, {} if key_mapping is None else key_mapping
            )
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
    model: nn.Module, path: Path, allow_extra: bool, key_mapping: Mapping[str, str]
) -> dict[Tensor, list[Source]]:
    """Where each of the model's tensors is stored. A tied one may be so under several names."""
    stored = _by_key((_renamed(key, key_mapping), source) for key, source in list_tensors(path).items())
    state, convention = state_of(model), Convention.of(model)
    _check_loadable(model, state)
    optional = {
        key for key, weight in state.items() if convention.is_never_stored(key) and not weight.is_meta
    }
    problems = _problems(state, stored, optional, allow_extra)
    if problems or convention.is_described(path if path.is_dir() else path.parent):
        adapted = _by_key(convention.from_stored(stored, state))
        if not (left := _problems(state, adapted, optional, allow_extra)) or problems:
            stored, problems = adapted, left
    if problems:
        raise ValueError(f"{path} does not fit {type(model).__name__}:{problems}")
    sources: dict[Tensor, list[Source]] = {}
    for key, weight in state.items():
        if key in stored:
            sources.setdefault(weight, []).append(stored[key])
    return sources


def _renamed(key: str, key_mapping: Mapping[str, str]) -> str:
    if not isinstance(key_mapping, Mapping):
        raise TypeError(f"key_mapping must be a dict of patterns and replacements, not {key_mapping!r}")
    for pattern, replacement in key_mapping.items():
        try:
            key = re.sub(pattern, replacement, key)
        except (re.error, TypeError) as error:
            raise ValueError(f"key_mapping can't replace {pattern!r} by {replacement!r}: {error}") from None
    return key


def _by_key(sources: Iterable[tuple[str, Source]]) -> dict[str, Source]:
    found: dict[str, Source] = {}
    for key, source in sources:
        if found.setdefault(key, source) is not source:
            raise ValueError(f"the checkpoint's {found[key].name} and {source.name} would both be {key}")
    return found


def _problems(
    state: Mapping[str, Tensor], stored: Mapping[str, Source], optional: set[str], allow_extra: bool
) -> str:
    """A line for each way in which ``stored`` does not fit."""
    provided = {weight for name, weight in state.items() if name in stored or name in optional}
    problems = {
        "missing keys": [name for name, weight in state.items() if weight not in provided],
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
    return "".join(f"\n  {kind}: {listed(names)}" for kind, names in problems.items() if names)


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


def _check_same_values(tensors: Sequence[Source], path: PathLike, ranks: set[int], world: Group) -> None:
    """``ranks`` may each have a copy of the checkpoint. Only then do they read all of it, to compare."""
    origins = dict.fromkeys(origin for source in tensors for origin in source.origins())
    with failing_together(world):
        stats = {file.resolve(): file.stat() for file in dict.fromkeys(file for file, _ in origins)}
    versions = [(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]
    files = gather_digests((versions, [name for _, name in origins]), world)
    others = [rank for rank in sorted(ranks) if files[rank] != files[world.rank]]
    with failing_together(world):
        checksums = [checksum(*origin) for origin in origins if others]
    values = gather_digests(checksums, world)
    with failing_together(world):
        if others := [rank for rank in others if values[rank] != values[world.rank]]:
            raise ValueError(
                f"{path} has other values than the checkpoint on ranks {others}, which compute the same "
                "model. Give them all the same checkpoint."
            )


def _read(weight: Tensor, stored: Sequence[Source], device: torch.device) -> Tensor:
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
