"""One call or one training step on a simulated rank."""

import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surgery import _tree
from surgery._torch.compiler import eagerly
from surgery._torch.modes import keeping_dispatch_flags
from surgery._tree import find
from surgery.analysis.call import ModelCall
from surgery.analysis.planning.clock import Clock
from surgery.analysis.planning.cohort import Cohort, Member
from surgery.analysis.planning.costs import Candidate, RankCost
from surgery.analysis.planning.fake_model import Original
from surgery.analysis.planning.guidance import credit_guidance
from surgery.analysis.planning.hardware import Hardware
from surgery.analysis.planning.measuring import measure_call, measure_step, wrappers_in
from surgery.analysis.planning.memory import Ledger
from surgery.analysis.planning.meshes import Sizes
from surgery.analysis.planning.meter import Meter, ReadGuard
from surgery.analysis.planning.repeats import Repeats
from surgery.analysis.planning.training import Training
from surgery.api import apply_passes
from surgery.comm.simulation import Simulation
from surgery.mesh.mesh import AXES, Mesh
from surgery.pipeline.runner import Runner
from surgery.registry.base import Pass
from surgery.reporting import report
from surgery.rewrite import history, paths
from surgery.sharding.inputs import Dims, from_local, shard_shape
from surgery.tiling.runner import TileRunner


class SimulationError(RuntimeError):
    """The call fails, or can't be made on shapes alone."""


class _HasStages(Exception):
    """The rank is a stage of a pipeline, and can only be played together with all its ``ranks``."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks


class Simulator:
    """Plays any rank of any mesh, each time on a fresh fake copy of the model.

    Args:
        passes: By the dotted path of the module that they are for.
        input_dim: How the first tensor input is sharded, if it is.
        training: The step that the call is part of, if any.
        hardware: It decides how long a rank waits for other stages, and for messages beside its arithmetic.
    """

    def __init__(
        self,
        model: Any,
        passes: Mapping[str, list[Pass]],
        call: ModelCall,
        input_dim: Dims | None = None,
        training: Training | None = None,
        hardware: Hardware | None = None,
    ) -> None:
        self.passes, self.call, self.input_dim = passes, call, input_dim
        self.training, self.hardware = training, hardware
        self._model = Original(model)
        self._inputs = Original((call.args, call.kwargs, training and training.target))
        self._scripts: dict[int, Any] = {}

    def run(self, rank: int, world_size: int, mesh: Sizes | None) -> Candidate:
        """With the cost of that rank, or of each stage of its pipeline, and without an estimate."""
        try:
            return self._play(world_size, mesh, None, rank)[0]
        except _HasStages as found:
            cohort = Cohort(found.ranks)
        # The threads set global flags of torch's in no nested order. These two put them back.
        with inference(), keeping_dispatch_flags():
            stages = cohort.run(partial(self._play, world_size, mesh, cohort))
        end, costs = max(clock.busy + clock.idle for _, clock in stages.values()), []
        for number, (played, clock) in enumerate(map(stages.__getitem__, cohort.ranks)):
            share, seconds = 1 - clock.busy / end if end else 0.0, end - clock.busy if self.hardware else 0.0
            costs.append(replace(played.ranks[0], stage=number, bubble=share, bubble_seconds=seconds))
        return replace(stages[rank][0], ranks=tuple(costs))

    def _play(
        self, size: int, mesh: Sizes | None, cohort: Cohort | None, rank: int
    ) -> tuple[Candidate, Clock]:
        ledger, counts = Ledger(), Counter[str]()
        meter = Meter(ledger, counts, is_training=self.training is not None)
        clock = Clock(counts, self.hardware, overlaps=self.training is not None)
        peers = Member(cohort, rank, ledger, clock) if cohort else None
        job = Simulation(rank, size, counts, ledger.receive, has_values=False, peers=peers, link=clock.start)
        with job.running(), inference():
            model = self._model.fake_copy(ledger)
            with meter, ReadGuard(ledger):
                if self.passes:
                    apply_passes(model, self.passes, mesh=mesh)
            pipelines = [runner.stages.group.ranks for runner in wrappers_in(model, Runner)]
            if cohort is None and pipelines and len(pipelines[0]) > 1:
                raise _HasStages(pipelines[0])
            self._share_dry_runs(model)
            inputs = partial(self._fake_inputs, meter, mesh)
            blaming = partial(_blaming_the_call, model, rank, size)
            if self.training:
                figures = measure_step(self.training, model, inputs, meter, clock, blaming)
            else:
                credit_guidance(model, meter)
                for path in () if pipelines else self.passes or [""]:
                    for module in paths.modules_in(paths.resolve(model, path)).values():
                        Repeats(meter, module)
                figures = measure_call(model, inputs, meter, clock, blaming)

        done = report(model)
        figures |= {**counts, "communicators": job.communicators, "replicated": tuple(done.replicated)}
        notes = (f"{p.name}: {note}" for p in done.passes for note in (*p.notes, p.last_call) if note)
        cost = RankCost(rank, exposed_seconds=clock.exposed, **figures)
        return Candidate(size, mesh, (cost,), tuple(notes), replicas=_replicas(model)), clock

    def _fake_inputs(self, meter: Meter, mesh: Sizes | None) -> tuple[ModelCall, Any]:
        """The call, and the target of the loss."""
        args, kwargs, target = self._inputs.fake_copy(meter.ledger, gradients=self.training is not None)
        if self.input_dim is not None:
            with meter, torch.set_grad_enabled(self.training is not None):
                args, kwargs = _with_sharded_input((args, kwargs), self.input_dim, mesh)
        return ModelCall(self.call.method, args, kwargs), target

    def _share_dry_runs(self, model: Any) -> None:
        """Keep ``vae_tile``'s dry runs between simulations: every rank and mesh finds the same tiles."""
        for index, runner in enumerate(wrappers_in(model, TileRunner)):
            runner.scripts = self._scripts.setdefault(index, {})


