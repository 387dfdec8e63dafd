"""Finding what a call changes."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain, compress, count, filterfalse
from operator import attrgetter, ne
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surgery._code import Hooks, is_users, remove, store
from surgery._rng import generators_of, set_state
from surgery._snapshot import Entries, Snapshot, is_same, refill, set_contents
from surgery._torch import without_torch_function
from surgery._torch.bulk import distinct, hook_tables, modules_in, write_counts

#: The key in a root under which the hooks are. Some ranks may have hooks that others lack.
HOOKS = "hooks"
#: Another key below which the ranks may differ. What a rank lacks there, it does not change.
OPTIONAL = "optional"


def root_of(module: nn.Module | None, inputs: Any, *, hooks: bool = True) -> dict[str, Any]:
    """All that a call of ``module`` can reach. Equal paths from it mean the same on every rank."""
    modules = modules_in([module] if module is not None else [])
    classes = dict.fromkeys(
        chain.from_iterable(map(attrgetter("__mro__"), dict.fromkeys(map(type, modules))))
    )
    return {
        "inputs": inputs,
        "module": module,
        "generators": generators_of(inputs),
        "classes": {cls.__qualname__: cls for cls in filter(is_users, classes)},
        HOOKS: _hooks_of(modules) if hooks else None,
    }


def _hooks_of(modules: Sequence[nn.Module]) -> Hooks:
    tables, found, seen = hook_tables(modules), Hooks(), Counter[tuple[int, str]]()
    for index, table in compress(zip(count(), tables), tables):
        for hook in table.values():
            seen[name := (index, getattr(hook, "__qualname__", type(hook).__qualname__))] += 1
            found[name, seen[name]] = hook
    return found


class Change(NamedTuple):
    """New ``entries`` for a node, and the keys that it loses. With None it loses all others."""

    node: Any
    entries: Entries
    removed: list[Any] | None

    @staticmethod
    def between(node: Any, old: Entries, new: Entries) -> "Change":
        was, now = dict(old), dict(new)
        in_order = [*(key for key in was if key in now), *(key for key in now if key not in was)] == [*now]
        if isinstance(node, (list, deque)) or (isinstance(node, dict) and not in_order):
            return Change(node, new, None)
        entries = [(key, value) for key, value in new if key not in was or not is_same(was[key], value)]
        return Change(node, entries, [key for key in was if key not in now])

    def apply(self) -> None:
        if self.removed is None:
            set_contents(self.node, self.entries)
            return
        for key in self.removed:
            with suppress(LookupError, AttributeError):  # a hook may have run here too
                remove(self.node, key)
        for key, value in self.entries:
            store(self.node, key, value)


class Changes(NamedTuple):
    """What a call has changed. The lists after the first pair an object with its new state."""

    nodes: Sequence[Change] = ()
    #: Sets and arrays.
    refills: Sequence[tuple[Any, Any]] = ()
    generators: Sequence[tuple[Any, bytes]] = ()
    #: Tensors that were modified in place.
    writes: Sequence[tuple[Tensor, Tensor]] = ()

    def apply(self, write: Callable[[Tensor, Tensor], object]) -> None:
        """An object that is None is one that this rank does not have."""
        for change in self.nodes:
            if change.node is not None:
                change.apply()
        puts: list[Callable[[Any, Any], object]] = [refill, set_state, write]
        for pairs, put in zip((self.refills, self.generators, self.writes), puts):
            for target, state in pairs:
                if target is not None:
                    put(target, state)


def node_changes(before: Snapshot) -> list[Change]:
    return [Change.between(*change) for change in before.changes()]


class Watch(Snapshot):
    """A snapshot that goes on into code, and notices writes to tensors other than inference tensors.

    ``keep_copies`` is for the writes that torch does not count, such as a batch norm's and those through
    ``.data``. To compare the copies is to wait for the device.
    """

    def __init__(self, root: Any, *, code: bool = True) -> None:
        super().__init__(root, code=code)
        self.count_writes()
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._compared: list[tuple[Tensor, Tensor]] = []

    def count_writes(self) -> None:
        """Start again from now."""
        with without_torch_function():
            self._counting = list(filterfalse(Tensor.is_inference, self.tensors))
            self._counts = write_counts(self._counting)

    def take_copies(self) -> dict[int, Tensor]:
        """Hand them over, by the ids of their originals."""
        copies, self._copies, self._compared = self._copies, [], []
        return {id(x): copy for x, copy in copies}

    def keep_copies(self, tensors: Iterable[Tensor], *, compare: bool = True) -> None:
        """Without ``compare``, they only serve to undo the writes that torch counts."""
        plain = [x for x in tensors if type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided]
        plain = list(filterfalse(attrgetter("is_meta"), plain))
        self._copies += (pairs := list(zip(plain, map(Tensor.clone, map(Tensor.detach, plain)))))
        self._compared += pairs if compare else []

    def copy_inference_tensors(self) -> None:
        """So that ``written`` covers them too, weights apart."""
        self.keep_copies([x for x in self.tensors if type(x) is Tensor and x.is_inference()])

    def written(self) -> list[Tensor]:
        with without_torch_function():
            found = distinct([*compress(self._counting, map(ne, write_counts(self._counting), self._counts))])
        differing = (x for x, copy in self._compared if id(x) not in found and not x.equal(copy))
        return [*found.values(), *differing]

    def restore_values(self) -> bool:
        """Undo the writes to tensors, if it has copies of them all."""
        copies, written = {id(x): copy for x, copy in self._copies}, self.written()
        if any(id(x) not in copies or x.shape != copies[id(x)].shape for x in written):
            return False
        for x in written:
            x.data.copy_(copies[id(x)])
        return True

    def all_changes(self, written: Iterable[Tensor]) -> Changes:
        """With copies of the tensors that were ``written``, as far as other ranks are to learn of them."""
        refills = [(node, node.copy()) for node in self.refilled()]
        return Changes(node_changes(self), refills, self.rng.changes(), [(x, x.clone()) for x in written])
