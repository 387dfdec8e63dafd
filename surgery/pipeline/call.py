"""One call of a staged model: its micro-batches, their schedule, and the result that every rank gets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from surgery import _tree
from surgery._snapshot import Snapshot, follow, set_contents
from surgery._torch import write_count
from surgery.comm.agreement import gather_text, generators_of
from surgery.comm.collectives import even_intervals, widened
from surgery.comm.group import Group
from surgery.comm.parcel import Link, Parcel, broadcast_tree, pack, unpack
from surgery.layers.batch import Batch
from surgery.pipeline.journal import Journal, value_of
from surgery.pipeline.leaves import Leaves
from surgery.pipeline.noise import Noise
from surgery.pipeline.run import Run
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout
from surgery.sharding.region import Region, joined
from surgery.sharding.tensor import DistributedTensor, ShardedTensor, piece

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
        self.links = Link(stages.group), Link(stages.back)
        self.leaves = Leaves(stages.model, self.inputs, stages.group)
        self.modules = list(stages.model.modules())
        self.noise = Noise(generators_of(self.inputs))
        self._seeds = self.noise.states()
        #: What is inside the blocks, and the objects there that the code before the blocks has changed.
        self._inside: Snapshot | None = None
        self._touched: list[Any] = []
        self.size = next((x.size(batch.dim) for x in batch.find(args, kwargs)), 1)
        self.count = max(min(stages.microbatches, self.size), 1)
        self.runs: list[Run] = []
        #: On the last stage, each micro-batch's part of the result's tensors, and how these are cut.
        self.outputs: list[list[Tensor]] = []
        self.cuts: list[Layout | None] = []
        self.differentiable: list[bool] = []
        self._outcome = b""

    def forward(self) -> Sequence[Tensor]:
        """The tensors of the result. ``result`` puts them in their places."""
        with self._running():
            for _ in range(self.count):
                self._forward(keep_result=True)
        return self._share_outcome()

    def result(self, tensors: Sequence[Tensor]) -> Any:
        """The result, with the changes that it came with to the model, the arguments and the generators."""
        root = (*self.inputs, self.stages.model, self._touched)
        result, changes, writes, noise = unpack(
            Parcel(self._outcome, tensors), lambda path: follow(root, path)
        )
        for node, new in changes:
            set_contents(node, new)
        for tensor, value in writes:
            tensor.data.copy_(value)
        self.noise.set(noise)
        return result

    def backward(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of the leaves, from those of the result's tensors."""
        with self._running():
            for index, run in enumerate(self.runs):
                if not run.is_last:
                    run.backward()
                    continue
                own = [_part(grad, cut, index) for grad, cut in zip(grads, self.cuts)]
                run.backward(self.outputs[index], own)
        self.outputs.clear()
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
                    self.links[0].flush(
                        but=len(self.runs) - index - 1
                    )  # these have arrived, so waiting can't block
                    self.links[1].flush(but=self.count if schedule == "gpipe" else self.group.size)
        pairs = [
            (x, grad) for x, grad in zip(self.leaves.tracked, self.leaves.gradients()) if grad is not None
        ]
        if pairs:
            torch.autograd.backward(*zip(*pairs))
        self.result(self._share_outcome())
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
        for link in self.links:
            link.flush()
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
        for link, step in zip(self.links, (1, -1)) if devices else ():
            if 0 <= self.group.rank - step <= self.last:
                link.receive(self.group.rank - step)
            if 0 <= self.group.rank + step <= self.last:
                link.send(pack([torch.zeros(1, device=device) for device in devices]), self.group.rank + step)
            link.flush()

    def _share_counters(self) -> None:
        """A buffer with no dims can't be placed, so every stage has a copy to keep up to date."""
        for block, stage in self.stages.blocks.items():
            if counters := [x for x in block.buffers() if not x.ndim] if block.training else []:
                for counter, value in zip(counters, broadcast_tree(counters, stage, self.group)):
                    counter.data.copy_(value)

    def _share_outcome(self) -> Sequence[Tensor]:
        self._share_counters()
        with torch.no_grad():
            parts = zip(self.cuts, zip(*self.outputs))
            own = [pieces[0].detach() if cut is None else cut.join(pieces) for cut, pieces in parts]
        tracked = [x.requires_grad for x in self.outputs[0]] if self.outputs else []
        shared = broadcast_tree((self._outcome, own, tracked), self.last, self.group)
        self._outcome, own, self.differentiable = shared
        return own

    def _watch(self) -> Snapshot:
        """A stage's blocks keep their state to themselves, apart from what ``forward`` sets in all of them.

        That may be a setting such as a LoRA's scale, which only the last stage gets far enough to reset.
        """
        root, touched = (*self.inputs, self.stages.model, self._touched), set(map(id, self._touched))
        return Snapshot(root, closed=[block for block in self.stages.blocks if id(block) not in touched])

    def _at_first_block(self) -> Snapshot:
        if self._inside is not None:
            self._touched, self._inside = [node for node, _, _ in self._inside.changes()], None
        return self._watch()

    def _forward(self, keep_result: bool) -> tuple[Run, Any]:
        index, context = len(self.runs), self.stages.context
        turn = Group.turn(index, self.count, context.error)
        journal = Journal(self.modules, self.noise, records=self.group.rank < self.last)
        run = Run(
            self.group,
            self.links,
            journal,
            self._at_first_block,
            {"turn": Region(turn, context)},
            self.leaves.stand_ins,
        )
        self.runs.append(run)
        self.noise.set(self._seeds)  # each micro-batch draws the whole batch's noise
        if not index:
            self._inside = Snapshot(list(self.stages.blocks))

        start = self._watch()
        counts = [(x, write_count(x)) for x in start.tensors if not x.requires_grad]
        result = run.forward(self.batch.call, (self.method, *self.inputs, turn, context), {})
        assert run.state is not None
        written = [x for x, before in counts if write_count(x) != before]
        with run.reporting():
            self.leaves.adopt_rebound()
            if self.count > 1 and (written or next((start if index else run.state).changes(), None)):
                raise RuntimeError(
                    "the call changes its arguments or the model, which each micro-batch would do again. "
                    "Use microbatches=1."
                )
            if run.is_last and not run.failed:
                self._keep(run, start, run.state, result if keep_result else None, written)
        run.state.restore_contents()  # all stages then take the last one's changes
        run.state = None
        return run, result

    def _keep(self, run: Run, start: Snapshot, state: Snapshot, result: Any, written: list[Tensor]) -> None:
        """Take the last stage's outcome apart, into a description and this micro-batch's tensors."""

        def refer(value: Any) -> Any:
            travels = isinstance(value, Tensor) and (
                value.requires_grad or isinstance(value, DistributedTensor)
            )
            return None if travels else state.paths.get(id(value)) or None

        norms = [m for m in self.modules if m.training and getattr(m, "track_running_stats", False)]
        written = [*written, *(x for norm in norms for x in norm.buffers() if id(x) in state.paths)]
        changes = [(node, new) for node, _, new in state.changes()]
        # A tensor that needs a gradient, and was stored before the blocks, must be part of the result too.
        stored = (x for x in state.tensors if x.requires_grad and id(x) not in start.paths)
        holders = (state.holder_of(x) for x in stored)
        changes += [(node, _tree.contents(node)) for node in holders if node is not None]
        noise = self.noise.drawn_since(self._seeds)
        parcel = pack((result, changes, [(x, x.clone()) for x in written], noise), refer)
        values = [joined(value_of(x)) for x in parcel.tensors]
        self.cuts = [x.cut if isinstance(x, ShardedTensor) else None for x in values]
        self.outputs.append([x if cut is None else piece(x, cut) for x, cut in zip(values, self.cuts)])
        run.check(self.outputs[-1])
        if self._outcome not in (b"", parcel.data):
            raise RuntimeError("the micro-batches give results of different kinds. Use microbatches=1.")
        self._outcome = parcel.data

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


def _part(grad: Tensor | None, cut: Layout | None, index: int) -> Tensor | None:
    """A tensor that all micro-batches give alike counts once."""
    if grad is None or cut is None:
        return None if index else grad
    return cut.take(grad, index)
