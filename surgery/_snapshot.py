"""The state that a call can see and change: its arguments, and the attributes of the model."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from surgery._torch import HOOK_ATTRIBUTES
from surgery._tree import ATOMS, Attribute, assign, entries

#: The keys that lead from the root to a node.
Path = tuple[Any, ...]
Entries = list[tuple[Any, Any]]


def contents(node: Any) -> Entries:
    """What is directly inside ``node``. Unlike ``entries``, this opens modules."""
    if isinstance(node, nn.Module):
        return [(Attribute(name), value) for name, value in vars(node).items() if name not in HOOK_ATTRIBUTES]
    return entries(node)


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


class Snapshot:
    """Everything that can be reached from ``root`` now. Tensors are referred to, not copied.

    Attributes:
        signature: Equal for two states that differ only in their tensors' values.
        paths: The path of each object, by its id.
    """

    def __init__(self, root: Any) -> None:
        self.root = root
        self.paths: dict[int, Path] = {}
        self.tensors: list[Tensor] = []
        self._nodes: list[tuple[Any, Entries]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []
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
            if isinstance(node, torch.Generator):
                self._generators.append((node, node.get_state()))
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
        """Put back the contents of every node, and the state of every generator."""
        self.restore_contents()
        for generator, state in self._generators:
            generator.set_state(state)

    def substitute(self, replacements: dict[int, Any]) -> None:
        """Put other objects in place of those with the given ids, in every mutable node."""
        for node, old in self._nodes:
            if not isinstance(node, tuple):
                for key, value in old:
                    if id(value) in replacements:
                        assign(node, key, replacements[id(value)])


def _same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, ATOMS) and describe(a) == describe(b))
