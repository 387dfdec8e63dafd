"""Finding a checkpoint's files, and reading parts of its tensors."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from surgery._digest import bytes_of, digest
from surgery._files import read_json
from surgery.checkpoint.sources import Request, Source
from surgery.checkpoint.state import SHARD_SUFFIX, listed

MAX_INDEX_BYTES = 64 << 20
# A variant such as fp16 comes before or after "safetensors", and before or after "index".
_INDEX = re.compile(r"(?!.*\.(bin|msgpack|h5)\.).*\.index(\.\w+)?\.json", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Stored(Source):
    """One tensor in a file."""

    file: Path

    def fill(self, requests: Sequence[Request]) -> None:
        with _opened(self.file) as file:  # for this tensor only, so that its mapped pages are let go
            for target, box in requests:
                is_whole = target.shape == self.shape
                target.copy_(file.get_tensor(self.name) if is_whole else file.get_slice(self.name)[box])

    def origins(self) -> list[tuple[Path, str]]:
        return [(self.file, self.name)]


def checksum(path: Path, name: str) -> int:
    with _opened(path) as file:
        return digest(bytes_of(file.get_tensor(name)))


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
    indexes = {file: {*_weight_map(file).values()} for file in files if _INDEX.fullmatch(file.name)}
    indexed = set[str]().union(*indexes.values())
    found = [*indexes, *(f for f in files if f.suffix.lower() == ".safetensors" and f.name not in indexed)]
    # Beside a checkpoint, shards that no index lists are those of a save that was killed.
    shards = [file for file in found if re.search(f"{SHARD_SUFFIX}$", file.name)]
    if len(shards) == len(found) > 1:
        raise FileNotFoundError(f"{folder} has shards such as {shards[0].name}, but not their index")
    found = [file for file in found if file not in shards] or found
    # save_pretrained leaves the index of the shards that it has replaced by one file.
    stale = [
        index
        for index, names in indexes.items()
        if index.with_name(index.name.replace(".index", "").removesuffix(".json")) in found
        and not any((folder / name).exists() for name in names)
    ]
    found = [file for file in found if file not in stale]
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
        return {name: Stored(name, tuple(x.get_shape()), x.get_dtype(), path) for name, x in slices}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or not a safetensors file: {error}") from None
