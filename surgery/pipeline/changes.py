"""Which of the changes that a call makes go to the other stages."""

from collections.abc import Callable, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from surgery._snapshot import set_contents
from surgery._torch.bulk import modules_in, running_statistics
from surgery._tree import ATOMS, find
from surgery.comm.simulation import has_values
from surgery.pipeline.leaves import Leaves
from surgery.state.effects import Effects
from surgery.state.watch import HOOKS, OPTIONAL, Change, Changes, Watch, root_of

_PLAIN = frozenset({Tensor, nn.Parameter})
_MOST_COMPARED_BYTES = 1 << 18


def stage_root(
    module: nn.Module | None, blocks: Sequence[nn.Module], inputs: Any, hooks: bool
) -> dict[str, Any]:
    """Where the paths start for a call of ``module``, which is the model, one of ``blocks``, or None."""
    root = root_of(module, inputs, hooks=hooks) | {OPTIONAL: blocks}
    return root | {"module": None} if module in blocks[:1] else root


class StageWatch(Watch):
    """A watch on a call of ``module``, which passes over the weights that are placed on a stage.

    What a block or a hook keeps that can't be pickled, such as a compiled kernel or a device's event, stays
    on its stage.
    """

    def __init__(self, root: dict[str, Any], module: nn.Module | None, leaves: Leaves) -> None:
        super().__init__(root, code=module is not None)
        self._leaves = leaves
        if leaves.doubtful and module is not None:
            self._copy_doubtful()

    def doubt(self, model: nn.Module) -> None:
        """Choose the tensors that a call compares by value. That waits for the device, so they are few.

        They are the small ones that the model holds, until a call has left them alone. Running statistics
        stay in doubt, since a later call may take other paths.
        """
        leaves, tensors = self._leaves, _by_address(self.tensors)
        buffers = _by_address(running_statistics(modules_in([model])))
        inputs = _by_address(list(find(Tensor, self.root["inputs"])))
        new = leaves.unplaced(list(map(tensors.__getitem__, tensors.keys() - leaves.quiet - inputs.keys())))
        small = [x for x in new if x.nbytes <= _MOST_COMPARED_BYTES and x.is_leaf]
        leaves.doubtful = {*_by_address([*small, *leaves.unplaced(list(buffers.values()))])}
        self._addresses = tensors.keys()
        self._copy_doubtful()

    def trust(self) -> None:
        self._leaves.quiet.clear()
        self._leaves.quiet.update(self._addresses - _by_address(self.written()).keys())

    def _copy_doubtful(self) -> None:
        if self._leaves.doubtful and not self._copies:
            tensors = _by_address(self.tensors)
            self.keep_copies(x for address, x in tensors.items() if address in self._leaves.doubtful)

    def shared_changes(self) -> Changes:
        changes = self.all_changes(self._leaves.unplaced(self.written()))
        nodes = (self._without(change, self._stays) for change in changes.nodes)
        return changes._replace(nodes=[self._without(change, self._is_placed) for change in nodes])

    def effects(
        self, result: Any, changes: Changes, **options: Callable[[Any], Any]
    ) -> tuple[Effects, list[Tensor]]:
        effects, tensors = Effects.capture(self, result, changes, **options)
        if effects.classes:
            raise TypeError(
                f"a {effects.classes[0].__name__} has to go to another pipeline stage, but it can't be "
                "pickled, since its class is defined in a function"
            )
        return effects, tensors

    def take_back(self) -> None:
        """Undo what the last stage's effects will replace. A hook may be one that only this rank has."""
        for node, old, new in list(self.changes()):
            if self.paths[id(node)][0] != HOOKS:
                change = Change.between(node, old, new)
                kept = [entry for entry in change.entries if self._stays(node, *entry)]
                set_contents(node, new if kept and change.removed is None else old)
                Change(node, kept, []).apply()
        self.restore_states()

    def _without(self, change: Change, is_local: Callable[[Any, Any, Any], bool]) -> Change:
        entries = [entry for entry in change.entries if not is_local(change.node, *entry)]
        if change.removed is None and len(entries) < len(change.entries):  # a list goes whole or not at all
            return Change(change.node, [], [])
        return change._replace(entries=entries)

    def _is_placed(self, node: Any, key: Any, _: Any) -> bool:
        return self._leaves.places(node, key)

    def _stays(self, node: Any, _: Any, value: Any) -> bool:
        place = self.paths[id(node)][0]
        if place not in (HOOKS, OPTIONAL) or isinstance(value, (Tensor, *ATOMS)):
            return False
        try:
            self.effects(value, Changes())
        except TypeError:  # another stage may look for a block's tensors, so they must not stay behind
            return place == HOOKS or next(find(Tensor, value), None) is None
        return False


def _by_address(tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    """The plain ones. An address is what a weight and its stand-ins in different calls have in common."""
    if not has_values():
        return {}
    plain = list(compress(tensors, map(_PLAIN.__contains__, map(type, tensors))))
    plain = list(compress(plain, map(is_, map(attrgetter("layout"), plain), repeat(torch.strided))))
    return dict(zip(map(Tensor.data_ptr, plain), plain))
