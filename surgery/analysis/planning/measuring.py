"""Running a rewritten fake model under the meter. The results are fields of ``RankCost``."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surgery._torch import storage_id
from surgery._tree import find
from surgery.analysis.call import ModelCall
from surgery.analysis.planning.clock import Clock
from surgery.analysis.planning.host import CallCounter, StepCounter
from surgery.analysis.planning.memory import Ledger
from surgery.analysis.planning.meter import Meter, ReadGuard
from surgery.analysis.planning.training import Training
from surgery.pipeline.runner import Runner
from surgery.reporting import report
from surgery.rewrite import history
from surgery.rewrite.edits import Wrap
from surgery.rewrite.paths import modules_in

T = TypeVar("T")
#: Makes a fake call, and the target of its loss.
Inputs = Callable[[], tuple[ModelCall, Any]]
#: Gives the context in which the user's code runs.
Blaming = Callable[[], AbstractContextManager[None]]


def measure_call(model: Any, inputs: Inputs, meter: Meter, clock: Clock, blaming: Blaming) -> dict[str, Any]:
    """The first call, without gradients."""
    ledger = meter.ledger
    weight_bytes, start = _weight_bytes(model, meter), ledger.live
    clock.restart()
    call, _ = inputs()
    ledger.restart_peak()
    with blaming(), meter, ReadGuard(ledger), CallCounter(meter, meter.counts):
        call(model)
    activations, total = ledger.peak.shifted(-start)
    return {
        "weight_bytes": weight_bytes,
        "peak_activation_bytes": activations,
        "workspace_bytes": total - activations,
        "gathers": report(model).gathers,
    }


def measure_step(
    training: Training, model: Any, inputs: Inputs, meter: Meter, clock: Clock, blaming: Blaming
) -> dict[str, Any]:
    """The second step. In the first, the optimizer makes its state and the passes learn the model's order."""
    ledger = meter.ledger
    other_attributes = ledger.live - _weight_bytes(model, meter)
    at_backward: list[int] = []
    counter = StepCounter(meter, meter.counts, lambda: at_backward.append(ledger.live))
    with blaming(), meter, ReadGuard(ledger):
        optimizer = training.optimizer_for(model)
    updated = [x for group in optimizer.param_groups for x in group["params"]] if optimizer else []
    if any(type(x) in (Tensor, nn.Parameter) and ledger.is_outside(x) for x in updated):
        raise ValueError("train must make its optimizer from the parameters that it is given, and no others")
    for shortening in _few_microbatches(model), nullcontext():
        for weight in _parameters(model):
            weight.grad = None
        at_backward.clear()
        meter.sharded_nodes.clear()
        clock.restart()
        earlier_gathers, given = report(model).gathers, inputs()
        ledger.restart_peak()
        ledger.history = []
        with shortening, blaming(), meter, ReadGuard(ledger), counter, torch.enable_grad():
            training.compute_gradients(model, *given)
            if optimizer is not None:
                with torch.autocast("cpu", enabled=False), _AnyNumbers(ledger):
                    optimizer.step()
        del given

    meter.counts["sharded_calls"] += len(meter.sharded_nodes)
    weight_bytes = _weight_bytes(model, meter)
    optimizer_bytes = _stored_bytes(find(Tensor, list(optimizer.state.values()) if optimizer else []), meter)
    kept = other_attributes + weight_bytes + optimizer_bytes
    local = _local((weight.grad for weight in _parameters(model) if weight.grad is not None), meter)
    gradients = {allocation for allocation in map(ledger.allocation_of, local) if allocation}
    gradient_bytes = sum(allocation.nbytes for allocation in gradients)
    activations = ledger.peak_without(gradients) - kept
    together, total = ledger.peak.shifted(-kept)
    return {
        "weight_bytes": weight_bytes,
        "gradient_bytes": gradient_bytes,
        "optimizer_bytes": optimizer_bytes,
        "saved_activation_bytes": at_backward[0] - kept if at_backward else 0,
        "peak_activation_bytes": activations,
        "reused_bytes": gradient_bytes + activations - together,
        "workspace_bytes": total - together,
        "gathers": report(model).gathers - earlier_gathers,
    }


def wrappers_in(model: Any, kind: type[T]) -> list[T]:
    edits = (edit for _, step in history.all_steps(model) for edit in step.edits)
    return [edit.wrapper for edit in edits if isinstance(edit, Wrap) and isinstance(edit.wrapper, kind)]


@contextmanager
def _few_microbatches(model: Any) -> Iterator[None]:
    """A pipeline learns as much from two as from many, and a fake one takes no longer for being large."""
    with ExitStack() as stack:
        for stages in (runner.stages for runner in wrappers_in(model, Runner)):
            stack.callback(vars(stages).update, microbatches=stages.microbatches)
            vars(stages).update(microbatches=min(stages.microbatches, 2))
        yield


class _AnyNumbers(TorchFunctionMode):
    """Reads fake numbers as 1. An optimizer may scale its update by a norm, but does the same work."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.item and type(args[0]) is Tensor and self.ledger.is_fake(args[0]):
            return 1.0
        return func(*args, **(kwargs or {}))


def _parameters(model: Any) -> list[nn.Parameter]:
    return [weight for module in modules_in(model).values() for weight in module.parameters()]


def _weight_bytes(model: Any, meter: Meter) -> int:
    buffers = (buffer for module in modules_in(model).values() for buffer in module.buffers())
    return _stored_bytes([*_parameters(model), *buffers], meter)


def _stored_bytes(tensors: Iterable[Tensor], meter: Meter) -> int:
    return sum(tensor.untyped_storage().nbytes() for tensor in _local(tensors, meter))


def _local(tensors: Iterable[Tensor], meter: Meter) -> list[Tensor]:
    """One for each storage. A subclass says with ``to_local`` what this rank keeps of it."""
    found = {}
    with meter:
        for tensor in tensors:
            while (to_local := getattr(tensor, "to_local", None)) is not None:
                tensor = to_local()
            if not tensor.is_meta:
                found[storage_id(tensor)] = tensor
    return list(found.values())
