"""One call on one simulated rank."""

import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from surgery._snapshot import Snapshot
from surgery._torch import storage_id
from surgery.analysis.call import ModelCall
from surgery.analysis.planning.costs import RankCost
from surgery.analysis.planning.memory import Ledger
from surgery.analysis.planning.meter import Meter, ReadGuard
from surgery.analysis.planning.repeats import Repeats
from surgery.analysis.planning.twin import tensors_in, twin
from surgery.api import apply_passes, report
from surgery.comm.simulation import Simulation
from surgery.registry.base import Pass
from surgery.rewrite import paths


class SimulationError(RuntimeError):
    """The call fails, or can't be made on shapes alone."""


class Simulator:
    """Plays any rank of any mesh, each time on a fresh twin of the model.

    Args:
        passes: By the dotted path of the module that they are for.
    """

    def __init__(self, model: Any, passes: Mapping[str, list[Pass]], call: ModelCall) -> None:
        self.model, self.passes, self.call = model, passes, call
        self._weights, self._inputs = tensors_in(model), tensors_in((call.args, call.kwargs))

    def run(
        self, rank: int, world_size: int, mesh: Mapping[str, int] | None
    ) -> tuple[RankCost, tuple[str, ...]]:
        """The rank's cost, and what the passes report of how they spread the call."""
        ledger, counts = Ledger(), Counter[str]()
        model, meter = twin(self.model, self._weights, ledger), Meter(ledger, counts)
        with Simulation(rank, world_size, counts, ledger.forget).running(), _inference():
            with meter, ReadGuard(ledger):
                apply_passes(model, self.passes, mesh=mesh)
                weight_bytes = _stored_bytes(model)
            for path in self.passes:
                Repeats(meter, paths.resolve(model, path))
            counts.clear()
            start = ledger.peak = ledger.live
            args, kwargs = twin((self.call.args, self.call.kwargs), self._inputs, ledger)
            try:
                with meter, ReadGuard(ledger):
                    self.call.target(model)(*args, **kwargs)
            except Exception as error:
                where, cause = _running_module(model, error), f"{type(error).__name__}: {error}"
                raise SimulationError(
                    f"can't simulate rank {rank} of {world_size}{where}: {cause}"
                ) from error

        outcome = report(model)
        cost = RankCost(
            rank=rank,
            flops=counts["flops"],
            weight_bytes=weight_bytes,
            peak_activation_bytes=ledger.peak - start,
            bytes_sent=counts["bytes_sent"],
            messages_sent=counts["messages_sent"],
            bytes_received=counts["bytes_received"],
            messages_received=counts["messages_received"],
            gathers=outcome.gathers,
        )
        notes = (
            f"{entry.name}: {note}"
            for entry in outcome.passes
            for note in (*entry.notes, entry.last_call)
            if note
        )
        return cost, tuple(notes)


@contextmanager
def _inference() -> Iterator[None]:
    """Without autograd or the fused transformer layers, which hide their arithmetic. Noise is put back."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)


def _stored_bytes(model: Any) -> int:
    storages = {}
    for tensor in Snapshot(model).tensors:
        while (to_local := getattr(tensor, "to_local", None)) is not None:
            tensor = to_local()
        if not tensor.is_meta:
            storages[storage_id(tensor)] = tensor.untyped_storage()
    return sum(storage.nbytes() for storage in storages.values())


def _running_module(model: Any, error: Exception) -> str:
    names = {id(m): path for path, m in model.named_modules()} if isinstance(model, nn.Module) else {}
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if isinstance(module := frame.f_locals.get("self"), nn.Module):
            return f", in {names.get(id(module)) or type(module).__name__}"
    return ""
