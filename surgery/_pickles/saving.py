"""Leaving the engine out of a pickle, without touching the live model.

Three kinds of object lead from a model to the engine: its undo log, a wrapped method, and a patched
convolution with its ``sharding``. Each is stored as a placeholder from ``loading``.

``copy`` asks an object for the same ``(constructor, arguments, state)`` as ``pickle``, but has to get the
object as it is. So the constructor and the state that it is given turn into others only when pickled.
"""

import copy
import copyreg
from collections.abc import Callable
from functools import partial
from typing import Any

from surgery._pickles import loading
from surgery.layers.conv import PatchConv3d, Sharding
from surgery.rewrite.edits import Configure, Retype, Wrap
from surgery.rewrite.history import Step, UndoLog, step_behind


class _Constructor:
    """Makes an empty object like ``original``. It is pickled as ``partial(*saved)``."""

    def __init__(self, original: Any, *saved: Any) -> None:
        self.cls, self.saved = type(original), saved

    def __call__(self) -> Any:
        return object.__new__(self.cls)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, self.saved


class CopiedState(dict[str, Any]):
    """An object's attributes. It is pickled as the plain dict that ``saved`` returns."""

    def __init__(self, attributes: dict[str, Any], saved: Callable[[], dict[str, Any]]) -> None:
        super().__init__(attributes)
        self.saved = saved

    def __deepcopy__(self, memo: dict[int, Any]) -> "CopiedState":
        return CopiedState({name: copy.deepcopy(value, memo) for name, value in self.items()}, self.saved)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.saved().items())


def install() -> None:
    copyreg.pickle(UndoLog, _reduce_log)
    copyreg.pickle(Wrap, _reduce_wrap)
    copyreg.pickle(Sharding, _reduce_sharding)
    copyreg.pickle(PatchConv3d, _reduce_convolution)  # the generated classes take this one over


def _reduce_log(log: UndoLog) -> Any:
    state = CopiedState(vars(log), lambda: {"steps": list(map(_saved_step, log.steps)), "parts": log.parts})
    return _Constructor(log, loading.blank, loading.SavedLog), (), state


def _saved_step(step: Step) -> dict[str, Any]:
    mesh, axes = step.mesh, step.applied.axes
    if mesh.apart or (axes and len(mesh.partition(*axes)[0]) > 1):
        raise TypeError(
            "a model that is spread over several ranks can't be pickled: "
            "save its state_dict(), or call surgery.undo(model) first"
        )
    saved = {name: getattr(step, name) for name in ("model", "applied", "strict", "time")}
    saved |= {"name": step.report.name, "axes": list(mesh.sizes), "shared": mesh.shared}
    edits = [_trimmed(edit) if isinstance(edit, Configure) else edit for edit in step.edits]
    if not step.is_built_in:
        return saved | {"edits": edits, "report": step.report}
    return saved | {
        "edits": [edit for edit in edits if not isinstance(edit, Retype)],
        "retyped": [(e.module, e.other_class, [*e.attributes]) for e in edits if isinstance(e, Retype)],
    }


def _trimmed(edit: Configure) -> Configure:
    """Without the entries that it left as they were, among which are the wrappers of earlier passes."""

    def only_in(one: dict[Any, Any], other: dict[Any, Any]) -> dict[Any, Any]:
        return {key: value for key, value in one.items() if other.get(key, edit) is not value}

    changes = [(node, only_in(old, new), only_in(new, old)) for node, old, new in edit._changes]
    return Configure(edit.module, None, changes)


def _reduce_wrap(wrap: Wrap) -> Any:
    if (step := step_behind(wrap)) is None:
        return wrap.__reduce_ex__(2)
    saved = {"owner": wrap.owner, "name": wrap.__name__, "inner": wrap._shadowed, "model": step.model}
    return _Constructor(wrap, loading.blank, loading.SavedWrap), (), CopiedState(vars(wrap), saved.copy)


def _reduce_sharding(sharding: Sharding) -> Any:
    step = step_behind(sharding)
    saved = {"dim": sharding.dim} | ({"group": sharding.group} if step is None else {"model": step.model})
    return _Constructor(sharding, loading.blank_sharding), (), CopiedState(vars(sharding), saved.copy)


def _reduce_convolution(conv: Any) -> Any:
    blank = loading.blank_patched if step_behind(conv) is None else loading.blank
    return _Constructor(conv, blank, type(conv).__bases__[-1]), (), conv.__getstate__()
