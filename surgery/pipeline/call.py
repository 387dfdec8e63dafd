"""One call of a staged model: its micro-batches and their schedule."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, filterfalse, repeat
from operator import attrgetter, eq
from typing import Any, Literal

import torch
from torch import Tensor, nn

from surgery import _tree
from surgery._rng import generators_of
from surgery._torch import without_torch_function
from surgery._torch.bulk import for_each, modules_in, slots_of
from surgery.comm.collectives import widened
from surgery.comm.group import Group
from surgery.comm.host import gather_text
from surgery.comm.intervals import even_intervals
from surgery.comm.objects import Link, broadcast_tree, pack
from surgery.layers.batch import Batch
from surgery.pipeline.leaves import Leaves, PlacementCache
from surgery.pipeline.microbatch import MicrobatchRun
from surgery.pipeline.replay import ReplayLog, value_of
from surgery.pipeline.result import CallResult, Watch
from surgery.pipeline.rng import RNGSources
from surgery.sharding.context import Context
from surgery.sharding.region import Region, gathered
from surgery.sharding.subclass import ShardedTensor
from surgery.sharding.tensor import local_shard

PipelineSchedule = Literal["gpipe", "1f1b"]


@dataclass(frozen=True)
class Stages:
    """What all calls of one model share. Gradients travel in ``back``, so that the directions can cross."""

    model: nn.Module
    blocks: Mapping[nn.Module, int]
    group: Group
    back: Group
    microbatches: int
    context: Context
    placements: PlacementCache = field(default_factory=PlacementCache)
    #: The devices on which the neighbouring stages have exchanged a tensor in both directions.
    connected: set[torch.device] = field(default_factory=set)


class PipelineCall:
    """One call on one stage. Its methods are collective, and an error on one stage is raised on all."""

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
        self.leaves = Leaves(stages.model, self.inputs, stages.group, stages.placements)
        self.outcome = CallResult(Watch(stages.model, stages.blocks), RNGSources(generators_of(self.inputs)))
        self.size = next((x.size(batch.dim) for x in batch.find(args, kwargs)), 1)
        self.count = max(min(stages.microbatches, self.size), 1)
        self.runs: list[MicrobatchRun] = []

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

    def train(self, loss_of: Callable[[Any, slice], Tensor], schedule: PipelineSchedule) -> Tensor:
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
        """Put the stand-ins in place, and afterwards raise any stage's error on all of them.

        Inference mode is off inside, because writes are found by the tensors' version counters.
        """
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
        with without_torch_function():
            used = dict.fromkeys(map(attrgetter("device"), self.leaves.tracked))
        devices = [device for device in used if device.type != "cpu" and device not in self.stages.connected]
        for link, step in ((self.down, 1), (self.up, -1)) if devices else ():
            if 0 <= self.group.rank - step <= self.last:
                link.receive(self.group.rank - step)
            if 0 <= self.group.rank + step <= self.last:
                link.send(pack([torch.zeros(1, device=device) for device in devices]), self.group.rank + step)
            link.flush()
        self.stages.connected.update(devices)

    def _finish(self) -> Sequence[Tensor]:
        self._share_counters()
        return self.outcome.share(self.group)

    def _share_counters(self) -> None:
        """Broadcast the blocks' scalar buffers. They can't be placed on a stage, so each has a copy."""
        blocks = self.stages.blocks
        for stage in range(self.group.size):
            training = filter(
                attrgetter("training"), compress(blocks, map(eq, blocks.values(), repeat(stage)))
            )
            buffers = slots_of(modules_in(training), parameters=False).tensors
            with without_torch_function():
                counters = list(filterfalse(attrgetter("ndim"), buffers))
            kinds = list(map(attrgetter("dtype", "device"), counters))
            for kind in dict.fromkeys(kinds):
                alike = list(map(attrgetter("data"), compress(counters, map(eq, kinds, repeat(kind)))))
                for_each(Tensor.copy_, alike, broadcast_tree(torch.stack(alike), stage, self.group).unbind())

    def _forward(self, keep_result: bool) -> tuple[MicrobatchRun, Any]:
        outcome, watch, context = self.outcome, self.outcome.watch, self.stages.context
        turn = Region(Group.turn(len(self.runs), self.count, context.error), context)
        log = ReplayLog(modules_in([self.stages.model]), outcome.rng, self.group.rank < self.last)
        self.runs.append(run := MicrobatchRun(self.down, self.up, log, watch, turn, self.leaves.stand_ins))
        outcome.rng.set(outcome.rng_start)  # each micro-batch draws the whole batch's random numbers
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

    def _loss(
        self, run: MicrobatchRun, loss_of: Callable[[Any, slice], Tensor], result: Any, rows: slice
    ) -> Tensor:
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
    tensor = gathered(value_of(tensor))
    return local_shard(tensor, tensor.spec.layout) if isinstance(tensor, ShardedTensor) else tensor
