"""Opening the pickles of the first release, which hold the engine's classes.

Their edits are taken back and their passes applied afresh, so an engine object only has to load. It may
have other fields by now, and a class that is gone is replaced by an empty one.
"""

import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from surgery._pickles import loading
from surgery._pickles.saving import CopiedState
from surgery.layers.conv import Sharding
from surgery.mesh.topology import Topology
from surgery.rewrite.edits import Wrap
from surgery.rewrite.summary import Report


class _Discarded:
    def __new__(cls, *_: Any) -> "_Discarded":
        return super().__new__(cls)


class _ReleasedLog(loading.SavedLog):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"steps": list(map(_converted, state["steps"]))})


#: By module, the names that those pickles use and that may be gone, and what each then stands for.
_NAMES: dict[str, dict[str, Any]] = {
    "comm.mesh": {"Mesh": _Discarded},
    "comm.topology": {"Topology": Topology},
    "layers.batch": dict.fromkeys(["Batch", "ShardBatch"], _Discarded),
    "layers.buffers": {"ShardBuffers": _Discarded},
    "layers.conv": {"_blank": loading.blank_patched, "run_sharded": _Discarded},
    "layers.guidance": {"TakeTurns": _Discarded},
    "layers.linear": {"SplitLinear": _Discarded},
    "layers.sequence": dict.fromkeys(["ShardSequence", "without_nesting"], _Discarded),
    "layers.tuning": {"Tune": _Discarded},
    "local.tuning": {"Budget": _Discarded},
    "passes._attention_pattern": {"fuse": _Discarded},
    "pipeline.call": {"Stages": _Discarded},
    "pipeline.run": {"Block": _Discarded},
    "pipeline.runner": {"Runner": _Discarded},
    "rewrite.history": {"History": _ReleasedLog},
    "rewrite.report": {"Report": Report},
    "sharding.attention.grid": {"AttentionGrid": _Discarded},
    "sharding.context": {"Context": _Discarded},
    "sharding.region": dict.fromkeys(["Boundary", "Unsharded"], _Discarded),
    "tiling.overlap": {"Overlap": _Discarded},
    "tiling.placement": {"Placement": _Discarded},
    "tiling.schedule": {"Ranks": _Discarded},
}


def install() -> None:
    for path, names in _NAMES.items():
        try:
            module = importlib.import_module(path := f"surgery.{path}")
        except ModuleNotFoundError:
            module = sys.modules[path] = ModuleType(path)
        for name, value in names.items():
            vars(module).setdefault(name, value)
    Sharding.__setstate__ = _set_sharding  # type: ignore[attr-defined]


def _set_sharding(sharding: Sharding, state: dict[str, Any]) -> None:
    """A ``PatchConv3d`` may be a model by itself, with no undo log that would renew this."""
    if isinstance(state, CopiedState):
        vars(sharding).update(state)
    else:
        loading.set_sharding(sharding, state)


def _converted(step: Any) -> dict[str, Any]:
    """The step as ``saving`` would have stored it."""
    wrappers = (vars(edit).get("wrapper") for edit in step.edits if isinstance(edit, Wrap))
    strict = any(part.get("strict") is True for wrapper in wrappers for part in _fields(wrapper))
    mesh = {"axes": list(step.mesh.sizes), "shared": step.mesh.shared}
    return vars(step) | mesh | {"name": step.report.name, "strict": strict}


def _fields(wrapper: Any) -> Iterator[dict[str, Any]]:
    yield (own := getattr(wrapper, "__dict__", {}))
    yield getattr(own.get("context"), "__dict__", {})
