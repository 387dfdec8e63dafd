"""Saving ordinary safetensors files from weights that no rank holds all of."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from surgery._files import PathLike, replacing
from surgery.checkpoint.conventions import Convention, Conversion
from surgery.checkpoint.state import DTYPES, gather_digests, listed, ranks_sharing, state_of
from surgery.checkpoint.writing import write_file, write_folder
from surgery.comm.dtensor import is_dtensor
from surgery.comm.failure import failing_together
from surgery.comm.group import Group
from surgery.sharding.tensor import full_tensor

_SIZE = re.compile(r"(\d*\.?\d+)\s*(?:([KMGT])(I?))?B")


def save_checkpoint(model: nn.Module, path: PathLike, *, max_shard_size: float | str | None = None) -> None:
    """Write the weights of ``model`` as safetensors, which the untouched model loads.

    Every rank calls this, and each path is written by the first rank that names it. Split weights are
    gathered one at a time. The checkpoint appears when it is complete, so a failure leaves an earlier one
    intact.

    Args:
        model: The module to save.
        path: The file for its ``state_dict``, or with ``max_shard_size`` a folder.
        max_shard_size: In bytes, or such as ``"5GB"``. The folder gets files of at most this size and their
            index. For a model of transformers or diffusers, it is one that ``from_pretrained`` reads.
    """
    world = Group.world()
    with failing_together(world):
        state, target = state_of(model), Path(path).expanduser().absolute()
        _check_savable(state)
        max_bytes = None if max_shard_size is None else _in_bytes(max_shard_size)
        if max_bytes is None and os.fspath(path).endswith(("/", os.sep)):
            raise IsADirectoryError(f"{path} names a folder: name a file, or give max_shard_size")
        convention = Convention(model) if max_bytes is None else Convention.of(model)
        # The widest dtypes come first, so that each tensor is aligned.
        conversions = sorted(convention.to_stored(state), key=lambda x: -state[x.keys[0]].element_size())
        weights = [(key, state[key]) for conversion in conversions for key in conversion.keys]
        outline = _outline(conversions, state)
    targets = gather_digests(target, world)
    same_file = [rank for rank, named in enumerate(targets) if named == targets[world.rank]]
    _check_same_model(weights, ranks_sharing(model).union(same_file), world)

    gathered = (_gathered(weight) for _, weight in weights)
    tensors = (tensor for _, tensor in _stored(conversions, gathered))
    with failing_together(world):
        try:
            if world.rank == same_file[0] and max_bytes is None:
                write_file(target, outline, tensors)
            elif world.rank == same_file[0] and max_bytes is not None:
                documents = _documents(convention, target)
                write_folder(target, convention.stem, outline, tensors, max_bytes)
                for name, content in documents.items():
                    with replacing(target / name) as file:
                        file.write(content)
        finally:
            for _ in gathered:  # even after a failed write, the other ranks need this one in each gather
                pass


def _in_bytes(size: float | str) -> int:
    is_whole = isinstance(size, Real) and not isinstance(size, bool) and float(size).is_integer()
    count = int(size) if is_whole else 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().upper())):
        number, prefix, binary = match.groups()
        count = int(float(number) * (1024 if binary else 1000) ** " KMGT".index(prefix or " "))
    if count < 1:
        raise ValueError(f'max_shard_size must be a positive number of bytes or such as "5GB", not {size!r}')
    return count


def _check_savable(state: Mapping[str, Tensor]) -> None:
    if sys.byteorder != "little":
        raise RuntimeError("save_checkpoint needs a little-endian machine")
    if empty := [name for name, tensor in state.items() if tensor.is_meta]:
        raise ValueError(f"these tensors are on meta, and have no values to save: {listed(empty)}")
    for name, tensor in state.items():
        if tensor.dtype not in DTYPES or tensor.layout is not torch.strided:
            raise TypeError(f"safetensors can't hold {name}, a {tensor.layout} tensor of {tensor.dtype}")


def _check_same_model(weights: Sequence[tuple[str, Tensor]], ranks: set[int], world: Group) -> None:
    outline = [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in weights]
    digests, first = gather_digests(outline, world), min(ranks)
    with failing_together(world):
        if others := [rank for rank in sorted(ranks) if digests[rank] != digests[first]]:
            raise ValueError(
                f"the keys, shapes or dtypes of the model on ranks {others} differ from those on rank {first}"
            )


def _stored(conversions: Sequence[Conversion], tensors: Iterator[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """What the files get for ``tensors``, which come in the order of the conversions' keys."""
    for keys, convert in conversions:
        yield from convert(dict(zip(keys, tensors))).items()


def _outline(conversions: Sequence[Conversion], state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What the files will hold, on meta."""
    weights = (state[key] for conversion in conversions for key in conversion.keys)
    blanks = (torch.empty(weight.shape, dtype=weight.dtype, device="meta") for weight in weights)
    outline: dict[str, Tensor] = {}
    for key, blank in _stored(conversions, blanks):
        if key in outline:
            raise ValueError(f"the model's library would store two tensors as {key}: save it to one file")
        outline[key] = blank
    return outline


def _gathered(weight: Tensor) -> Tensor:
    detached = weight.detach()
    return detached.full_tensor() if is_dtensor(weight) else full_tensor(detached)  # type: ignore[attr-defined]


def _documents(convention: Convention, target: Path) -> dict[str, bytes]:
    """The files that go with the weights. They are made first, since the library may refuse a config."""
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{target} is a file, but with max_shard_size the checkpoint is a folder")
    with TemporaryDirectory() as folder:
        convention.describe(Path(folder))
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}
