"""The state that a call can see and change: its arguments, and the attributes of the model."""

import random
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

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


class Snapshot:
    """Everything that can be reached from ``root`` now. Tensors are referred to, not copied.

    Attributes:
        signature: Equal for two states that differ only in their tensors' values.
        paths: The path of each object, by its id.
        iterators: Those that were met. They can't be restored.
    """

    def __init__(self, root: Any) -> None:
        self.root = root
        self.paths: dict[int, Path] = {}
        self.tensors: list[Tensor] = []
        self._nodes: list[tuple[Any, Entries]] = []
        self._opaque = [_Opaque.of(source) for source in (random, sys.modules.get("numpy.random")) if source]
        self.iterators: list[Any] = []
        signature: list[Any] = []
        stack: list[tuple[Path, Any]] = [((), root)]
        while stack:
            path, node = stack.pop()
            if id(node) in self.paths:
                signature.append(self.paths[id(node)])
                continue
            self.paths[id(node)] = path
            signature.append(describe(node))
            if isinstance(node, Tensor):
                self.tensors.append(node)
                continue
            if isinstance(node, Iterator):
                self.iterators.append(node)
            elif opaque := _Opaque.of(node):
                self._opaque.append(opaque)
                signature.append(opaque.summary if opaque.steers else None)
            self._nodes.append((node, inside := contents(node)))
            for key, value in inside:
                if isinstance(value, ATOMS):
                    signature.append((key, type(value), value))
                else:
                    signature.append(key)
                    stack.append(((*path, key), value))
        self.signature = tuple(signature)

    def changes(self) -> Iterator[tuple[Any, Entries, Entries]]:
        """Each node whose contents have changed since, with the old and the new contents."""
        for node, old in self._nodes:
            new = contents(node)
            if len(new) != len(old) or not all(
                k == key and _same(a, b) for (k, a), (key, b) in zip(old, new)
            ):
                yield node, old, new

    def restore_contents(self) -> None:
        for node, old, _ in list(self.changes()):
            set_contents(node, old)

    def restore(self) -> None:
        """Put back the contents of every node, and the state of every generator, set and array."""
        self.restore_contents()
        for opaque in filter(None, self._opaque):
            opaque.put(opaque.saved)

    def opaque_change(self) -> str | None:
        """The type of a set, an array or a generator, other than torch's, that has changed since."""
        changed = (o for o in filter(None, self._opaque) if o.summarize(o.get()) != o.summary)
        return next((o.name for o in changed), None)

    def substitute(self, replacements: dict[int, Any]) -> None:
        """Put other objects in place of those with the given ids, in every mutable node."""
        for node, old in self._nodes:
            if not isinstance(node, tuple):
                for key, value in old:
                    if id(value) in replacements:
                        assign(node, key, replacements[id(value)])


def _same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, ATOMS) and describe(a) == describe(b))
