"""The wrapper on a staged model's methods, and the functions for its users."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, get_args

import torch
from torch import Tensor, nn

from surgery import _tree
from surgery._names import unknown
from surgery._rng import RNG, generators_of
from surgery._scopes import setting
from surgery._torch.bulk import apply_to_many
from surgery._torch.compiler import uncompiled
from surgery.comm.collectives import widened
from surgery.comm.consistency import consistency_check
from surgery.comm.failure import Declined
from surgery.comm.host import gather_numbers
from surgery.layers.batch import Batch
from surgery.pipeline.backup import Backup
from surgery.pipeline.call import PipelineCall, PipelineSchedule, Stages
from surgery.pipeline.loss import NoLoss
from surgery.pipeline.microbatch import StagedBlock, current
from surgery.pipeline.placement import Stage
from surgery.rewrite.edits import wrapper_of
from surgery.rewrite.paths import resolve, resolve_method
from surgery.sharding.subclass import ShardedTensor
from surgery.sharding.tensor import full_tensor


class _Step(NamedTuple):
    """What ``pipeline_step`` wants done with the call that it makes."""

    loss_fn: Callable[[Any, Any], Tensor]
    target: Any
    schedule: PipelineSchedule

    @property
    def code(self) -> Any:
        return getattr(self.loss_fn, "__code__", type(self.loss_fn))

    def loss_of(self, result: Any) -> Tensor:
        if not isinstance(loss := self.loss_fn(result, self.target), Tensor) or loss.numel() != 1:
            raise NoLoss(f"loss_fn must return a tensor with one element, not {loss!r}")
        return loss


_training: ContextVar[_Step | None] = ContextVar("pipeline_training", default=None)


@dataclass(frozen=True)
class Runner:
    """Wraps a method that calls blocks. The outermost one on the stack runs the pipeline."""

    wrap_priority: ClassVar[int] = 1

    stages: Stages
    batch: Batch
    name: str

    @uncompiled
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        step, group = _training.get(), self.stages.group
        if current.get() is not None or (group.size == self.stages.microbatches == 1 and step is None):
            return method(*args, **kwargs)
        owner, _ = resolve_method(self.stages.model, self.name)
        with consistency_check(self.name, (args, kwargs), group, owner) as check, setting(_training, None):
            inputs = _tree.replace(Tensor, full_tensor, (args, kwargs))
            if step is not None:
                return self._train(method, inputs, step)
            return check.returning(self._in_order(method, inputs, _result))

    def _train(self, method: Callable[..., Any], inputs: Any, step: _Step) -> Tensor:
        obstacle, rng = None, RNG(generators_of(inputs))
        if step.code not in self.stages.whole_losses:
            try:
                loss: Tensor = self._in_order(
                    method, inputs, lambda call: call.train(step.loss_of, step.schedule)
                )
                return loss
            except Declined as reason:
                obstacle = str(reason)
                rng.restore()
        (loss := step.loss_of(self._in_order(method, inputs, _result))).backward()
        if obstacle is not None:
            self.stages.whole_losses.add(step.code)
            how = "pipeline_step runs all forward passes first, and then loss_fn on every rank"
            warnings.warn(f"{how}: {obstacle}", RuntimeWarning, stacklevel=2)
        return widened(loss.detach()).reshape(())

    def _in_order(self, method: Callable[..., Any], inputs: Any, run: Callable[[PipelineCall], Any]) -> Any:
        """Make the call. If a method's first finds the blocks out of order, move them and begin again."""
        placement = self.stages.placement
        while True:
            call = PipelineCall(self.stages, self.batch, method, *inputs)
            if call.leaves.has_meta_shards and placement.group.size > 1:
                _check_present(placement.blocks, inputs)
            backup = Backup(self.stages.model, inputs) if placement.may_move(self.name) else None
            try:
                result = run(call)
            except Declined as reason:
                called = call.order_seen()
                numbers = [placement.stage_of(block).number for block in called]
                if numbers == sorted(numbers):
                    raise
                if backup is None or not all(map(all, gather_numbers([backup.restore()], placement.group))):
                    raise RuntimeError(str(reason)) from None
                placement.follow(called)
                continue
            if not call.runs[0].called and placement.group.size > 1:
                placement.report.shared_no_work("the call ran none of the blocks")
            else:
                placement.report.shared_work()
                placement.settled.add(self.name)
            return result


