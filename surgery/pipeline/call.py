"""One call of a staged model: its micro-batches and their schedule."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, Literal

import torch
from torch import Tensor, nn

from surgery import _tree
from surgery._rng import RNG, generators_of, set_state
from surgery._torch import without_torch_function
from surgery._torch.bulk import modules_in
from surgery.comm.failure import Declined, gather_json, raise_together
from surgery.comm.group import Group
from surgery.comm.objects import Link, broadcast_tree, pack
from surgery.comm.waiting import PeerLost
from surgery.layers.batch import Batch
from surgery.pipeline.leaves import Leaves, PlacementCache
from surgery.pipeline.loss import term_of
from surgery.pipeline.microbatch import MicrobatchRun
from surgery.pipeline.placement import Placement
from surgery.pipeline.replay import ReplayLog, value_of
from surgery.pipeline.result import CallResult, CallState
from surgery.sharding.context import Context
from surgery.sharding.gradients.origins import reducer_of
from surgery.sharding.region import Region, gathered

PipelineSchedule = Literal["gpipe", "1f1b"]


@dataclass(frozen=True)
class Stages:
    """What all calls of one model share. Gradients travel in ``back``, so that the directions can cross."""

    model: nn.Module
    placement: Placement
    back: Group
    microbatches: int
    context: Context
    placements: PlacementCache = field(default_factory=PlacementCache)
    #: The devices on which the neighbouring stages have exchanged a tensor in both directions.
    connected: set[torch.device] = field(default_factory=set)
    #: The code of the loss functions that have turned out to need the whole batch at once.
    whole_losses: set[Hashable] = field(default_factory=set)

    @property
    def group(self) -> Group:
        return self.placement.group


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
        self.size = next((x.size(batch.dim) for x in batch.find(args, kwargs)), 1)
        self.count = max(min(stages.microbatches, self.size), 1)
        self.state = CallState(stages.model, list(stages.placement.blocks), self.leaves, self.count)
        self.outcome, self.moves = CallResult(), stages.placement.moves
        self.runs: list[MicrobatchRun] = []
        self._rng_at_error: RNG | None = None
        self._reducer = reducer_of(stages.model)

    def forward(self) -> Sequence[Tensor]:
        """The tensors of the result. ``result`` puts them in their places."""
        with self._running():
            for _ in range(self.count):
                self._forward()
        return self.outcome.share(self.group)

    def result(self, tensors: Sequence[Tensor]) -> Any:
        return self.outcome.apply(self.state.root(self.inputs), tensors)

    def backward(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of the leaves, from those of the result's tensors."""
        if self.moves != self.stages.placement.moves:
            raise RuntimeError(
                "pipeline_parallel has moved blocks to other stages since this call, to follow the order of "
                "another method. Call each method once before the first training step."
            )
        with self._running():
            for index, run in enumerate(self.runs):
                roots = self.outcome.parts.pop(0) if run.is_last else ()
                run.backward(roots, self.outcome.gradients(grads, index), self._reducer)
        return self.leaves.gradients()

    def train(self, loss_of: Callable[[Any], Tensor], schedule: PipelineSchedule) -> Tensor:
        """Forward and backward. ``loss_of`` gets the result, of which one micro-batch is there."""
        ahead = self.count if schedule == "gpipe" else min(self.last - self.group.rank, self.count)
        losses: list[Tensor] = []
        self._connect()
        with self._running():
            for step in range(self.count + ahead):
                if step < self.count:
                    losses += self._forward(loss_of)
                if (index := step - ahead) >= 0:
                    own = losses[index : index + 1]
                    self.runs[index].backward(own, [torch.ones_like(loss) for loss in own], self._reducer)
                    losses[index : index + 1] = [loss.detach() for loss in own]
                    self.down.flush(but=len(self.runs) - index - 1)  # the earlier ones have arrived
                    self.up.flush(but=self.count if schedule == "gpipe" else self.group.size)
        found = zip(self.leaves.tracked, self.leaves.gradients())
        if pairs := [(x, grad) for x, grad in found if grad is not None]:
            torch.autograd.backward(*zip(*pairs))
        self.result(self.outcome.share(self.group))
        total: Tensor = broadcast_tree(sum(losses), self.last, self.group)
        return total

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Put the stand-ins in place, and afterwards raise any stage's error on all of them.

        Inference mode is off inside, because writes are found by the tensors' version counters.
        """
        grad = torch.is_grad_enabled()
        summing = self._reducer.in_stage() if self._reducer else nullcontext()
        with torch.inference_mode(False), torch.set_grad_enabled(grad), self.leaves.replaced(), summing:
            self.inputs = self.leaves.swap_inputs(self.inputs)
            try:
                yield
            finally:
                self.inputs = self.leaves.swap_inputs(self.inputs, back=True)
        self.down.flush()
        self.up.flush()
        errors = [run.error for run in self.runs if run.error]
        error = min(errors, key=lambda error: isinstance(error, Declined), default=None)
        try:
            raise_together(error, self.group, "its pipeline stage")
        except Exception as failure:
            self.leaves.drop_gradients()
            if not isinstance(failure, (Declined, PeerLost)):
                self._continue_generators(error is not None)
            raise

    def _continue_generators(self, has_failed: bool) -> None:
        """From where the first stage that failed has left them, for a caller who catches the error."""
        with suppress(PeerLost):
            source = gather_json(has_failed, self.group).index(True)
            rng = self._rng_at_error or RNG(generators_of(self.inputs))
            for generator, state in zip(rng.sources, broadcast_tree(rng.states, source, self.group)):
                set_state(generator, state)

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

    def _forward(self, loss_of: Callable[[Any], Tensor] | None = None) -> list[Tensor]:
        """Run a micro-batch. On the last stage, keep its result, or else return its term of the loss."""
        state, context = self.state, self.stages.context
        turn = Region(Group.turn(len(self.runs), self.count, context.error), context)
        modules = modules_in([self.stages.model])
        log = ReplayLog(modules, self.leaves, records=self.group.rank < self.last, hooks=self.count == 1)
        self.runs.append(run := MicrobatchRun(self.down, self.up, log, state, turn, self.leaves.stand_ins))
        state.begin(self.inputs)
        result = run.forward(partial(self.batch.call, self.method, *self.inputs, turn.group, context))
        losses = [torch.zeros(())] if loss_of and run.is_last else []
        with run.reporting():
            if self.count > 1:
                state.check_repeatable()
            if run.is_last and not run.failed:
                if loss_of:
                    result = _tree.replace(Tensor, lambda x: gathered(value_of(x)), result)
                    run.check(losses := [term_of(partial(loss_of, result), self.count)])
                self.outcome.add(*state.effects(None if loss_of else result), run.arrived)
                run.check(self.outcome.parts[-1])
        if run.error is not None and self._rng_at_error is None:
            self._rng_at_error = RNG(generators_of(self.inputs))
        with run.reporting():
            state.end(run.failed)
        return losses

    def order_seen(self) -> list[nn.Module]:
        """The longest run of blocks that any stage saw the model call. Collective."""
        blocks = list(self.stages.placement.blocks)
        own = list(map(blocks.index, self.runs[0].called))
        return [blocks[index] for index in max(gather_json(own, self.group), key=len)]