def _with_sharded_input(arguments: Any, dim: Dims, mesh: Mapping[str, int] | None) -> Any:
    """Simulated ranks all give the same shard, so sizes are rounded up to a multiple of the ranks."""
    if (first := next(find(Tensor, arguments), None)) is None:
        raise ValueError("input_dim is for the first tensor input, but the call has none")
    if isinstance(dim, Mapping) and (mesh or Mesh.of(None).ranks == (0,)):
        mesh = {axis: 1 for axis in dim if axis in AXES} | dict(mesh or {})
    shard = first.detach()[tuple(map(slice, shard_shape(first.shape, dim, Mesh.of(mesh))))].clone()
    shard.requires_grad_(first.requires_grad)
    return _tree.replace(Tensor, lambda x: from_local(shard, dim, mesh=mesh) if x is first else x, arguments)


@contextmanager
def inference() -> Iterator[None]:
    """On the host, eagerly and without autograd, whatever the caller has set. Its RNG state is put back."""
    on_host = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with on_host, torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]), eagerly():
        yield


def _replicas(model: Any) -> int:
    """How many pass batches of their own."""
    steps = (step for _, step in history.all_steps(model) if getattr(step.applied, "has_replicas", False))
    return max((len(step.mesh.partition(*step.applied.axes)[0]) for step in steps), default=1)


@contextmanager
def _blaming_the_call(model: Any, rank: int, world_size: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        where = f"rank {rank} of {world_size}" if world_size > 1 else "one device"
        cause = f"{_running_module(model, error)}{type(error).__name__}: {error}"
        raise SimulationError(f"can't simulate {where}: {cause}") from error


def _running_module(model: Any, error: Exception) -> str:
    names = {id(m): path for path, m in model.named_modules()} if isinstance(model, nn.Module) else {}
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if isinstance(module := frame.f_locals.get("self"), nn.Module):
            return f"in {names.get(id(module)) or type(module).__name__}, "
    return ""
