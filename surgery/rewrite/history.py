"""The undo log. It is kept on the model, so a deep copy can be undone by itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from torch import nn

from surgery.comm.mesh import Mesh
from surgery.rewrite.edits import Edit
from surgery.rewrite.paths import join
from surgery.rewrite.plan import Plan
from surgery.rewrite.report import PassReport

_ATTRIBUTE = "_surgery_history"
_clock = count()


@dataclass(eq=False)
class Step:
    """One pass that has been applied to one model."""

    model: nn.Module
    applied: Any
    mesh: Mesh
    report: PassReport
    edits: list[Edit]
    time: int

    def revert(self) -> None:
        history = _detach(self.model)
        while self.edits:
            self.edits.pop().revert()
        history.steps = [step for step in history.steps if step is not self]
        _attach(self.model, history)


class History:
    """``steps`` were applied to the object itself, and others to its ``parts``, by path."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.parts: dict[str, nn.Module] = {}


def commit(plan: Plan, applied: Any) -> Step:
    """Make the plan's edits and log them: all, or none if one fails."""
    step = Step(plan.model, applied, plan.mesh, plan.report, [], next(_clock))
    plan.report.before = _classes(plan.model)
    history = _detach(plan.model)  # an edit may swap the model's whole __dict__
    try:
        try:
            for edit in plan.edits:
                edit.apply()
                step.edits.append(edit)
        finally:
            history.steps.append(step)
            _attach(plan.model, history)
    except BaseException:
        step.revert()
        raise
    plan.report.after = _classes(plan.model)
    return step


def own_steps(model: nn.Module) -> list[Step]:
    return list(vars(model).get(_ATTRIBUTE, History()).steps)


def remember_parts(root: Any, parts: dict[str, nn.Module]) -> None:
    """Let ``root``, which need not be a module, lead to the models inside it that were rewritten."""
    if hasattr(root, "__dict__"):
        history = _detach(root)
        history.parts |= {path: part for path, part in parts.items() if part is not root}
        _attach(root, history)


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
    if isinstance(root, nn.Module):
        yield "", root
    else:
        members = (
            enumerate(root) if isinstance(root, (list, tuple)) else getattr(root, "__dict__", {}).items()
        )
        for name, value in root.items() if isinstance(root, dict) else members:
            if isinstance(value, nn.Module):
                yield str(name), value
    yield from getattr(root, "__dict__", {}).get(_ATTRIBUTE, History()).parts.items()


def _detach(owner: Any) -> History:
    history: History = vars(owner).pop(_ATTRIBUTE, None) or History()
    return history


def _attach(owner: Any, history: History) -> None:
    if history.steps or history.parts:
        vars(owner)[_ATTRIBUTE] = history
