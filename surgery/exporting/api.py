"""Exporting on the ranks of a job, or for a simulated one."""

from collections import Counter
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from torch import Tensor, fx, nn

from surgery._tree import find
from surgery.analysis.call import ModelCall
from surgery.analysis.planning import meshes
from surgery.analysis.planning.api import passes_to_simulate
from surgery.analysis.planning.fake_model import Original
from surgery.analysis.planning.memory import Ledger
from surgery.analysis.planning.meter import Meter, ReadGuard
from surgery.analysis.planning.simulate import inference
from surgery.api import Passes, apply_passes
from surgery.comm.simulation import Simulation
from surgery.exporting.capture import Capture
from surgery.rewrite.paths import modules_in


def export(
    model: Any,
    inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    method: str = "forward",
    *,
    passes: Passes | Mapping[str, Passes] | None = None,
    world_size: int | None = None,
    mesh: Mapping[str, int] | None = None,
    rank: int | None = None,
) -> fx.GraphModule:
    """This rank's share of one call, as a graph of plain operators and functional collectives.

    Make the same call on every rank. The graph is called like the method, shares the model's parameters,
    and serves inference on inputs of the example's shapes.

    With ``passes``, it is the graph of one rank of a simulated job instead, to be read and not called.
    That needs no weights and starts no ranks: the model and the inputs may be on the meta device.

    Args:
        model: A module, or an object that holds modules. Without ``passes``, it has been rewritten.
        inputs: A tuple of arguments, a dict of keyword arguments, or the one argument.
        kwargs: Further keyword arguments for the call.
        method: The dotted path of the method to call, such as ``"decode"``.
        passes: As for ``apply_passes``. They are applied to a copy.
        world_size: The number of simulated ranks.
        mesh: Their sizes by axis. Default: the automatic mesh.
        rank: The one to simulate; a negative one counts from the end. Default: 0.
    """
    call = ModelCall.of(inputs, kwargs, method)
    call.target(model)
    if passes is not None:
        return _simulated(model, call, passes, world_size, mesh, 0 if rank is None else rank)
    if (world_size, mesh, rank) != (None, None, None):
        raise TypeError("world_size, mesh and rank describe a simulated job, which needs passes= too")
    _check_values(model, call)
    return Capture(model, call).graph()


def _check_values(model: Any, call: ModelCall) -> None:
    parameters = [parameter for module in modules_in(model).values() for parameter in module.parameters()]
    if any(map(nn.parameter.is_lazy, parameters)):
        raise ValueError("the model has a lazy module, whose size is not known yet: run it once first")
    if any(tensor.is_meta for tensor in (*parameters, *find(Tensor, (call.args, call.kwargs)))):
        raise ValueError(
            "the model or its inputs are on the meta device, as offloaded weights are too. Load them, or "
            "give passes= and world_size= for the graph of a simulated rank"
        )


def _simulated(model: Any, call: ModelCall, passes: Any, size: Any, mesh: Any, rank: Any) -> fx.GraphModule:
    if size is None and mesh is None:
        raise TypeError("passes= describes a simulated job, which needs a world_size or a mesh too")
    if any(isinstance(value, (list, tuple, range)) for value in (size, mesh)):
        raise TypeError("a graph is for one world_size and one mesh, not for a list of them")
    instances = passes_to_simulate(model, passes, None)
    ((size, (mesh,)),) = meshes.layouts(size, mesh, (), search=False).items()
    if isinstance(rank, bool) or not isinstance(rank, Integral) or not -size <= int(rank) < size:
        raise ValueError(f"rank must be one of a world of {size}, not {rank!r}")

    ledger = Ledger()
    model, arguments = (Original(tree).fake_copy(ledger) for tree in (model, (call.args, call.kwargs)))
    job = Simulation(int(rank) % size, size, Counter(), ledger.receive, has_values=False)
    with job.running(), inference(), Meter(ledger, Counter()), ReadGuard(ledger):
        apply_passes(model, instances, mesh=mesh)
        return Capture(model, ModelCall(call.method, *arguments)).graph()
