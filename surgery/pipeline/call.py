"""One call of a staged model: its micro-batches and their schedule."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from surgery import _tree
from surgery.comm.agreement import generators_of
from surgery.comm.collectives import even_intervals, widened
from surgery.comm.group import Group
from surgery.comm.messages import gather_text
from surgery.comm.parcel import Link, broadcast_tree, pack
from surgery.layers.batch import Batch
from surgery.pipeline.journal import Journal, value_of
from surgery.pipeline.leaves import Leaves
from surgery.pipeline.noise import Noise
from surgery.pipeline.outcome import Outcome, Watch
from surgery.pipeline.run import Run
from surgery.sharding.context import Context
from surgery.sharding.region import Region, joined
from surgery.sharding.tensor import ShardedTensor, piece

Schedule = Literal["gpipe", "1f1b"]


@dataclass(frozen=True)
class Stages:
    """What all calls of one model share. Gradients travel in ``back``, so that the directions can cross."""

    model: nn.Module
    blocks: Mapping[nn.Module, int]
    group: Group
    back: Group
    microbatches: int
    context: Context


class Call:
    """The methods are collective, and an error on one stage is raised on all."""

    def __init__(
        self,
        stages: Stages,
        batch: Batch,
        method: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.stages, self.batch, self.method, self.inputs = stages, batch, method, (args, kwargs)
        self.group, self.last = stages.group, stages.group.size - 1
        self.down, self.up = Link(stages.group), Link(stages.back)
        self.leaves = Leaves(stages.model, self.inputs, stages.group)
        self.outcome = Outcome(Watch(stages.model, stages.blocks), Noise(generators_of(self.inputs)))
        self.size = next((x.size(batch.dim) for x in batch.find(args, kwargs)), 1)
        self.count = max(min(stages.microbatches, self.size), 1)
        self.runs: list[Run] = []

    def forward(self) -> Sequence[Tensor]:
        """The tensors of the result. ``result`` puts them in their places."""
        with self._running():
            for _ in range(self.count):
                self._forward(keep_result=True)
        return self._finish()

    def result(self, tensors: Sequence[Tensor]) -> Any:
        return self.outcome.apply(tensors, self.inputs)

    def backward(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of the leaves, from those of the result's tensors."""
        with self._running():
            for index, run in enumerate(self.runs):
                roots = self.outcome.parts.pop(0) if run.is_last else ()
                run.backward(roots, self.outcome.gradients(grads, index))
        return self.leaves.gradients()

    def train(self, loss_of: Callable[[Any, slice], Tensor], schedule: Schedule) -> Tensor:
        """Forward and backward. ``loss_of`` gets a micro-batch's result and its rows."""
        rows = even_intervals((0, self.size), self.count)
        ahead = self.count if schedule == "gpipe" else min(self.last - self.group.rank, self.count)
        losses: list[Tensor] = []
        self._connect()
        with self._running():
            for step in range(self.count + ahead):
                if step < self.count:
                    run, result = self._forward(keep_result=False)
                    if run.is_last:
                        losses.append(self._loss(run, loss_of, result, slice(*rows[step])))
                    del result
                if (index := step - ahead) >= 0:
                    own = losses[index : index + 1]
                    self.runs[index].backward(own, [torch.ones_like(loss) for loss in own])
                    losses[index : index + 1] = [loss.detach() for loss in own]
                    self.down.flush(but=len(self.runs) - index - 1)  # the earlier ones have arrived
                    self.up.flush(but=self.count if schedule == "gpipe" else self.group.size)
        found = zip(self.leaves.tracked, self.leaves.gradients())
        if pairs := [(x, grad) for x, grad in found if grad is not None]:
            torch.autograd.backward(*zip(*pairs))
        self.result(self._finish())
        total: Tensor = broadcast_tree(sum(losses), self.last, self.group)
        return total

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Writes are found by their counts, which inference mode does not keep."""
        grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad), self.leaves.replaced():
            self.inputs = self.leaves.swap_inputs(self.inputs)
            try:
                yield
            finally:
                self.inputs = self.leaves.swap_inputs(self.inputs, back=True)
        self.down.flush()
        self.up.flush()
        error = next((run.error for run in self.runs if run.error), None)
        texts = gather_text(f"{type(error).__name__}: {error}" if error else "", self.group)
        if any(texts):
            self.leaves.drop_gradients()
        if error:
            raise error
        for stage, text in enumerate(texts):
            if text:
                raise RuntimeError(f"pipeline stage {stage} raised {text}")

    def _connect(self) -> None:
        """NCCL connects two ranks on first use, and may hang if it does so while another send is pending."""
        devices = dict.fromkeys(x.device for x in self.leaves.tracked if x.device != torch.device("cpu"))
        for link, step in ((self.down, 1), (self.up, -1)) if devices else ():
            if 0 <= self.group.rank - step <= self.last:
                link.receive(self.group.rank - step)
            if 0 <= self.group.rank + step <= self.last:
                link.send(pack([torch.zeros(1, device=device) for device in devices]), self.group.rank + step)
            link.flush()

    def _finish(self) -> Sequence[Tensor]:
        # A buffer with no dims can't be placed, so every stage has a copy to keep up to date.
        for block, stage in self.stages.blocks.items():
            if block.training and (counters := [x for x in block.buffers() if not x.ndim]):
                for counter, value in zip(counters, broadcast_tree(counters, stage, self.group)):
                    counter.data.copy_(value)
        return self.outcome.share(self.group)

    def _forward(self, keep_result: bool) -> tuple[Run, Any]:
        outcome, watch, context = self.outcome, self.outcome.watch, self.stages.context
        turn = Region(Group.turn(len(self.runs), self.count, context.error), context)
        journal = Journal(list(self.stages.model.modules()), outcome.noise, self.group.rank < self.last)
        self.runs.append(run := Run(self.down, self.up, journal, watch, turn, self.leaves.stand_ins))
        outcome.noise.set(outcome.seeds)  # each micro-batch draws the whole batch's noise
        watch.begin(self.inputs)
        result = run.forward(partial(self.batch.call, self.method, *self.inputs, turn.group, context))
        with run.reporting():
            self.leaves.adopt_rebound()
            if self.count > 1:
                watch.check_repeatable()
            if run.is_last and not run.failed:
                outcome.add(result if keep_result else None)
                run.check(outcome.parts[-1])
        watch.end()
        return run, result

    def _loss(self, run: Run, loss_of: Callable[[Any, slice], Tensor], result: Any, rows: slice) -> Tensor:
        """The micro-batch's share of the mean."""
        with run.reporting():
            if not run.failed:
                loss = loss_of(_tree.replace(Tensor, _own_rows, result), rows)
                if not isinstance(loss, Tensor) or loss.numel() != 1:
                    raise TypeError(f"loss_fn must return a tensor with one element, not {loss!r}")
                run.check([loss])
                return widened(loss).reshape(()) * ((rows.stop - rows.start) / self.size)
        return torch.zeros(())


def _own_rows(tensor: Tensor) -> Tensor:
    tensor = joined(value_of(tensor))
    return piece(tensor, tensor.cut) if isinstance(tensor, ShardedTensor) else tensor
