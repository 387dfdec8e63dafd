"""What a call returns, and what it changes in the model and in its arguments.

Only the last stage gets to the end of a call. So every stage takes back what it changed from the first
block on, and then makes the last one's changes.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surgery._snapshot import Snapshot, follow, set_contents
from surgery._torch import write_count
from surgery._tree import contents
from surgery.comm.group import Group
from surgery.comm.parcel import Parcel, broadcast_tree, pack, unpack
from surgery.pipeline.journal import value_of
from surgery.pipeline.noise import Noise
from surgery.sharding.layout import Layout
from surgery.sharding.region import joined
from surgery.sharding.tensor import DistributedTensor, ShardedTensor, piece


class Watch:
    """The state of the model and the arguments during one micro-batch after another.

    Blocks keep their state to their stage, apart from what ``forward`` sets in them before it calls the
    first. That may be a setting such as a LoRA's scale, which only the last stage gets far enough to reset.
    """

    def __init__(self, model: nn.Module, blocks: Collection[nn.Module]) -> None:
        self.model, self._blocks = model, blocks
        self._inside: Snapshot | None = None
        self._touched: list[Any] = []
        self._count = 0

    def root(self, inputs: Any) -> Any:
        """Where the paths to objects start."""
        return inputs, self.model, self._touched

    def begin(self, inputs: Any) -> None:
        self._inside = None if self._count else Snapshot(list(self._blocks))
        self._inputs, self._count = inputs, self._count + 1
        self.start = self._snapshot()
        self._writes = [(x, write_count(x)) for x in self.start.tensors if not x.requires_grad]

    def at_first_block(self) -> None:
        """Up to here, all stages have done the same."""
        if self._inside is not None:
            self._touched, self._inside = [node for node, _, _ in self._inside.changes()], None
        self.state = self._snapshot()

    def written(self) -> list[Tensor]:
        return [x for x, before in self._writes if write_count(x) != before]

    def check_repeatable(self) -> None:
        """The first micro-batch may fill caches on its way to the blocks."""
        changes = list((self.start if self._count > 1 else self.state).changes())
        if changes or self.written():
            raise RuntimeError(
                "the call changes its arguments or the model, which each micro-batch would do again. "
                "Use microbatches=1."
            )

    def changes(self) -> list[tuple[Any, Any]]:
        """Nodes and their new contents. A stored tensor that needs a gradient always counts."""
        stored = (x for x in self.state.tensors if x.requires_grad and id(x) not in self.start.paths)
        holders = [node for x in stored if (node := self.state.holder_of(x)) is not None]
        changed = [(node, new) for node, _, new in self.state.changes()]
        return changed + [(node, contents(node)) for node in holders]

    def writes(self) -> list[tuple[Tensor, Tensor]]:
        """Tensors and their new values. Running statistics change without counting it."""
        norms = (m for m in self.model.modules() if m.training and getattr(m, "track_running_stats", False))
        running = (x for norm in norms for x in norm.buffers() if id(x) in self.state.paths)
        return [(x, x.clone()) for x in (*self.written(), *running)]

    def refer(self, value: Any) -> Any:
        """The path of an object that every stage has."""
        is_computed = isinstance(value, DistributedTensor) or (
            isinstance(value, Tensor) and value.requires_grad
        )
        return None if is_computed else self.state.paths.get(id(value)) or None

    def end(self) -> None:
        self.state.restore_contents()
        del self.start, self.state, self._writes, self._inputs

    def _snapshot(self) -> Snapshot:
        touched = set(map(id, self._touched))
        return Snapshot(self.root(self._inputs), closed=[m for m in self._blocks if id(m) not in touched])


class Outcome:
    """Collected on the last stage as a description, and each micro-batch's part of the tensors in it."""

    def __init__(self, watch: Watch, noise: Noise) -> None:
        self.watch, self.noise, self.seeds = watch, noise, noise.states()
        self.parts: list[list[Tensor]] = []
        self.differentiable: list[bool] = []
        self._cuts: list[Layout | None] = []
        self._description = b""

    def add(self, result: Any) -> None:
        watch = self.watch
        parcel = pack(
            (result, watch.changes(), watch.writes(), self.noise.drawn_since(self.seeds)), watch.refer
        )
        if self.parts and parcel.data != self._description:
            raise RuntimeError("the micro-batches give results of different kinds. Use microbatches=1.")
        values = [joined(value_of(x)) for x in parcel.tensors]
        self._description, self._cuts = (
            parcel.data,
            [x.cut if isinstance(x, ShardedTensor) else None for x in values],
        )
        self.parts.append([x if cut is None else piece(x, cut) for x, cut in zip(values, self._cuts)])

    def share(self, group: Group) -> Sequence[Tensor]:
        """The whole batch's tensors, on every stage."""
        with torch.no_grad():
            parts = zip(self._cuts, zip(*self.parts))
            tensors = [pieces[0].detach() if cut is None else cut.join(pieces) for cut, pieces in parts]
        own = self._description, tensors, [x.requires_grad for x in self.parts[0]] if self.parts else []
        self._description, tensors, self.differentiable = broadcast_tree(own, group.size - 1, group)
        return tensors

    def apply(self, tensors: Sequence[Tensor], inputs: Any) -> Any:
        """Make the changes and return the result, with ``tensors`` in their places."""
        root = self.watch.root(inputs)
        result, changes, writes, noise = unpack(Parcel(self._description, tensors), partial(follow, root))
        for node, new in changes:
            set_contents(node, new)
        for tensor, value in writes:
            tensor.data.copy_(value)
        self.noise.set(noise)
        return result

    def gradients(self, grads: Sequence[Tensor | None], index: int) -> list[Tensor | None]:
        """One micro-batch's part. A tensor that all give alike counts once."""

        def part(grad: Tensor, cut: Layout | None) -> Tensor | None:
            if cut is None:
                return None if index else grad
            return cut.take(grad, index)

        return [None if grad is None else part(grad, cut) for grad, cut in zip(grads, self._cuts)]
