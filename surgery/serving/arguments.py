"""The mutable parts of a call's arguments, of which the other end works on copies."""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from surgery._classes import per_class
from surgery._digest import bytes_of
from surgery._snapshot import is_same
from surgery._torch.bulk import write_counts
from surgery._tree import ATOMS, contents
from surgery.launch.pickling import is_plain
from surgery.serving.reference import is_reference
from surgery.state.watch import Changes, Watch


def survey(tree: Any, stays: Callable[[Any], bool]) -> tuple[list[Any], list[Any]]:
    """The mutable objects in ``tree`` whose copies have the same parts, and those that ``stays`` picks."""
    nodes, staying, seen, stack = [], [], set(), [tree]
    while stack:
        node = stack.pop()
        if is_reference(node) or isinstance(node, (*ATOMS, type)) or id(node) in seen:
            continue
        seen.add(id(node))
        if not isinstance(node, (Tensor, tuple, list, dict)) and stays(node):
            staying.append(node)
        elif isinstance(node, Tensor):
            nodes.append(node)
        elif not _pickles_itself(type(node)):
            nodes += [] if isinstance(node, tuple) else [node]
            stack += [value for _, value in reversed(contents(node))]
    return nodes, staying


@per_class
def _pickles_itself(cls: type) -> bool:
    """As images and modules do. A config or an output that is a dict still has its items."""
    methods = (getattr(cls, name, None) for name in ("__getstate__", "__setstate__"))
    return (
        not issubclass(cls, dict)
        and cls.__module__ != "random"
        and any(isinstance(x, FunctionType) for x in methods)
    )


class Copies:
    """Finds what a call does to ``nodes``, for the other end to do to the originals.

    With ``by_value`` that includes the writes that nothing counts: to arrays, and through ``.data``.
    """

    def __init__(self, nodes: list[Any], by_value: bool) -> None:
        self._watch, self._own = Watch(nodes, code=False), set(map(id, nodes))
        self._values = [(x, _values(x)) for x in nodes if by_value and (is_plain(x) or _is_array(x))]

    def changes(self) -> Changes:
        differing = [x for x, values in self._values if _values(x) != values]
        written: dict[int, Any] = {
            id(x): x for x in (*self._watch.written(), *differing) if id(x) in self._own
        }
        found = self._watch.all_changes(x for x in written.values() if isinstance(x, Tensor))
        arrays = [(x, x.copy()) for x in written.values() if _is_array(x)]
        lists: Any = found._replace(refills=[*(x for x in found.refills if id(x[0]) not in written), *arrays])
        return Changes._make([entry for entry in each if id(entry[0]) in self._own] for each in lists)


def _is_array(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def _values(node: Any) -> Any:
    return node.tobytes() if _is_array(node) else bytes_of(node)


def make_changes(changes: Changes) -> None:
    def write(tensor: Tensor, values: Tensor) -> None:
        if tensor.shape == values.shape:
            tensor.copy_(values)
        else:
            tensor.data = values.to(tensor.device)

    with torch.no_grad():
        changes.apply(write)


class Originals:
    """Tells whether ``nodes`` have been changed since. It reads no values, so it can run in every step."""

    def __init__(self, nodes: list[Any]) -> None:
        self._before = [(node, _marks(node)) for node in nodes]

    def changed(self) -> Any:
        """The first that has, or None."""
        for node, before in self._before:
            if len(now := _marks(node)) != len(before) or not all(map(is_same, now, before)):
                return node
        return None


def _marks(node: Any) -> list[Any]:
    if isinstance(node, Tensor):
        return [] if node.is_inference() else write_counts([node])
    return list(node) if isinstance(node, set) else [value for _, value in contents(node)]
