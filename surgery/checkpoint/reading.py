"""Finding a checkpoint's files, and reading parts of its tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from surgery._files import read_json
from surgery.checkpoint.state import listed
from surgery.sharding.layout import Layout

MAX_INDEX_BYTES = 64 << 20


@dataclass(frozen=True)
class Stored:
    """One tensor in a file."""

    file: Path
    name: str
    shape: tuple[int, ...]

    def read(self, cuts: Sequence[Layout], dtype: torch.dtype, device: torch.device) -> Tensor:
        """The part that ``cuts`` leave to this rank. Nothing else is read."""
        positions = [torch.arange(size, device="cpu") for size in self.shape]
        for cut in cuts:
            positions[cut.dim] = cut.at(0).take(positions[cut.dim])
        part = torch.empty([len(along) for along in positions], dtype=dtype, device=device)
        if part.numel():
            with _opened(self.file) as file:  # for this tensor only, so that its mapped pages are let go
                if not cuts:
                    return part.copy_(file.get_tensor(self.name))
                for block in product(*map(_runs, positions)):
                    source, target = zip(*block)
                    part[target] = file.get_slice(self.name)[source]
        return part


def list_tensors(path: Path) -> dict[str, Stored]:
    """What a safetensors file, an index of such files, or a folder with one of them holds."""
    path = _checkpoint_in(path) if path.is_dir() else path
    if path.suffix != ".json":
        return _tensors_in(path)
    files = _weight_map(path)
    contents = {file: _tensors_in(path.parent / file) for file in dict.fromkeys(files.values())}
    for name, file in files.items():
        if name not in contents[file]:
            raise ValueError(f"{path} says that {name} is in {file}, but it is not")
    return {name: contents[file][name] for name, file in files.items()}


def _checkpoint_in(folder: Path) -> Path:
    indexes = sorted(folder.glob("*.safetensors.index*.json"))
    indexed = {file for index in indexes for file in _weight_map(index).values()}
    found = [*indexes, *(file for file in sorted(folder.glob("*.safetensors")) if file.name not in indexed)]
    found = [file for file in found if not file.name.startswith(".")]
    if not found:
        raise FileNotFoundError(f"{folder} has no *.safetensors file, and no other format is read")
    if len(found) > 1:
        raise ValueError(
            f"{folder} has several checkpoints. Name one: {listed([file.name for file in found])}"
        )
    return found[0]


def _weight_map(index: Path) -> dict[str, str]:
    try:
        content = read_json(index, MAX_INDEX_BYTES)
    except ValueError as error:
        raise ValueError(f"can't read the index {index}: {error}") from None
    files = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(files, dict):
        raise ValueError(f'{index} is not the index of a checkpoint: it has no "weight_map"')
    for name, file in files.items():
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise ValueError(f"{index} places {name} in {file!r}, which is not a file in its folder")
    return files


def _tensors_in(path: Path) -> dict[str, Stored]:
    with _opened(path) as file:
        names: list[str] = file.keys()
        return {name: Stored(path, name, tuple(file.get_slice(name).get_shape())) for name in names}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or not a safetensors file: {error}") from None


def _runs(positions: Tensor) -> list[tuple[slice, slice]]:
    """For each stretch of consecutive positions: where it is in the whole, and where in the part."""
    starts = [0, *((positions.diff() != 1).nonzero().flatten() + 1).tolist()]
    return [
        (slice(int(positions[start]), int(positions[stop - 1]) + 1), slice(start, stop))
        for start, stop in zip(starts, [*starts[1:], len(positions)])
    ]
