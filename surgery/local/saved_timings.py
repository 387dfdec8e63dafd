"""The file in which ``fast_conv`` keeps what it has measured."""

import json
import math
import warnings
from pathlib import Path
from typing import Any

from surgery._files import read_json, replacing

#: For each kind of convolution, each algorithm's seconds.
Timings = dict[str, dict[str, float]]

_VERSION, _MOST_BYTES = 1, 16 << 20


def load_timings(path: Path) -> Timings:
    """Empty if there is no file yet, or an empty one."""
    try:
        if path.is_file() and not path.stat().st_size:
            return {}
        content = read_json(path, _MOST_BYTES)
        if not isinstance(content, dict) or not _are_timings(content.get("timings")):
            raise ValueError("it does not hold timings of fast_conv")
        if content.get("version") != _VERSION:
            raise ValueError(f"its version is {content.get('version')!r}, and this release reads {_VERSION}")
    except FileNotFoundError:
        return {}
    except (ValueError, OSError) as error:
        raise ValueError(f"fast_conv can't use {path} for its timings: {error}") from None
    timings: Timings = content["timings"]
    return timings


def save_timings(path: Path, timings: Timings) -> None:
    """Add to the file. This happens in mid-call on any one rank, so a failure only warns."""
    try:
        content = {"version": _VERSION, "timings": load_timings(path) | timings}
        with replacing(path) as file:
            file.write(json.dumps(content, indent=1, sort_keys=True).encode())
    except (ValueError, OSError) as error:
        warnings.warn(f"fast_conv could not save its timings in {path}: {error}", stacklevel=2)


def _are_timings(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(row, dict) and all(type(x) in (int, float) and 0 < x < math.inf for x in row.values())
        for row in value.values()
    )
