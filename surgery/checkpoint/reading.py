"""Finding a checkpoint's files, and reading parts of its tensors."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from surgery._digest import bytes_of, digest
from surgery._files import read_json
from surgery.checkpoint.state import listed
from surgery.comm.intervals import total_length
from surgery.sharding.boxes import boxes, held_spans
from surgery.sharding.layout import Layout

MAX_INDEX_BYTES = 64 << 20
# A variant such as fp16 comes before or after "safetensors", and before or after "index".
_INDEX = re.compile(r"(?!.*\.(bin|msgpack|h5)\.).*\.index(\.\w+)?\.json", re.IGNORECASE)


@dataclass(frozen=True)
class Stored:
    """One tensor in a file."""

    file: Path
    name: str
    shape: tuple[int, ...]
    #: As safetensors spells it, such as BF16 or I8.
    dtype: str

    @property
    def is_integral(self) -> bool:
        return self.dtype.startswith(("I", "U", "BOOL"))

    def checksum(self) -> int:
        with _opened(self.file) as file:
            return digest(bytes_of(file.get_tensor(self.name)))

    def read(self, layouts: Sequence[Layout], dtype: torch.dtype, device: torch.device) -> Tensor:
        """This rank's local shard under ``layouts``. Nothing else is read."""
        held = held_spans(self.shape, layouts)
        part = torch.empty([*map(total_length, held)], dtype=dtype, device=device)
        if part.numel():
            with _opened(self.file) as file:  # for this tensor only, so that its mapped pages are let go
                if not layouts:
                    return part.copy_(file.get_tensor(self.name))
                for box in boxes(held).values():
                    part[box.local] = file.get_slice(self.name)[box.full]
        return part


def list_tensors(path: Path) -> dict[str, Stored]:
    """What a safetensors file, an index of such files, or a folder with one of them holds."""
    path = _checkpoint_in(path) if path.is_dir() else path
    if path.suffix.lower() != ".json":
        return _tensors_in(path)
    files = _weight_map(path)
    contents = {file: _tensors_in(path.parent / file) for file in dict.fromkeys(files.values())}
    for name, file in files.items():
        if name not in contents[file]:
            raise ValueError(f"{path} says that {name} is in {file}, but it is not")
    return {name: contents[file][name] for name, file in files.items()}


def _checkpoint_in(folder: Path) -> Path:
    files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    indexes = [file for file in files if _INDEX.fullmatch(file.name)]
    indexed = {file for index in indexes for file in _weight_map(index).values()}
    found = [*indexes, *(f for f in files if f.suffix.lower() == ".safetensors" and f.name not in indexed)]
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
        slices = zip(names, map(file.get_slice, names))
        return {name: Stored(path, name, tuple(x.get_shape()), x.get_dtype()) for name, x in slices}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or not a safetensors file: {error}") from None