def _result(call: PipelineCall) -> Any:
    tracked = call.leaves.tracked
    return call.result(apply_to_many(_Pipelined, call, *tracked) if tracked else call.forward())


def _check_present(blocks: Iterable[nn.Module], inputs: Any) -> None:
    if any(x.is_meta for x in _tree.find(Tensor, inputs)):
        return
    if any(isinstance(x, ShardedTensor) and x.is_meta for block in blocks for x in block.parameters()):
        raise RuntimeError(
            "the blocks' weights are on the meta device: pipeline_parallel needs them loaded, not offloaded"
        )


class _Pipelined(torch.autograd.Function):
    """The whole call as one node, whose backward runs the stages in reverse."""

    @staticmethod
    def forward(ctx: Any, call: PipelineCall, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        with torch.enable_grad():
            tensors = call.forward()
        ctx.mark_non_differentiable(
            *(x for x, tracked in zip(tensors, call.outcome.differentiable) if not tracked)
        )
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "pipeline_parallel has no second derivatives, so it can't take create_graph=True"
            )
        call, ctx.call = ctx.call, None
        if call is None:
            raise RuntimeError("pipeline_parallel can go backward through a call once: add the losses first")
        return None, *call.backward([None if grad is None else full_tensor(grad) for grad in grads])


def pipeline_step(
    model: nn.Module,
    inputs: Tensor | Sequence[Any] | Mapping[str, Any],
    target: Any,
    loss_fn: Callable[[Any, Any], Tensor],
    *,
    schedule: PipelineSchedule = "1f1b",
) -> Tensor:
    """Run forward and backward through a model that ``pipeline_parallel`` placed, and return the loss.

    The loss and the gradients are those of ``loss_fn(model(inputs), target)``. Gradients add to ``.grad``.
    Hooks on ``model`` itself do not run.

    Args:
        model: Every rank makes the same call.
        inputs: A tensor, or the positional arguments, or a dict of keyword arguments.
        target: Anything.
        loss_fn: Called on the last stage as ``loss_fn(output, target)`` for each micro-batch, with tensors
            of the whole batch's shape. If it is no sum of terms for the samples, it gets the whole output
            on every rank instead, after all forward passes, and a warning says so.
        schedule: ``"1f1b"`` starts each backward as early as it can, so a stage keeps the activations of at
            most as many micro-batches as there are stages. ``"gpipe"`` runs all forwards first.
    """
    if schedule not in get_args(PipelineSchedule):
        raise unknown("schedule", schedule, get_args(PipelineSchedule))
    if wrapper_of(model.forward, Runner) is None:
        raise ValueError(f"pipeline_step needs pipeline_parallel on this {type(model).__name__}")
    if not torch.is_grad_enabled():
        raise RuntimeError("pipeline_step computes gradients, but autograd is off")

    args = () if isinstance(inputs, Mapping) else (inputs,) if isinstance(inputs, Tensor) else inputs
    with setting(_training, _Step(loss_fn, target, schedule)):
        loss: Tensor = model.forward(*args, **(inputs if isinstance(inputs, Mapping) else {}))
    return loss


def stage_of(model: nn.Module, path: str) -> Stage:
    """The pipeline stage of the block at ``path``, or of the block that holds what is at ``path``."""
    resolve(model, path)
    names = path.split(".")
    for length in range(len(names), 0, -1):
        if block := wrapper_of(
            getattr(resolve(model, ".".join(names[:length])), "forward", None), StagedBlock
        ):
            return block.stage
    raise ValueError(f"{path!r} is in no block that pipeline_parallel placed, so every rank holds it")
