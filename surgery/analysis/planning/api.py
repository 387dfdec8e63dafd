"""Pricing a job before it runs."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from surgery.analysis.call import ModelCall
from surgery.analysis.planning import meshes
from surgery.analysis.planning.costs import Candidate
from surgery.analysis.planning.forecast import Forecast
from surgery.analysis.planning.hardware import Hardware
from surgery.analysis.planning.search import Search
from surgery.analysis.planning.simulate import Simulator
from surgery.analysis.planning.training import LossFunction, OptimizerFactory, Training
from surgery.api import Passes
from surgery.pipeline.call import PipelineSchedule
from surgery.registry.base import Pass
from surgery.registry.choosing import ChoosingPass
from surgery.registry.compose import resolve
from surgery.registry.names import name_of
from surgery.rewrite import history


def plan(
    model: Any,
    passes: Passes | Mapping[str, Passes],
    inputs: Any,
    world_size: int | Sequence[int] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    method: str = "forward",
    mesh: Mapping[str, int] | Sequence[Mapping[str, int]] | None = None,
    hardware: Hardware | None = None,
    ranks: Sequence[int] | Literal["all"] | None = None,
    input_dim: int | Mapping[str, int] | None = None,
    train: bool | str | OptimizerFactory = False,
    loss_fn: LossFunction | None = None,
    target: Any = None,
    schedule: PipelineSchedule | None = None,
) -> Forecast:
    """Count what each rank would compute, hold and send in one call without gradients, or in a training step.

    It needs no weights and starts no ranks: the model and the inputs may be on the meta device.
    Neither is changed.

    Args:
        model: As for ``apply_passes``.
        passes: As for ``apply_passes``.
        inputs: A tuple of arguments, a dict of keyword arguments, or the one argument.
        world_size: The number of ranks, or several to compare.
        kwargs: Further keyword arguments for the call.
        method: The dotted path of the method to call, such as ``"decode"``.
        mesh: Sizes by axis, or several meshes to compare. Default: with ``hardware``, every mesh over
            the passes' axes; without, the automatic mesh.
        hardware: With it, times are modelled and the meshes are ranked.
        ranks: Those to simulate; negative ones count from the end. Default: all of up to 4, and
            otherwise the first two and the last, or only the second of a mesh that is not the best.
        input_dim: The first tensor input arrives in even shards, as from ``from_local`` with this ``dim``.
            Axes that a mesh lacks are left out.
        train: Plan forward, backward and the optimizer's step. ``True`` is AdamW. Or give the name of
            another of torch's optimizers, or a function that makes one from a list of parameters.
        loss_fn: Called as ``loss_fn(output, target)``. Default: the output's ``loss``, or else its mean.
        target: For ``loss_fn``. Its tensors may be on the meta device.
        schedule: Take the step with ``pipeline_step`` under this schedule, and not with ``loss.backward()``.
    """
    if hardware is not None and not isinstance(hardware, Hardware):
        raise TypeError(f"hardware must be a surgery.Hardware(memory=, speed=, bandwidth=), not {hardware!r}")
    instances = passes_to_simulate(model, passes, hardware)
    flat = [instance for listed in instances.values() for instance in listed]
    layouts = meshes.layouts(world_size, mesh, meshes.axes_of(flat), search=hardware is not None)
    samples = {size: meshes.checked_ranks(ranks, size) for size in layouts}
    call = ModelCall.of(inputs, kwargs, method)
    call.target(model)
    training = Training.of(train, loss_fn, target, schedule, call)

    search = Search(Simulator(model, instances, call, input_dim, training, hardware), hardware)
    for size, sizes in layouts.items():
        search.add(size, sizes, samples[size])
    if not search.candidates:
        raise next(iter(search.failures.values()))
    title = f"{type(model).__name__}.{method} with {', '.join(map(name_of, flat))}"
    if training:
        title += f": a training step with {training.name}"
    candidates = tuple(sorted(search.candidates, key=Candidate.preference))
    refused = {name: str(error) for name, error in search.failures.items()}
    return Forecast(title, hardware, search.alone, candidates, refused, training is not None)


def passes_to_simulate(
    model: Any, passes: Passes | Mapping[str, Passes], hardware: Hardware | None
) -> dict[str, list[Pass]]:
    """By the dotted path of the module that they are for."""
    if spread := [name_of(step.applied) for _, step in history.all_steps(model) if step.applied.axes]:
        raise ValueError(f"the model is already rewritten by {spread[0]}: call surgery.undo(model) first")
    by_path = passes if isinstance(passes, Mapping) else {"": passes}
    return {path: [_on(hardware, item) for item in resolve(items)] for path, items in by_path.items()}


def _on(hardware: Hardware | None, instance: Pass) -> Pass:
    return instance.on(hardware) if isinstance(instance, ChoosingPass) else instance
