"""The wrapper on a staged model's methods, and the functions for its users."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from surgery import _tree
from surgery._names import unknown
from surgery._scopes import setting
from surgery._torch.bulk import apply_to_many
from surgery._torch.compiler import uncompiled
from surgery.comm.consistency import consistency_check
from surgery.layers.batch import Batch
from surgery.pipeline.call import PipelineCall, PipelineSchedule, Stages
from surgery.pipeline.microbatch import StagedBlock, current
from surgery.pipeline.placement import Stage
from surgery.rewrite.edits import wrapper_of
from surgery.rewrite.paths import resolve, resolve_method
from surgery.sharding.subclass import ShardedTensor
from surgery.sharding.tensor import full_tensor

# What `pipeline_step` wants done with the call that it makes.
_training: ContextVar[Callable[[PipelineCall], Tensor] | None] = ContextVar("pipeline_training", default=None)


@dataclass(frozen=True)
class Runner:
    """Wraps a method that calls blocks. The outermost one on the stack runs the pipeline."""

    wrap_priority: ClassVar[int] = 1

    stages: Stages
    batch: Batch
    name: str

    @uncompiled
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        train, group = _training.get(), self.stages.group
        if current.get() is not None or (group.size == self.stages.microbatches == 1 and train is None):
            return method(*args, **kwargs)
        owner, _ = resolve_method(self.stages.model, self.name)
        with consistency_check(self.name, (args, kwargs), group, owner), setting(_training, None):
            call = PipelineCall(
                self.stages, self.batch, method, *_tree.replace(Tensor, full_tensor, (args, kwargs))
            )
            if call.leaves.has_meta_shards and group.size > 1:
                _check_present(self.stages.blocks, (args, kwargs))
            if train is not None:
                return train(call)
            if not call.leaves.tracked:
                return call.result(call.forward())
            return call.result(apply_to_many(_Pipelined, call, *call.leaves.tracked))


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
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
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

    The loss is the mean of the micro-batches' losses, weighted by their sizes. Gradients add to ``.grad``.
    Hooks on ``model`` itself do not run.

    Args:
        model: Every rank makes the same call.
        inputs: A tensor, or the positional arguments, or a dict of keyword arguments.
        target: Anything. The tensors in it are split like the batch.
        loss_fn: Called on the last stage as ``loss_fn(output, target)`` for each micro-batch.
        schedule: ``"1f1b"`` starts each backward as early as it can, so a stage keeps the activations of at
            most as many micro-batches as there are stages. ``"gpipe"`` runs all forwards first.
    """
    if schedule not in get_args(PipelineSchedule):
        raise unknown("schedule", schedule, get_args(PipelineSchedule))
    if wrapper_of(model.forward, Runner) is None:
        raise ValueError(f"pipeline_step needs pipeline_parallel on this {type(model).__name__}")
    if not torch.is_grad_enabled():
        raise RuntimeError("pipeline_step computes gradients, but autograd is off")

    def train(call: PipelineCall) -> Tensor:
        def take_rows(x: Tensor, rows: slice) -> Tensor:
            dim = min(call.batch.dim, x.ndim - 1)
            return x.narrow(dim, rows.start, rows.stop - rows.start) if x.ndim else x

        for x in _tree.find(Tensor, target):
            if x.ndim and x.size(min(call.batch.dim, x.ndim - 1)) != call.size:
                raise ValueError(
                    f"the batch has {call.size} samples, but a target has shape {tuple(x.shape)}"
                )
        return call.train(
            lambda out, rows: loss_fn(out, _tree.replace(Tensor, lambda x: take_rows(x, rows), target)),
            schedule,
        )

    args = () if isinstance(inputs, Mapping) else (inputs,) if isinstance(inputs, Tensor) else inputs
    with setting(_training, train):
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
