"""The undo log. It is kept on the model, so a deep copy can be undone by itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from surgery.mesh.mesh import Mesh
from surgery.rewrite.edits import Edit, Replace, Retype
from surgery.rewrite.paths import join, modules_in
from surgery.rewrite.plan import Plan
from surgery.rewrite.report import PassReport

_ATTRIBUTE = "_surgery_history"
_clock = count()
# By id, the objects that built-in passes have put into models or changed the class of.
_steps_behind: "WeakValueDictionary[int, Step]" = WeakValueDictionary()


@dataclass(eq=False)
class Step:
    """One pass that has been applied to one model."""

    model: nn.Module
    applied: Any
    mesh: Mesh
    report: PassReport
    edits: list[Edit]
    time: int
    strict: bool

    @property
    def is_built_in(self) -> bool:
        """Whether its edits hold the engine's objects and no weights, so that planning again renews them."""
        ours = any(cls.__module__.startswith("surgery.passes.") for cls in type(self.applied).__mro__)
        return ours and not any(isinstance(edit, Replace) for edit in self.edits)

    def revert(self) -> None:
        for key in self._keys():
            _steps_behind.pop(key, None)
        with detached(self.model) as log:
            while self.edits:
                self.edits.pop().revert()
            log.steps = [step for step in log.steps if step is not self]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def _register(self) -> None:
        _steps_behind.update(dict.fromkeys(self._keys(), self))

    def _keys(self) -> Iterator[int]:
        for edit in self.edits if self.is_built_in else ():
            yield from map(
                id, [edit.module, *edit.attributes.values()] if isinstance(edit, Retype) else [edit]
            )


class UndoLog:
    """``steps`` were applied to the object itself, and others to its ``parts``, by path."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.parts: dict[str, nn.Module] = {}


def commit(plan: Plan, applied: Any) -> Step:
    """Make the plan's edits and log them: all, or none if one fails."""
    step = Step(plan.model, applied, plan.mesh, plan.report, [], next(_clock), plan.strict)
    plan.report.before = _classes(plan.model)
    try:
        with detached(plan.model) as log:
            log.steps.append(step)
            for edit in plan.edits:
                edit.apply()
                step.edits.append(edit)
    except BaseException:
        step.revert()
        raise
    plan.report.after = _classes(plan.model)
    step._register()
    return step


def step_behind(part: Any) -> Step | None:
    """The built-in pass that a wrapped method, a retyped module or one of its new attributes is due to."""
    return _steps_behind.get(id(part))


def advance_clock(time: int) -> None:
    """Make the steps to come later than one from another process."""
    global _clock
    _clock = count(max(next(_clock), time + 1))


@contextmanager
def detached(owner: Any) -> Iterator[UndoLog]:
    """The log of ``owner``, which is without it meanwhile: an edit may swap a model's whole ``__dict__``."""
    log: UndoLog = vars(owner).pop(_ATTRIBUTE, None) or UndoLog()
    try:
        yield log
    finally:
        if log.steps or log.parts:
            vars(owner)[_ATTRIBUTE] = log


def own_steps(model: nn.Module) -> list[Step]:
    return list(vars(model).get(_ATTRIBUTE, UndoLog()).steps)


def remember_parts(root: Any, parts: dict[str, nn.Module]) -> None:
    """Let ``root``, which need not be a module, lead to the models inside it that were rewritten."""
    if hasattr(root, "__dict__"):
        with detached(root) as log:
            log.parts |= {path: part for path, part in parts.items() if part is not root}


def forget_parts(root: Any) -> None:
    if hasattr(root, "__dict__"):
        vars(root).pop(_ATTRIBUTE, None)


def all_steps(root: Any) -> list[tuple[str, Step]]:
    """The steps applied to ``root`` and to anything in it, oldest first, each with its model's path."""
    found: dict[Step, str] = {}
    for prefix, part in _parts(root):
        for path, module in part.named_modules():
            for step in own_steps(module):
                found.setdefault(step, join(prefix, path))
    return sorted(((path, step) for step, path in found.items()), key=lambda item: item[1].time)


def _classes(model: nn.Module) -> dict[str, str]:
    return {path: type(module).__name__ for path, module in model.named_modules(remove_duplicate=False)}


def _parts(root: Any) -> Iterator[tuple[str, nn.Module]]:
    # An object remembers the deeper parts that were rewritten through it. A list or a dict can't.
    yield from (modules_in(root, depth=1) if hasattr(root, "__dict__") else modules_in(root)).items()
    yield from getattr(root, "__dict__", {}).get(_ATTRIBUTE, UndoLog()).parts.items()
