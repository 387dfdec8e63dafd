"""What a call returns, and what it changes in the model and in its arguments.

Only the last stage gets to the end of a call. So every stage takes back what it changed from the first
block on, and then makes the last one's changes.
"""

from collections.abc import Sequence
from itertools import compress
from operator import not_
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from surgery.comm.group import Group
from surgery.comm.objects import broadcast_tree
from surgery.pipeline.changes import StageWatch, stage_root
from surgery.pipeline.leaves import Leaves
from surgery.pipeline.replay import refuse_retained_gradients, value_of
from surgery.pipeline.ties import Ties
from surgery.sharding.foreign import with_class_of, without_class
from surgery.sharding.layout import Layout
from surgery.sharding.region import gathered
from surgery.sharding.subclass import DistributedTensor, ForeignView, ShardedTensor
from surgery.sharding.tensor import local_shard
from surgery.state.effects import Effects
from surgery.state.watch import Change


class CallState:
    """The state of the model and the arguments during one micro-batch after another.

    Each of several micro-batches starts from the same state, and fires the hooks anew.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], leaves: Leaves, count: int) -> None:
        self._model, self._blocks, self._leaves, self._count = model, blocks, leaves, count
        self._begun = 0

    def root(self, inputs: Any) -> dict[str, Any]:
        return stage_root(self._model, self._blocks, inputs, hooks=self._count == 1)

    def begin(self, inputs: Any) -> None:
        self._inputs, self._begun = inputs, self._begun + 1
        self._start = StageWatch(self.root(inputs), self._model, self._leaves)
        if self._begun == 1:
            self._start.doubt(self._model)

    def at_first_block(self) -> None:
        """Take the snapshot that the stages have in common: up to the first block, all did the same."""
        self._was_changed = any(self._start.changes())
        self._common = StageWatch(self.root(self._inputs), self._model, self._leaves)

    def check_repeatable(self) -> None:
        """Refuse what can't be taken back. Only the first micro-batch may fill caches before the blocks."""
        wrote = self._start.written() or self._common.written() or self._leaves.rebound()
        if wrote or (self._was_changed and self._begun > 1):
            raise RuntimeError(
                "the call changes its arguments or the model, which each micro-batch would do again. "
                "Use microbatches=1."
            )

    def effects(self, result: Any) -> tuple[Effects, list[Tensor]]:
        """A tensor that was stored before the first block counts too, if it is this stage's own."""
        common, changes = self._common, self._common.shared_changes()
        is_old = map(self._start.paths.keys().__contains__, map(id, common.tensors))
        stored = filter(self._is_computed, compress(common.tensors, map(not_, is_old)))
        again = [Change(node, [(key, entry)], []) for x in stored for node, key, entry in common.holders(x)]
        changes = changes._replace(nodes=[*again, *changes.nodes])
        return common.effects(result, changes, is_new=self._is_computed)

    def end(self, failed: bool) -> None:
        if not failed and self._begun == 1:
            self._start.trust()
        rebound = self._leaves.rebound()
        self._common.take_back()
        if self._begun < self._count:  # each draws the whole batch's random numbers
            self._start.rng.restore()
        del self._start, self._common, self._inputs
        self._leaves.adopt(rebound)

    def _is_computed(self, x: Any) -> bool:
        is_own = isinstance(x, DistributedTensor) or (isinstance(x, Tensor) and x.requires_grad)
        return is_own and id(x) not in self._start.paths


class CallResult:
    """Collected on the last stage as effects, and each micro-batch's part of the tensors in them."""

    def __init__(self) -> None:
        self.parts: list[list[Tensor]] = []
        self.differentiable: list[bool] = []
        self._layouts: list[Layout | None] = []
        #: By position, a micro-batch of each tensor that has another library's class.
        self._classed: dict[int, Tensor] = {}
        self._ties = Ties([], [])
        self._effects = Effects(b"", (), ())

    def add(self, effects: Effects, tensors: Sequence[Tensor], arrived: Sequence[ref[Tensor]]) -> None:
        """``arrived`` are the tensors that came from the stage before."""
        if self.parts and effects != self._effects:
            raise RuntimeError(
                "the micro-batches give results or make changes of different kinds. Use microbatches=1."
            )
        values = list(map(value_of, tensors))
        refuse_retained_gradients(values)
        if not self.parts:
            self._ties = Ties.of(values, arrived)
        values = list(map(gathered, values))
        self._classed = {index: x for index, x in enumerate(values) if isinstance(x, ForeignView)}
        values = [without_class(x) if isinstance(x, ForeignView) else x for x in values]
        self._effects = effects
        self._layouts = [x.spec.layout if isinstance(x, ShardedTensor) else None for x in values]
        self.parts.append(
            [x if layout is None else local_shard(x, layout) for x, layout in zip(values, self._layouts)]
        )

    def share(self, group: Group) -> Sequence[Tensor]:
        """The whole batch's tensors, on every stage."""
        with torch.no_grad():
            parts = zip(self._layouts, zip(*self.parts))
            tensors = [(shards[0] if each is None else each.join(shards)).detach() for each, shards in parts]
            while self._classed:
                index, like = self._classed.popitem()
                tensors[index] = with_class_of(like, tensors[index])
        tracked = [x.requires_grad for x in self.parts[0]] if self.parts else []
        own = self._effects, self._ties, tensors, tracked
        self._effects, self._ties, tensors, self.differentiable = broadcast_tree(own, group.size - 1, group)
        return tensors

    def apply(self, root: dict[str, Any], tensors: Sequence[Tensor]) -> Any:
        """Make the changes and return the result, with ``tensors`` in their places."""
        tensors = self._ties.restored(tensors)
        return self._effects.play(root, tensors, write=lambda x, value: x.data.copy_(value.detach()))

    def gradients(self, grads: Sequence[Tensor | None], index: int) -> list[Tensor | None]:
        """One micro-batch's part of ``grads``. Of a result that is replicated, the first gets it all."""

        def part(grad: Tensor, layout: Layout | None) -> Tensor | None:
            if layout is None:
                return None if index else grad
            return layout.take(grad, index)

        return [None if grad is None else part(grad, layout) for grad, layout in zip(grads, self._layouts)]
