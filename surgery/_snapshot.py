"""The state that a call can see and change: its arguments, and the attributes of the model."""

import random
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from operator import is_
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from surgery._tree import ATOMS, Attribute, assign, contents

#: The keys that lead from the root to a node.
Path = tuple[Any, ...]
Entries = list[tuple[Any, Any]]

_MOST_ARRAY_BYTES = 1 << 16


def set_contents(node: Any, new: Entries) -> None:
    if isinstance(node, (list, deque)):
        node.clear()
        node.extend(value for _, value in new)
        return
    for key, _ in contents(node):
        if not isinstance(key, Attribute):
            del node[key]
        elif hasattr(node, "__dict__"):
            vars(node).pop(key.name, None)
    for key, value in new:
        assign(node, key, value)


def follow(node: Any, path: Path) -> Any:
    for key in path:
        node = getattr(node, key.name) if isinstance(key, Attribute) else node[key]
    return node


def describe(leaf: Any) -> Any:
    """What must be equal for two values to steer a model alike."""
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device.type
    return (type(leaf), leaf) if isinstance(leaf, ATOMS) else type(leaf)


@dataclass
class _Opaque:
    """State that has no entries to walk, and is saved and put back as a whole."""

    name: str
    get: Callable[[], Any]
    put: Callable[[Any], Any]
    summarize: Callable[[Any], Hashable]
    #: Whether its value may decide which calls a model makes. A generator's is taken not to.
    steers: bool

    def __post_init__(self) -> None:
        self.saved = self.get()
        self.summary = self.summarize(self.saved)

    @staticmethod
    def of(node: Any) -> "_Opaque | None":
        name = getattr(node, "__name__", "") if isinstance(node, ModuleType) else type(node).__name__
        if isinstance(node, torch.Generator):
            return _Opaque(name, node.get_state, node.set_state, lambda _: None, False)
        if isinstance(node, set):
            return _Opaque(name, node.copy, partial(_refill, node), frozenset, True)
        if node is random or type(node) is random.Random:
            return _Opaque(name, node.getstate, node.setstate, tuple, False)
        if name in ("numpy.random", "RandomState"):
            return _Opaque(name, node.get_state, node.set_state, lambda s: (s[1].tobytes(), *s[2:]), False)
        if name == "ndarray" and node.flags.writeable and node.nbytes <= _MOST_ARRAY_BYTES:
            return _Opaque(name, node.copy, partial(node.__setitem__, ...), type(node).tobytes, True)
        return None


def _refill(target: set[Any], members: set[Any]) -> None:
    target.clear()
    target.update(members)


class _Node:
    """A container as it was."""

    def __init__(self, node: Any) -> None:
        self.node, self.contents = node, contents(node)
        self._table = vars(node) if isinstance(node, nn.Module) else node if type(node) is dict else None
        self._keys, self._values = list(self._table or ()), list((self._table or {}).values())

    def new_contents(self) -> Entries | None:
        """None if they are as they were."""
        table = self._table
        if table is not None and list(table) == self._keys and all(map(is_, table.values(), self._values)):
            return None  # the usual answer, at a fraction of the cost
        old, new = self.contents, contents(self.node)
        same = len(new) == len(old) and all(k == key and _same(a, b) for (k, a), (key, b) in zip(old, new))
        return None if same else new


class Snapshot:
    """Everything that can be reached from ``root`` now. Tensors are referred to, not copied.

    With a ``base``, it covers that earlier snapshot too, but walks only what has changed there since.
    A model is large and changes little from call to call. What is inside the ``closed`` objects is left out.

    Attributes:
        signature: Equal for two states that differ only in their tensors' values, given equal bases.
        paths: The path of each object, by its id, for ``follow(snapshot.root, path)``.
        tensors: Those that the walk met.
        iterators: Those that the walk met. They can't be restored.
    """

    def __init__(self, root: Any, base: "Snapshot | None" = None, closed: Iterable[Any] = ()) -> None:
        self.root = root if base is None else base.root_with(root)
        self.paths: dict[int, Path] = {} if base is None else dict(base._numbers)
        self._closed = set(map(id, closed))
        self.tensors: list[Tensor] = []
        self.iterators: list[Any] = []
        self._objects: list[Any] = []
        self._nodes: dict[int, _Node] = {} if base is None else dict(base._nodes)
        sources = (random, sys.modules.get("numpy.random")) if base is None else base._opaque_nodes
        self._opaque_nodes: list[Any] = [source for source in sources if source is not None]

        starts: list[tuple[Path, Any]] = [((), root)]
        if base is not None:
            starts = [((1,), root), *((self.paths[id(node)], node) for node, _, _ in base.changes())]
        signature = self._walk(starts)
        self._opaque = [opaque for node in self._opaque_nodes if (opaque := _Opaque.of(node))]
        self.signature = (*signature, *(opaque.summary for opaque in self._opaque if opaque.steers))

    def _walk(self, starts: list[tuple[Path, Any]]) -> list[Any]:
        self.paths.update((id(node), path) for path, node in starts)
        stack, signature = list(starts), [*(path for path, _ in starts)]
        while stack:
            path, node = stack.pop()
            self._objects.append(node)
            signature.append(describe(node))
            if isinstance(node, Tensor):
                self.tensors.append(node)
            if isinstance(node, Tensor) or id(node) in self._closed:
                continue
            saved = _Node(node)
            if not isinstance(node, tuple):
                self._nodes[id(node)] = saved
            if isinstance(node, Iterator):
                self.iterators.append(node)
            elif not isinstance(node, (dict, tuple, nn.Module)) and _Opaque.of(node):
                self._opaque_nodes.append(node)
            for key, value in saved.contents:
                if isinstance(value, ATOMS):
                    signature.append((key, type(value), value))
                    continue
                signature.append((key, self.paths.get(id(value))))
                if id(value) not in self.paths:
                    self.paths[id(value)] = (*path, key)
                    stack.append((self.paths[id(value)], value))
        return signature

    @cached_property
    def _numbers(self) -> dict[int, Path]:
        return {id(node): (0, number) for number, node in enumerate(self._objects)}

    def holder_of(self, value: Any) -> Any:
        """A mutable node that held ``value``, if there is one."""
        holders = (saved for saved in self._nodes.values() if any(x is value for _, x in saved.contents))
        return next((saved.node for saved in holders), None)

    def root_with(self, root: Any) -> Any:
        """Where the paths of a snapshot of ``root`` with this base start."""
        return self._objects, root

    def changes(self) -> Iterator[tuple[Any, Entries, Entries]]:
        """Each node whose contents have changed since, with the old and the new contents."""
        for saved in self._nodes.values():
            if (new := saved.new_contents()) is not None:
                yield saved.node, saved.contents, new

    def restore_contents(self) -> None:
        for node, old, _ in list(self.changes()):
            set_contents(node, old)

    def restore(self) -> None:
        """Put back the contents of every node, and the state of every generator, set and array."""
        self.restore_contents()
        for opaque in self._opaque:
            opaque.put(opaque.saved)

    def opaque_change(self) -> str | None:
        """The type of a set, an array or a generator, other than torch's, that has changed since."""
        changed = (o for o in self._opaque if o.summarize(o.get()) != o.summary)
        return next((o.name for o in changed), None)

    def substitute(self, replacements: dict[int, Any]) -> None:
        """Put other objects in place of those with the given ids, in every mutable node."""
        for saved in self._nodes.values():
            for key, value in saved.contents:
                if id(value) in replacements:
                    assign(saved.node, key, replacements[id(value)])


def _same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, ATOMS) and describe(a) == describe(b))
