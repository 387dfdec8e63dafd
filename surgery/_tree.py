"""Finding and replacing tensors inside whatever a model takes or returns.

torch's pytree only opens registered types. Models also return plain objects, such as a posterior
distribution, and a sharded tensor left inside one would reach the user.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum
from functools import lru_cache
from inspect import ismemberdescriptor
from logging import Logger
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surgery._torch import HOOK_ATTRIBUTES

#: Values that compare by equality and hold nothing.
ATOMS = (type(None), bool, int, float, complex, str, bytes, Enum, torch.dtype, torch.device, torch.Size)
_CLOSED = (Tensor, *ATOMS, type, FunctionType, MethodType, ModuleType, Logger)


class Attribute(NamedTuple):
    """The key of an object's attribute, as opposed to that of an item."""

    name: str


_attribute = lru_cache(maxsize=4096)(Attribute)


def entries(node: Any) -> list[tuple[Any, Any]]:
    """The keys and values directly inside ``node``. Tensors, modules and other callables have none."""
    return [] if callable(node) else contents(node)


def contents(node: Any) -> list[tuple[Any, Any]]:
    """As ``entries``, but this opens modules and other callable objects, which may hold state too."""
    if isinstance(node, (tuple, list, deque)):
        return list(enumerate(node))
    if isinstance(node, nn.Module):
        return [
            (_attribute(name), value) for name, value in vars(node).items() if name not in HOOK_ATTRIBUTES
        ]
    if type(node) is dict:
        return list(node.items())
    if is_closed(type(node)):
        return []
    found = list(node.items()) if isinstance(node, dict) else []
    found += [(_attribute(name), value) for name, value in getattr(node, "__dict__", {}).items()]
    return found + [(_attribute(name), getattr(node, name)) for name in slots_of(node) if hasattr(node, name)]


def is_closed(cls: type) -> bool:
    """Whether its instances count as having no contents."""
    is_ours = cls.__module__.startswith("surgery.") and not getattr(cls, "holds_model_state", False)
    return issubclass(cls, _CLOSED) or is_ours


def slots_of(node: Any) -> list[str]:
    classes = (cls for cls in type(node).__mro__ if "__slots__" in vars(cls))
    return [name for cls in classes for name, member in vars(cls).items() if ismemberdescriptor(member)]


def assign(node: Any, key: Any, value: Any) -> None:
    """Set one entry of a mutable node. Frozen dataclasses are not spared."""
    if isinstance(key, Attribute):
        object.__setattr__(node, key.name, value)
    else:
        node[key] = value


def rebuilt(node: Any, changes: dict[Any, Any]) -> Any:
    """A shallow copy of ``node``, of the same type, with some entries changed."""
    if isinstance(node, tuple):
        items = [changes.get(index, item) for index, item in enumerate(node)]
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    twin = copy.copy(node)
    for key, value in changes.items():
        assign(twin, key, value)
    return twin


def find(kind: Any, tree: Any) -> Iterator[Any]:
    """Every distinct instance of ``kind`` in ``tree``, depth first."""
    seen: set[int] = set()
    stack = [tree]
    while stack:
        node = stack.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, kind):
            yield node
        else:
            stack.extend(value for _, value in reversed(entries(node)))


def replace(kind: Any, function: Callable[[Any], Any], tree: Any, *, in_place: bool = False) -> Any:
    """``tree`` with ``function`` applied once to each ``kind``. Only the nodes above one are copied.

    With ``in_place`` only tuples are, and modules are searched too.
    """
    return _replace(kind, function, tree, in_place, {})


def _replace(
    kind: Any, function: Callable[[Any], Any], node: Any, in_place: bool, done: dict[int, tuple[Any, Any]]
) -> Any:
    if isinstance(node, ATOMS):
        return node
    if id(node) in done:
        return done[id(node)][1]
    done[id(node)] = node, node  # holding the node keeps its id from being reused
    if isinstance(node, kind):
        done[id(node)] = node, function(node)
    elif changes := {
        key: new
        for key, old in (contents if in_place else entries)(node)
        if (new := _replace(kind, function, old, in_place, done)) is not old
    }:
        if in_place and not isinstance(node, tuple):
            for key, value in changes.items():
                assign(node, key, value)
        else:
            done[id(node)] = node, rebuilt(node, changes)
    return done[id(node)][1]


def operands(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors among a torch operation's arguments, which nest one list deep at most."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from (item for item in value if isinstance(item, Tensor))


def map_result(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply ``function`` to a tensor, or to each tensor in a plain list or tuple."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_result(function, item) for item in value])
    return value


def map_operands(
    function: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Apply ``function`` to each tensor among a torch operation's arguments."""
    return map_result(function, args), {name: map_result(function, v) for name, v in kwargs.items()}
