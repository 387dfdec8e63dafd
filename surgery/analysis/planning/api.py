"""Pricing a job before it runs."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from surgery.analysis.call import ModelCall
from surgery.analysis.planning import meshes
from surgery.analysis.planning.costs import Candidate, mesh_name
from surgery.analysis.planning.forecast import Forecast
from surgery.analysis.planning.hardware import Hardware
from surgery.analysis.planning.simulate import SimulationError, Simulator
from surgery.api import Passes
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
) -> Forecast:
    """Count what each rank would compute, hold and send in one call without gradients.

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
            the passes' axes; without, the passes share out the ranks.
        hardware: With it, times are modelled and the meshes are ranked.
        ranks: Those to simulate; negative ones count from the end. Default: all of up to 4, and
            otherwise the first two and the last.
    """
    if hardware is not None and not isinstance(hardware, Hardware):
        raise TypeError(f"hardware must be a surgery.Hardware(memory=, speed=, bandwidth=), not {hardware!r}")
    if spread := [name_of(step.applied) for _, step in history.all_steps(model) if step.applied.axes]:
        raise ValueError(f"the model is already rewritten by {spread[0]}: call surgery.undo(model) first")
    by_path = passes if isinstance(passes, Mapping) else {"": passes}
    instances = {path: resolve(items) for path, items in by_path.items()}
    flat = [instance for listed in instances.values() for instance in listed]
    axes = dict.fromkeys(axis for instance in flat for axis in instance.axes)
    layouts = meshes.layouts(world_size, mesh, axes, search=hardware is not None)
    samples = {size: meshes.sample(ranks, size) for size, _ in layouts}
    call = ModelCall.of(inputs, kwargs, method)
    call.target(model)
    simulator = Simulator(model, instances, call)

    def simulate(size: int, sizes: dict[str, int] | None, sample: list[int]) -> Candidate:
        costs, notes = zip(*(simulator.run(rank, size, sizes) for rank in sample))
        return Candidate(size, sizes, costs, notes[0], hardware and hardware.estimate(costs))

    alone = simulate(1, None, [0])
    candidates, failures = [], {}
    for size, sizes in layouts:
        try:
            candidates.append(alone if (size, sizes) == (1, None) else simulate(size, sizes, samples[size]))
        except (ValueError, SimulationError) as error:
            if mesh is not None:
                raise
            failures[mesh_name(size, sizes)] = error
    if not candidates:
        raise next(iter(failures.values()))

    names = ", ".join(map(name_of, flat))
    refused = {name: str(error) for name, error in failures.items()}
    return Forecast.of(f"{type(model).__name__}.{method} with {names}", hardware, alone, candidates, refused)
