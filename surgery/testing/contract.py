"""All that a pass promises, in one assertion."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, get_args

from torch import Tensor

from surgery._names import unknown
from surgery._snapshot import describe
from surgery._torch import HOOK_ATTRIBUTES
from surgery.analysis.call import ModelCall
from surgery.analysis.trial import Refusal, Trial, as_module
from surgery.analysis.verification.differences import Difference, compare
from surgery.analysis.verification.observation import Mode, perform, plain, same_rng
from surgery.analysis.verification.result import Verification
from surgery.analysis.verification.verify import as_placed, check_tolerance, tolerance_for, verify_here
from surgery.api import Passes, undo
from surgery.mesh.mesh import MeshLike

Change = Literal["state_dict", "output"]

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
    changes: Change | Collection[Change] = (),
) -> None:
    """Raise an ``AssertionError`` unless, on copies of ``model`` and on every rank:

    - the outputs, the gradients and the buffers are the original's, and so are the outputs without autograd;
    - the ``state_dict`` is the same, and the original's loads;
    - applying the passes twice is refused or changes nothing, and they apply again after ``undo``;
    - ``undo`` restores the classes, attributes, hooks, weights and outputs.

    The arguments are those of ``surgery.verify``, but gradients and ``strict`` are on by default.

    Args:
        changes: What the passes are meant to change: ``"state_dict"``, ``"output"``, or both. That is then
            compared with a first application of the passes, and not with the original.
    """
    __tracebackhide__ = True
    check_tolerance(tolerance)
    changed = frozenset([changes] if isinstance(changes, str) else changes)
    for name in changed.difference(get_args(Change)):
        raise unknown("change", name, get_args(Change))
    trial = Trial(model, passes, ModelCall.of(inputs, kwargs, method), mesh, strict)
    by_rank = trial.on_ranks(
        partial(_breaches, mode=Mode.here(trial, gradients), given=tolerance, changes=changed), world_size
    )
    if breaches := next(filter(None, by_rank), None):
        raise AssertionError("\n".join(["the pass breaks its contract:", *breaches]))


def _breaches(trial: Trial, mode: Mode, given: float | None, changes: frozenset[str]) -> list[str]:
    """How the passes break the contract. Raising on one rank alone would leave the others waiting."""
    if changes:
        trial = _Seeded(**vars(trial))
    if "output" in changes:
        perform(trial, trial.rewritten(), mode)
    elif not (verification := _verified(trial, mode, given, "state_dict" in changes)):
        return [str(verification)]
    model, original, mode = trial.original(), trial.original(), replace(mode, gradients=False)
    first = trial.rewritten() if changes else original
    structure = _structure(model)
    found: dict[str, list[str]] = {}

    def compare_state(when: str, reference: Any) -> None:
        found[f"the state_dict {when}"] = _listed(compare("state", _state(model), _state(reference), 0))

    def compare_outputs(when: str, reference: Any) -> None:
        with _keeping_buffers([model, reference] if changes else []):
            expected = perform(trial, reference, mode)
            limit = tolerance_for(trial, expected, mode, given).output
            actual = perform(trial, model, mode)
        placed = as_placed(trial, model, expected) if reference is original else expected
        found[f"the result {when}"] = _listed(compare("output", actual.outputs, placed.outputs, limit))

    with_state, with_output = (first if name in changes else original for name in ("state_dict", "output"))
    trial.rewrite(model)
    compare_state("after the passes", with_state)
    once = _structure(model)
    try:
        trial.rewrite(model)
    except Refusal:
        found["the model after a second application was refused"] = _changes(_structure(model), once)
    else:
        compare_outputs("when applied twice", with_output)
    undo(model)
    found["the model after undo"] = _changes(_structure(model), structure)
    compare_state("after undo", original)

    if not any(found.values()):  # or what follows would start from a damaged model
        trial.rewrite(model)
        try:
            as_module(model).load_state_dict(as_module(with_state).state_dict())
        except RuntimeError as error:
            whose = "the original's" if with_state is original else "its own"
            found[f"loading {whose} state_dict"] = [str(error)]
        compare_outputs("without autograd, when applied again after undo", with_output)
        undo(model)
        compare_outputs("after undo", original)
    return [f"  {what}: {line}" for what, lines in found.items() for line in lines]


class _Seeded(Trial):
    """The passes draw the same new weights each time."""

    def rewrite(self, model: Any) -> Any:
        with same_rng(self):
            return super().rewrite(model)


def _verified(trial: Trial, mode: Mode, given: float | None, changes_state: bool) -> Verification:
    """A weight or a buffer that the passes have changed is not compared, nor is its gradient."""
    verification = verify_here(trial, mode, given)
    if not changes_state:
        return verification
    states = _state(trial.rewritten()), _state(trial.original())
    changed = {d.name for d in compare("state", *states, 0) if not d.ok}
    kept = (d for d in verification.differences if d.kind == "output" or d.name not in changed)
    return replace(verification, differences=tuple(kept))


@contextmanager
def _keeping_buffers(models: list[Any]) -> Iterator[None]:
    """Models that compute different things would collect different running statistics."""
    saved = [(x, x.clone()) for model in models for x in as_module(model).buffers()]
    yield
    for buffer, value in saved:
        buffer.copy_(value)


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
