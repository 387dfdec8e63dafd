"""Writing tensors to safetensors files as they come, so that an earlier checkpoint stays whole."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from uuid import uuid4

import torch
from torch import Tensor

from surgery._files import replacing
from surgery.checkpoint.state import DTYPES, SHARD_SUFFIX


def write_file(path: Path, outline: Mapping[str, Tensor], tensors: Iterator[Tensor]) -> None:
    """One file, with the next of ``tensors`` for each entry of ``outline``, which has their geometry."""
    with replacing(path) as file:
        file.write(_header(outline))
        for _, tensor in zip(outline, tensors):
            if data := bytearray(_bytes(tensor)):
                torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
                file.write(data)


def write_folder(
    folder: Path, stem: str, outline: Mapping[str, Tensor], tensors: Iterator[Tensor], max_bytes: int
) -> None:
    """One file if it all fits, or else shards and their index. Earlier files of that ``stem`` then go."""
    single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
    shards = _in_shards(outline, max_bytes)
    if len(shards) == 1:
        write_file(single, outline, tensors)
        kept = {single}
    else:
        names = [f"{stem}-{number:05}-of-{len(shards):05}" for number in range(1, len(shards) + 1)]
        kept = {index, *_write_shards(index, dict(zip(names, shards)), tensors, earlier=(index, single))}
    shard = re.compile(rf"{re.escape(stem)}{SHARD_SUFFIX}|\.{re.escape(stem)}-\d+-of-.*\.partial")
    for file in index, single, *(file for file in folder.iterdir() if shard.fullmatch(file.name)):
        if file not in kept:
            file.unlink(missing_ok=True)


def _write_shards(
    index: Path,
    shards: Mapping[str, Mapping[str, Tensor]],
    tensors: Iterator[Tensor],
    earlier: tuple[Path, ...],
) -> list[Path]:
    """Returns the files. Replacing the index is the one step from the old checkpoint to the new.

    An earlier index may list files of the same names. Then the shards get others first, and their own later.
    """
    tag = f".{uuid4().hex[:8]}" * index.exists()
    drafts, files = ([index.with_name(f"{name}{end}.safetensors") for name in shards] for end in (tag, ""))
    with ExitStack() as rollback:
        for draft, outline in zip(drafts, shards.values()):
            rollback.callback(draft.unlink, missing_ok=True)
            write_file(draft, outline, tensors)
            if original := next(filter(Path.exists, earlier), None):
                shutil.copymode(original, draft)
        _write_index(index, dict(zip(drafts, shards.values())))
        rollback.pop_all()
    if tag:
        with suppress(OSError):  # a file system without hard links keeps the first names
            for draft, file in zip(drafts, files):
                file.unlink(missing_ok=True)
                os.link(draft, file)
            _write_index(index, dict(zip(files, shards.values())))
            return files
    return drafts


def _write_index(path: Path, shards: Mapping[Path, Mapping[str, Tensor]]) -> None:
    content = {
        "metadata": {"total_size": sum(_bytes(x) for outline in shards.values() for x in outline.values())},
        "weight_map": {key: file.name for file, outline in shards.items() for key in outline},
    }
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2, sort_keys=True).encode() + b"\n")


def _in_shards(outline: Mapping[str, Tensor], max_bytes: int) -> list[dict[str, Tensor]]:
    """A tensor that is larger than ``max_bytes`` gets a shard to itself."""
    shards, used = [dict[str, Tensor]()], 0
    for key, tensor in outline.items():
        if shards[-1] and used + _bytes(tensor) > max_bytes:
            shards, used = [*shards, {}], 0
        shards[-1][key] = tensor
        used += _bytes(tensor)
    return shards


def _header(outline: Mapping[str, Tensor]) -> bytes:
    """The start of a safetensors file. That library's own writer would need all tensors at once."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, tensor in outline.items():
        start, offset = offset, offset + _bytes(tensor)
        entries[key] = {"dtype": DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, offset]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
