"""``surgery.verify``."""

import json
import math
from collections.abc import Mapping
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surgery.analysis.call import ModelCall
from surgery.analysis.trial import Trial, as_module
from surgery.analysis.verification.culprit import Trace, strays, suspects
from surgery.analysis.verification.differences import Difference, Tolerance, differences, errors, obstacle
from surgery.analysis.verification.observation import Mode, Observation, perform, perform_original
from surgery.analysis.verification.result import Verification
from surgery.api import Passes
from surgery.comm.group import Group
from surgery.comm.host import gather_text
from surgery.layers.outputs import NotOnThisRank
from surgery.mesh.mesh import MeshLike
from surgery.reporting import report
from surgery.rewrite.edits import wrapper_of
from surgery.sharding.layout import Layout
from surgery.tiling.placement import Placement


def verify(
    model: Any,
    passes: Passes | Mapping[str, Passes],
    inputs: Any,
    *,
    world_size: int | None = None,
    mesh: MeshLike | None = None,
    method: str = "forward",
    kwargs: Mapping[str, Any] | None = None,
    gradients: bool = False,
    tolerance: float | None = None,
    strict: bool = False,
) -> Verification:
    """Compare a rewritten copy of ``model`` with the original on real ranks. ``model`` is not touched.

    The result is true if they agree on every rank. Otherwise it names the first module that differs.
    ``passes``, ``mesh`` and ``strict`` are as for ``apply_passes``.

    Args:
        inputs: The one argument, a tuple of arguments, or a dict of keyword arguments.
        world_size: The number of ranks, by default as for ``surgery.run``. Inside a job, its ranks are
            used, and each must make this call.
        method: The dotted path of the method to call.
        kwargs: Further keyword arguments for it.
        gradients: Compare the gradients of the parameters and of the inputs too.
        tolerance: The error that an output may have, as a share of its largest magnitude. By default it
            suits the coarsest dtype in use.

    Raises:
        ValueError: The passes or the inputs don't suit the model.
        RankError: The rewritten model raised on a rank that this call started.
    """
    check_tolerance(tolerance)
    trial = Trial(model, passes, ModelCall.of(inputs, kwargs, method), mesh, strict)
    results = trial.on_ranks(
        partial(verify_here, mode=Mode.here(trial, gradients), given=tolerance), world_size
    )
    wrong = (d.rank for d in results[0].differences if not d.ok)
    return results[next(wrong, 0) if len(results) > 1 else 0]


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not (isinstance(tolerance, (int, float)) and 0 <= tolerance < math.inf):
        raise ValueError(f"tolerance must be a number of at least 0, such as 1e-4, not {tolerance!r}")


def verify_here(trial: Trial, mode: Mode, given: float | None) -> Verification:
    """On the ranks of this job, each of which runs the original too. All come to the same verdict."""
    expected = perform_original(trial, trial.original(), mode)
    tolerance = tolerance_for(trial, expected, mode, given)
    model = trial.rewritten()
    actual, expected = perform(trial, model, mode), as_placed(trial, model, expected)
    worst: dict[tuple[str, str], Difference] = {}
    for found in _from_all_ranks([astuple(d) for d in differences(actual, expected, tolerance)]):
        for d in (Difference(*fields) for fields in found):
            worst[d.kind, d.name] = max(worst.get((d.kind, d.name), d), d, key=lambda d: d.error)

    subject = f"{type(trial.model).__name__}.{trial.call.method}"
    wrong = [d for d in worst.values() if not d.ok]
    error_map = _error_map(actual, expected, [d.name for d in wrong if d.kind == "output"])
    result = Verification(subject, Group.world().size, tuple(worst.values()), None, report(model), error_map)
    del model, actual, expected
    return replace(result, culprit=_culprit(trial, mode, tolerance, wrong)) if wrong else result


def tolerance_for(trial: Trial, expected: Observation, mode: Mode, given: float | None) -> Tolerance:
    """The tolerance for the coarsest dtype. Buffers and inputs may be coarser, and don't count."""
    tensors = [*as_module(trial.model).parameters(), *expected.outputs.values()]
    return Tolerance.of([mode.autocast, *(x.dtype for x in tensors if isinstance(x, Tensor))], given)


def as_placed(trial: Trial, model: Any, expected: Observation) -> Observation:
    """What this rank should get of the original's outputs, if ``place_output`` is on the method."""
    target = trial.call.target(model)
    if (placement := wrapper_of(getattr(target, "forward", target), Placement)) is None:
        return expected

    def placed(x: Any) -> Any:
        if not isinstance(x, Tensor) or not x.ndim or placement.on == "all":
            return x
        if placement.on == "first":
            return NotOnThisRank.like(x) if placement.group.rank else x
        return Layout.even(placement.group, placement.dim % x.ndim, x.size(placement.dim)).take(x)

    return replace(expected, outputs={name: placed(x) for name, x in expected.outputs.items()})


def _culprit(trial: Trial, mode: Mode, tolerance: Tolerance, wrong: list[Difference]) -> str | None:
    """Run both models again, and watch each module."""
    outputs = [d for d in wrong if d.kind == "output"]
    if not outputs and (buffer := next((d for d in wrong if d.kind == "buffer"), None)):
        return buffer.name.rpartition(".")[0]

    def watched(model: Any) -> tuple[Trace, Observation]:
        trace = Trace(model, backward=not outputs)
        return trace, perform(trial, model, mode)

    original, expected = watched(trial.original())
    rewritten, actual = watched(model := trial.rewritten())
    limit = tolerance.output if outputs else tolerance.gradient
    first = min(suspects(rewritten, original, limit, max(d.error for d in outputs or wrong)), default=None)
    again = not all(d.ok for d in differences(actual, as_placed(trial, model, expected), tolerance))
    firsts, repeats, strayed = zip(
        *_from_all_ranks([first, again, not first and strays(rewritten, original, limit)])
    )
    if not any(repeats):
        return None
    if any(firsts):
        return str(min(filter(None, firsts))[1])
    parameters = dict(as_module(trial.model).named_parameters())
    if outputs or any(strayed) or any(d.name not in parameters for d in wrong):
        return ""
    return wrong[-1].name.rpartition(".")[0]  # only weights' gradients differ, and backward starts at the end


def _error_map(actual: Observation, expected: Observation, wrong: list[str]) -> tuple[str, Tensor] | None:
    for name in (*wrong, *expected.outputs):
        x, y = actual.outputs.get(name), expected.outputs.get(name)
        if not (isinstance(x, Tensor) and isinstance(y, Tensor)) or obstacle(x, y) or y.is_meta:
            continue
        if (each := torch.atleast_2d(errors(x, y))).numel():
            return name, each.reshape(-1, *each.shape[-2:]).amax(0).float()
    return None


def _from_all_ranks(value: Any) -> list[Any]:
    return [json.loads(text) for text in gather_text(json.dumps(value), Group.world())]
