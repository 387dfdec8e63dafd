"""What a call returns, and what it changes in the model and in its arguments.

Only the last stage gets to the end of a call. So every stage takes back what it changed from the first
block on, and then makes the last one's changes.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import compress, filterfalse, repeat
from operator import attrgetter, ne, not_
from typing import Any

import torch
from torch import Tensor, nn

from surgery._snapshot import Snapshot, follow, set_contents
from surgery._torch import without_torch_function
from surgery._torch.bulk import modules_in, slots_of, write_counts
from surgery._tree import contents
from surgery.comm.group import Group
from surgery.comm.objects import Message, broadcast_tree, pack, unpack
from surgery.pipeline.replay import value_of
from surgery.pipeline.rng import RNGSources
from surgery.sharding.layout import Layout
from surgery.sharding.region import gathered
from surgery.sharding.subclass import DistributedTensor, ShardedTensor
from surgery.sharding.tensor import local_shard

_TRACKS = "track_running_stats"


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
        with without_torch_function():
            frozen = filterfalse(attrgetter("requires_grad"), self.start.tensors)
            self._frozen = list(filterfalse(Tensor.is_inference, frozen))
        self._writes = write_counts(self._frozen)

    def at_first_block(self) -> None:
        """Take the snapshot that the stages have in common: up to the first block, all did the same."""
        if self._inside is not None:
            self._touched, self._inside = [node for node, _, _ in self._inside.changes()], None
        self.state = self._snapshot()

    def written(self) -> list[Tensor]:
        return list(compress(self._frozen, map(ne, write_counts(self._frozen), self._writes)))

    def check_repeatable(self) -> None:
        """Refuse a micro-batch that changed any state. Only the first may fill caches, before the blocks."""
        changes = list((self.start if self._count > 1 else self.state).changes())
        if changes or self.written():
            raise RuntimeError(
                "the call changes its arguments or the model, which each micro-batch would do again. "
                "Use microbatches=1."
            )

    def changes(self) -> list[tuple[Any, Any]]:
        """Nodes and their new contents. A stored tensor that needs a gradient always counts."""
        is_old = map(self.start.paths.keys().__contains__, map(id, self.state.tensors))
        stored = (x for x in compress(self.state.tensors, map(not_, is_old)) if x.requires_grad)
        holders = [node for x in stored if (node := self.state.holder_of(x)) is not None]
        changed = [(node, new) for node, _, new in self.state.changes()]
        return changed + [(node, contents(node)) for node in holders]

    def writes(self) -> list[tuple[Tensor, Tensor]]:
        """Written tensors and their new values. Running statistics always count: no version shows it."""
        buffers = slots_of(modules_in(_norms_in_training(self.model)), parameters=False).tensors
        running = compress(buffers, map(self.state.paths.keys().__contains__, map(id, buffers)))
        return [(x, x.clone()) for x in (*self.written(), *running)]

    def refer(self, value: Any) -> Any:
        """The path of an object that every stage has."""
        is_computed = isinstance(value, DistributedTensor) or (
            isinstance(value, Tensor) and value.requires_grad
        )
        return None if is_computed else self.state.paths.get(id(value)) or None

    def end(self) -> None:
        self.state.restore_contents()
        del self.start, self.state, self._frozen, self._writes, self._inputs

    def _snapshot(self) -> Snapshot:
        is_touched = map(set(map(id, self._touched)).__contains__, map(id, self._blocks))
        return Snapshot(self.root(self._inputs), closed=compress(self._blocks, map(not_, is_touched)))


def _norms_in_training(model: nn.Module) -> Iterator[nn.Module]:
    modules = list(filter(attrgetter("training"), modules_in([model])))
    defaults = map(getattr, map(type, modules), repeat(_TRACKS), repeat(False))
    candidates = compress(modules, map(dict.get, map(vars, modules), repeat(_TRACKS), defaults))
    return filter(attrgetter(_TRACKS), candidates)


class CallResult:
    """Collected on the last stage as a description, and each micro-batch's part of the tensors in it."""

    def __init__(self, watch: Watch, rng: RNGSources) -> None:
        self.watch, self.rng, self.rng_start = watch, rng, rng.states()
        self.parts: list[list[Tensor]] = []
        self.differentiable: list[bool] = []
        self._layouts: list[Layout | None] = []
        self._description = b""

    def add(self, result: Any) -> None:
        watch = self.watch
        message = pack(
            (result, watch.changes(), watch.writes(), self.rng.changed_since(self.rng_start)), watch.refer
        )
        if self.parts and message.data != self._description:
            raise RuntimeError("the micro-batches give results of different kinds. Use microbatches=1.")
        values = [gathered(value_of(x)) for x in message.tensors]
        self._description, self._layouts = (
            message.data,
            [x.spec.layout if isinstance(x, ShardedTensor) else None for x in values],
        )
        self.parts.append(
            [x if layout is None else local_shard(x, layout) for x, layout in zip(values, self._layouts)]
        )

    def share(self, group: Group) -> Sequence[Tensor]:
        """The whole batch's tensors, on every stage."""
        with torch.no_grad():
            parts = zip(self._layouts, zip(*self.parts))
            tensors = [
                shards[0].detach() if layout is None else layout.join(shards) for layout, shards in parts
            ]
        own = self._description, tensors, [x.requires_grad for x in self.parts[0]] if self.parts else []
        self._description, tensors, self.differentiable = broadcast_tree(own, group.size - 1, group)
        return tensors

    def apply(self, tensors: Sequence[Tensor], inputs: Any) -> Any:
        """Make the changes and return the result, with ``tensors`` in their places."""
        root = self.watch.root(inputs)
        result, changes, writes, rng = unpack(Message(self._description, tensors), partial(follow, root))
        for node, new in changes:
            set_contents(node, new)
        for tensor, value in writes:
            tensor.data.copy_(value)
        self.rng.set(rng)
        return result

    def gradients(self, grads: Sequence[Tensor | None], index: int) -> list[Tensor | None]:
        """One micro-batch's part of ``grads``. Of a result that is replicated, the first gets it all."""

        def part(grad: Tensor, layout: Layout | None) -> Tensor | None:
            if layout is None:
                return None if index else grad
            return layout.take(grad, index)

        return [None if grad is None else part(grad, layout) for grad, layout in zip(grads, self._layouts)]
