"""All that a pass promises, in one assertion."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from surgery._snapshot import describe
from surgery._torch import HOOK_ATTRIBUTES
from surgery.analysis.call import ModelCall
from surgery.analysis.trial import Refusal, Trial, as_module
from surgery.analysis.verification.differences import Difference, compare
from surgery.analysis.verification.observation import Mode, perform, plain
from surgery.analysis.verification.verify import as_placed, check_tolerance, tolerance_for, verify_here
from surgery.api import Passes, undo
from surgery.mesh.mesh import MeshLike

_MOST_LISTED = 3


def assert_pass_contract(
    model: Any,
    passes: Passes | Mapping[str, Passes],
    inputs: Any,
    *,
    world_size: int | None = None,
    mesh: MeshLike | None = None,
    method: str = "forward",
    kwargs: Mapping[str, Any] | None = None,
    gradients: bool = True,
    tolerance: float | None = None,
    strict: bool = True,
) -> None:
    """Raise an ``AssertionError`` unless, on copies of ``model`` and on every rank:

    - the outputs, the gradients and the buffers are the original's, and so are the outputs without autograd;
    - the ``state_dict`` is the same, and the original's loads;
    - applying the passes twice is refused or changes nothing, and they apply again after ``undo``;
    - ``undo`` restores the classes, attributes, hooks, weights and outputs.

    The arguments are those of ``surgery.verify``, but gradients and ``strict`` are on by default.
    """
    __tracebackhide__ = True
    check_tolerance(tolerance)
    trial = Trial(model, passes, ModelCall.of(inputs, kwargs, method), mesh, strict)
    by_rank = trial.on_ranks(
        partial(_breaches, mode=Mode.here(trial, gradients), given=tolerance), world_size
    )
    if breaches := next(filter(None, by_rank), None):
        raise AssertionError("\n".join(["the pass breaks its contract:", *breaches]))


def _breaches(trial: Trial, mode: Mode, given: float | None) -> list[str]:
    """How the passes break the contract. Raising on one rank alone would leave the others waiting."""
    if not (verification := verify_here(trial, mode, given)):
        return [str(verification)]
    model, original, mode = trial.original(), trial.original(), replace(mode, gradients=False)
    structure = _structure(model)
    found: dict[str, list[str]] = {}

    def compare_state(when: str) -> None:
        found[f"the state_dict {when}"] = _listed(compare("state", _state(model), _state(original), 0))

    def compare_outputs(when: str) -> None:
        expected = perform(trial, original, mode)
        limit = tolerance_for(trial, expected, mode, given).output
        outputs = perform(trial, model, mode).outputs, as_placed(trial, model, expected).outputs
        found[f"the result {when}"] = _listed(compare("output", *outputs, limit))

    trial.rewrite(model)
    compare_state("after the passes")
    once = _structure(model)
    try:
        trial.rewrite(model)
    except Refusal:
        found["the model after a second application was refused"] = _changes(_structure(model), once)
    else:
        compare_outputs("when applied twice")
    undo(model)
    found["the model after undo"] = _changes(_structure(model), structure)
    compare_state("after undo")

    if not any(found.values()):  # or what follows would start from a damaged model
        trial.rewrite(model)
        try:
            as_module(model).load_state_dict(as_module(original).state_dict())
        except RuntimeError as error:
            found["loading the original's state_dict"] = [str(error)]
        compare_outputs("without autograd, when applied again after undo")
        undo(model)
        compare_outputs("after undo")
    return [f"  {what}: {line}" for what, lines in found.items() for line in lines]


def _state(model: Any) -> dict[str, Any]:
    entries = as_module(model).state_dict().items()
    return {name: plain(value) if isinstance(value, Tensor) else value for name, value in entries}


def _structure(model: Any) -> dict[str, Any]:
    """Each module's class, settings and number of hooks."""
    structure: dict[str, Any] = {}
    for path, module in as_module(model).named_modules(remove_duplicate=False):
        structure[f"the class of {path or 'the model'}"] = type(module)
        for name, value in vars(module).items():
            hooks = name in HOOK_ATTRIBUTES and isinstance(value, dict)
            structure[f"{path}.{name}".lstrip(".")] = len(value) if hooks else describe(value)
    return structure


def _changes(actual: dict[str, Any], expected: dict[str, Any]) -> list[str]:
    return _some(
        [f"{name} is gone" for name in expected if name not in actual]
        + [f"{name} is new" for name in actual if name not in expected]
        + [f"{name} has changed" for name in expected if name in actual and actual[name] != expected[name]]
    )


def _listed(differences: Iterable[Difference]) -> list[str]:
    return _some([f"{d.name} {d.problem or f'is off by {d.error:.1e}'}" for d in differences if not d.ok])


def _some(lines: list[str]) -> list[str]:
    return lines[:_MOST_LISTED] + [f"and {len(lines) - _MOST_LISTED} more"] * (len(lines) > _MOST_LISTED)
