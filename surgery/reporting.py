"""Asking a model what its passes did."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

from torch import nn

from surgery.mesh.topology import Topology
from surgery.recipe import Recipe
from surgery.registry.choosing import Chosen
from surgery.rewrite import history
from surgery.rewrite.edits import Wrap
from surgery.rewrite.report import PassReport
from surgery.rewrite.summary import Report


def report(model: Any) -> Report:
    """What the passes on ``model`` matched and skipped, what had to gather, and what stayed whole.

    After ``"auto"`` it also says what that chose and why, and its ``recipe`` repeats the choice.
    """
    if hasattr(type(model), "_surgery_query"):  # it comes from parallelize, and the model is on the ranks
        return cast(Report, model._surgery_query(report))
    steps = sorted(history.all_steps(model), key=lambda item: not isinstance(item[1].applied, Chosen))
    reports = tuple(replace(copy.deepcopy(step.report), target=path) for path, step in steps)
    for (_, step), own in zip(steps, reports):
        _note_displaced(step, own)
    spread = {step.model: own for (_, step), own in zip(steps, reports) if _is_spread(step)}
    for module, own in spread.items():
        for name, weight in module.named_parameters():
            if type(weight) is nn.Parameter and not weight.is_meta:
                own.replicated.note("the weight", weight.shape, weight.dtype, partial(str, name))
    choices = {path: step.applied for path, step in steps if isinstance(step.applied, Chosen)}
    strict = any(step.strict for _, step in steps if isinstance(step.applied, Chosen))
    return Report(
        reports, _recipe({path: chosen for path, chosen in choices.items() if chosen.passes}, strict)
    )


def _note_displaced(step: history.Step, own: PassReport) -> None:
    """Step caches assign to ``forward``. The result is then still right, or an error, but slower."""
    if displaced := [edit for edit in step.edits if isinstance(edit, Wrap) and edit.is_displaced]:
        names = ", ".join(dict.fromkeys(f"{type(x.owner).__name__}.{x.__name__}" for x in displaced))
        own.notes.append(
            f"other code has replaced {names} since. Unless that calls the earlier method, the pass no "
            "longer sees these calls: undo the passes, and apply them again"
        )


def _is_spread(step: history.Step) -> bool:
    return bool(step.applied.axes) and len(step.mesh.ranks) > 1


def _recipe(choices: Mapping[str, Chosen], strict: bool) -> Recipe | None:
    if not choices:
        return None
    if choices.keys() == {""}:
        return Recipe(choices[""].passes, choices[""].mesh, strict)
    meshes: dict[str, Any] = {path: chosen.mesh for path, chosen in choices.items() if chosen.mesh}
    topology = next((mesh for mesh in meshes.values() if isinstance(mesh, Topology)), None)
    return Recipe(
        {path: chosen.passes for path, chosen in choices.items()}, topology or meshes or None, strict
    )
