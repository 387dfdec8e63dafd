"""Files that are written whole or not at all, and JSON that is read within limits."""

import glob
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place and the mode of ``path`` once the block has finished without an error.

    The draft is locked while it is written. So one that can be locked is that of a writer that was killed.
    """
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder: name the file to write")
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:50]}."  # the draft's name must not be too long either
    for stale in path.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 32}.partial"):
        with suppress(OSError), stale.open("r+b") as file:
            if stale.stat().st_size:  # an empty one may be about to be locked
                _lock(file)
                stale.unlink()
    draft = path.with_name(f"{prefix}{uuid4().hex}.partial")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # Windows and some network file systems have no such locks
                _lock(file)
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # it renames no open file; elsewhere closing would give up the lock
                file.close()
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _lock(file: BinaryIO) -> None:
    if sys.platform == "win32":
        raise OSError("flock is POSIX only")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def read_json(path: Path, max_bytes: int) -> Any:
    with path.open("rb") as file:
        return parse_json(file.read(max_bytes + 1), max_bytes)


def parse_json(data: bytes, max_bytes: int) -> Any:
    """Whatever is wrong with ``data`` is a ``ValueError``, and that includes a key given twice."""
    if len(data) > max_bytes:
        raise ValueError(f"it is larger than {max_bytes} bytes")
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found
