"""Applying the passes again when a pickled model has been loaded.

Pickles refer to the public names in this file, and to the keys that it reads. Neither may change.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import nn

from surgery._torch import children
from surgery.comm.world import position
from surgery.layers.conv import Sharding, patched_class
from surgery.mesh.mesh import Mesh
from surgery.rewrite import history
from surgery.rewrite.edits import Configure, Edit, Replace, Retype, Wrap
from surgery.rewrite.history import Step, UndoLog
from surgery.rewrite.plan import Plan
from surgery.rewrite.report import PassReport

# The attribute in which a placeholder has the model whose pass it stands for.
_MODEL = "_rewritten_model"
# The steps that have been loaded, but not yet applied.
_pending: WeakSet[Step] = WeakSet()


def blank(cls: type) -> Any:
    """An object that has yet to get its state."""
    return object.__new__(cls)


def blank_patched(original: type) -> Any:
    """A convolution from ``PatchConv3d.from_conv``, whose class may have no importable name."""
    return blank(patched_class(original))


def blank_sharding() -> Any:
    return blank(Sharding)


def set_sharding(sharding: Sharding, state: dict[str, Any]) -> None:
    Sharding.__init__(sharding, state["dim"], state.get("group"))
    if state.get("model") is not None:
        vars(sharding)[_MODEL] = state["model"]


class SavedWrap:
    """Where a built-in pass wrapped a method. It becomes a ``Wrap`` that just calls the method."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        wrap: Any = self
        wrap.__class__ = Wrap
        Wrap.__init__(wrap, state["owner"], state["name"], None)  # type: ignore[arg-type]
        vars(wrap).update({"_shadowed": state["inner"], _MODEL: state["model"]})


class SavedLog:
    """It becomes an ``UndoLog``, and has the passes applied once the model is complete."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        log: Any = self
        log.__class__ = UndoLog
        log.steps, log.parts = list(map(_loaded_step, state["steps"])), state["parts"]
        if log.steps:
            _pending.update(log.steps)
            _apply_when_complete(log.steps[0].model, log)


def _loaded_step(saved: dict[str, Any]) -> Step:
    """Its mesh has this rank alone, in whatever job it is loaded."""
    mesh = Mesh(dict.fromkeys(saved["axes"], 1), (position()[0],), shared=saved["shared"])
    retyped = [Retype(module, cls, dict.fromkeys(names)) for module, cls, names in saved.get("retyped", ())]
    report = saved.get("report") or PassReport(saved["name"], str(mesh))
    history.advance_clock(saved["time"])
    edits = [*retyped, *saved["edits"]]
    return Step(saved["model"], saved["applied"], mesh, report, edits, saved["time"], saved["strict"])


def _apply_when_complete(model: nn.Module, log: UndoLog) -> None:
    """An object gets its state after all that it holds has been loaded, which includes the undo log."""
    steps: list[Step] = []
    found: list[Any] = [model, log]
    seen = set()
    for node in found:
        if node is None or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, (nn.Module, Wrap, SavedWrap, SavedLog)) and vars(node).keys() <= {"__setstate__"}:
            _after_setstate(node, partial(_apply_when_complete, model, log))
            return
        if isinstance(node, UndoLog):
            steps += node.steps
        found += _neighbours(node)
    if any(step in _pending for step in steps):
        _apply_again(sorted(steps, key=lambda step: step.time))


def _neighbours(node: Any) -> list[Any]:
    """What has to be complete too. A module leads to its children, and to the models that rewrote it."""
    if isinstance(node, nn.Module):
        kinds = Wrap, SavedWrap, Sharding, UndoLog, SavedLog
        return [*children(node).values(), *(x for x in vars(node).values() if isinstance(x, kinds))]
    if isinstance(node, UndoLog):
        return [edit for step in node.steps for edit in step.edits]
    if isinstance(node, Wrap):
        return [node.owner, node._shadowed, vars(node).get(_MODEL)]
    if isinstance(node, Replace):
        return [node.old, node.new]
    return [vars(node).get(_MODEL)] if isinstance(node, Sharding) else []


def _after_setstate(node: Any, callback: Callable[[], None]) -> None:
    """Pickle looks ``__setstate__`` up on the object, and not on its class."""
    set_state = getattr(node, "__setstate__", vars(node).update)

    def once(state: Any) -> None:
        vars(node).pop("__setstate__", None)
        set_state(state)
        callback()

    vars(node)["__setstate__"] = once


def _apply_again(steps: list[Step]) -> None:
    """Go back to before the first built-in pass, and then forward, planning each of those afresh."""
    _pending.difference_update(steps)
    while steps and not steps[0].is_built_in:
        del steps[0]
    with ExitStack() as stack:
        for step in reversed(steps):
            stack.enter_context(_replanning(step) if step.is_built_in else _set_aside(step))


@contextmanager
def _replanning(step: Step) -> Iterator[None]:
    """The settings that the pass changed stay as they were saved: the user may have changed them since."""
    settings: list[Edit] = [edit for edit in step.edits if isinstance(edit, Configure)]
    step.edits = [edit for edit in step.edits if not isinstance(edit, Configure)]
    step.revert()
    yield
    model, name, applied = step.model, step.report.name, step.applied
    earlier = [other.applied for other in history.own_steps(model)]
    new_plan = partial(Plan, model, name, step.mesh, strict=step.strict, earlier=earlier)
    try:
        applied.plan(plan := new_plan(include=applied.include, exclude=applied.exclude))
    except ValueError as error:  # the model was changed after the pass; on one rank it can do without
        warnings.warn(f"{name} no longer applies to the loaded {type(model).__name__}: {error}", stacklevel=1)
        (plan := new_plan(include=None, exclude=None)).note(f"it was not applied after loading: {error}")
    plan.edits = [edit for edit in plan.edits if not isinstance(edit, Configure)]
    fresh = history.commit(plan, applied)
    fresh.edits[:0], fresh.time = settings, step.time


@contextmanager
def _set_aside(step: Step) -> Iterator[None]:
    """Inside, the model is without a user's pass. Then the very same modules and wrappers come back."""
    with ExitStack() as stack:
        with history.detached(step.model) as log:
            log.steps.remove(step)
            for edit in reversed(step.edits):
                _take_out(edit, stack)
        yield
        with history.detached(step.model) as log:
            stack.close()
            log.steps.append(step)


def _take_out(edit: Edit, put_back: ExitStack) -> None:
    """An edit stays if it is of another kind, or if something else has gone on top of it."""
    if isinstance(edit, Replace) and all(children(m).get(name) is edit.new for m, name in edit._slots):
        edit._put(edit.old)
        put_back.callback(edit._put, edit.new)
    elif isinstance(edit, Retype):
        edit.attributes = {name: x for name, x in vars(edit.module).items() if name in edit.attributes}
        edit.revert()
        put_back.callback(edit.apply)
    elif isinstance(edit, Wrap) and edit in edit._around():
        put_back.callback(edit.apply)
        put_back.callback(setattr, edit, "wrapper", edit.wrapper)
        edit.revert()
