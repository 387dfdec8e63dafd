"""One call on one simulated rank."""

import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from surgery import _tree
from surgery._torch import storage_id
from surgery._torch.compiler import eagerly
from surgery._tree import find
from surgery.analysis.call import ModelCall
from surgery.analysis.planning.costs import RankCost
from surgery.analysis.planning.fake_model import Original
from surgery.analysis.planning.guidance import credit_guidance
from surgery.analysis.planning.host import CallCounter
from surgery.analysis.planning.memory import Ledger
from surgery.analysis.planning.meter import Meter, ReadGuard
from surgery.analysis.planning.repeats import Repeats
from surgery.api import apply_passes
from surgery.comm.simulation import Simulation
from surgery.mesh.mesh import AXES, Mesh
from surgery.registry.base import Pass
from surgery.reporting import report
from surgery.rewrite import history, paths
from surgery.rewrite.edits import Wrap
from surgery.sharding.inputs import Dims, from_local, shard_shape
from surgery.tiling.runner import TileRunner


class SimulationError(RuntimeError):
    """The call fails, or can't be made on shapes alone."""


class Simulator:
    """Plays any rank of any mesh, each time on a fresh fake copy of the model.

    Args:
        passes: By the dotted path of the module that they are for.
        input_dim: How the first tensor input is sharded, if it is.
    """

    def __init__(
        self, model: Any, passes: Mapping[str, list[Pass]], call: ModelCall, input_dim: Dims | None = None
    ) -> None:
        self.passes, self.call, self.input_dim = passes, call, input_dim
        self._model, self._inputs = Original(model), Original((call.args, call.kwargs))
        self._scripts: dict[int, Any] = {}

    def run(
        self, rank: int, world_size: int, mesh: Mapping[str, int] | None
    ) -> tuple[RankCost, tuple[str, ...]]:
        """The rank's cost, and what the passes report of how they spread the call."""
        ledger, counts = Ledger(), Counter[str]()
        model, meter = self._model.fake_copy(ledger), Meter(ledger, counts)
        job = Simulation(rank, world_size, counts, ledger.receive, has_values=False)
        with job.running(), inference():
            with meter, ReadGuard(ledger):
                if self.passes:
                    apply_passes(model, self.passes, mesh=mesh)
                weight_bytes = _stored_bytes(model)
            self._share_dry_runs(model)
            credit_guidance(model, meter)
            for path in self.passes or [""]:
                for module in paths.modules_in(paths.resolve(model, path)).values():
                    Repeats(meter, module)
            counts.clear()
            start = ledger.restart_peak()
            args, kwargs = self._inputs.fake_copy(ledger)
            if self.input_dim is not None:
                with meter:
                    args, kwargs = _with_sharded_input((args, kwargs), self.input_dim, mesh)
                ledger.restart_peak()
            try:
                with meter, ReadGuard(ledger), CallCounter(meter, counts):
                    self.call.target(model)(*args, **kwargs)
            except Exception as error:
                where = f"rank {rank} of {world_size}" if world_size > 1 else "one device"
                cause = f"{_running_module(model, error)}{type(error).__name__}: {error}"
                raise SimulationError(f"can't simulate {where}: {cause}") from error

        counts["communicators"] = job.communicators
        done, (activations, total) = report(model), ledger.peak.shifted(-start)
        figures: dict[str, Any] = {**counts, "replicated": tuple(done.replicated)}
        cost = RankCost(rank, weight_bytes, activations, total - activations, done.gathers, **figures)
        notes = (f"{p.name}: {note}" for p in done.passes for note in (*p.notes, p.last_call) if note)
        return cost, tuple(notes)

    def _share_dry_runs(self, model: Any) -> None:
        """Keep ``vae_tile``'s dry runs between simulations: every rank and mesh finds the same tiles."""
        edits = (edit for _, step in history.all_steps(model) for edit in step.edits)
        runners = (e.wrapper for e in edits if isinstance(e, Wrap) and isinstance(e.wrapper, TileRunner))
        for index, runner in enumerate(runners):
            runner.scripts = self._scripts.setdefault(index, {})


def _with_sharded_input(arguments: Any, dim: Dims, mesh: Mapping[str, int] | None) -> Any:
    """Simulated ranks all give the same shard, so sizes are rounded up to a multiple of the ranks."""
    if (first := next(find(Tensor, arguments), None)) is None:
        raise ValueError("input_dim is for the first tensor input, but the call has none")
    if isinstance(dim, Mapping) and (mesh or Mesh.of(None).ranks == (0,)):
        mesh = {axis: 1 for axis in dim if axis in AXES} | dict(mesh or {})
    shard = first[tuple(map(slice, shard_shape(first.shape, dim, Mesh.of(mesh))))].clone()
    return _tree.replace(Tensor, lambda x: from_local(shard, dim, mesh=mesh) if x is first else x, arguments)


@contextmanager
def inference() -> Iterator[None]:
    """On the host, eagerly and without autograd, whatever the caller has set. Its RNG state is put back."""
    on_host = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with on_host, torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]), eagerly():
        yield


def _stored_bytes(model: Any) -> int:
    """Of the parameters and buffers. A subclass says with ``to_local`` what this rank keeps of it."""
    members = paths.modules_in(model).values()
    storages = {}
    for tensor in (t for module in members for t in (*module.parameters(), *module.buffers())):
        while (to_local := getattr(tensor, "to_local", None)) is not None:
            tensor = to_local()
        if not tensor.is_meta:
            storages[storage_id(tensor)] = tensor.untyped_storage()
    return sum(storage.nbytes() for storage in storages.values())


def _running_module(model: Any, error: Exception) -> str:
    names = {id(m): path for path, m in model.named_modules()} if isinstance(model, nn.Module) else {}
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if isinstance(module := frame.f_locals.get("self"), nn.Module):
            return f"in {names.get(id(module)) or type(module).__name__}, "
    return ""
