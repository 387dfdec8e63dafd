"""State that is kept in code: in closures, default arguments, globals, class attributes and hooks.

Libraries keep their own caches, files and queues in such places, which are no part of a model. So globals and
class attributes count only in the user's code, and from there on only containers and the user's objects.
"""

import dis
import site
import sys
import sysconfig
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FrameType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

from torch import nn

from surgery._classes import per_class
from surgery._torch.compiler import StandIn
from surgery._tree import Attribute, assign

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
_CONTAINERS = (tuple, list, dict, deque, OrderedDict, defaultdict, SimpleNamespace, nn.Module)
_MEMBERS = {
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__", "__dict__"),
    MethodType: ("__self__", "__func__"),
    partial: ("func", "args", "keywords"),
    CellType: ("cell_contents",),
    StandIn: ("_shadowed",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    type: (),
}


class Name(NamedTuple):
    """The key of a function's global or of a class's attribute."""

    identifier: str


class Hooks(dict[Any, Any]):
    """Hooks, which a snapshot opens last: what they share with the model is found as the model's."""


@per_class
def is_code(cls: type) -> bool:
    return issubclass(cls, tuple(_MEMBERS))


@per_class
def is_followed(cls: type) -> bool:
    """Whether an instance that code refers to is looked into."""
    return issubclass(cls, _CONTAINERS) or is_code(cls) or is_users(cls)


@per_class
def is_users(cls: type) -> bool:
    return is_users_module(str(cls.__module__))


def is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    package = name.partition(".")[0]
    return package != "surgery" and package not in sys.stdlib_module_names and not file.startswith(_LIBRARIES)


def code_contents(node: Any) -> list[tuple[Any, Any]]:
    """The keys and values of all that a function, a class and the like refer to."""
    if isinstance(node, type):
        members = vars(node).items() if is_users(node) else ()
        return [(Name(name), x) for name, x in members if name == "__call__" or not name.startswith("__")]
    names = next(names for kind, names in _MEMBERS.items() if isinstance(node, kind))
    found: list[tuple[Any, Any]] = []
    if isinstance(node, FunctionType):
        if str(node.__globals__.get("__name__")).partition(".")[0] == "surgery":
            return []
        scope = node.__globals__
        found += [(Name(name), scope[name]) for name in _globals_of(node.__code__) if name in scope]
    with suppress(ValueError):  # an empty cell
        found += [(Attribute(name), getattr(node, name, None)) for name in names]
    return found


def variables_of(frame: FrameType) -> list[Any]:
    """The values of its locals and of the globals that it names, if it runs the user's code."""
    scope, code = frame.f_globals, frame.f_code
    if code.co_filename.startswith(_LIBRARIES) or str(scope.get("__name__")).partition(".")[0] == "surgery":
        return []
    return [*frame.f_locals.values(), *(scope[name] for name in _globals_of(code) if name in scope)]


def look_up(node: Any, key: Any) -> Any:
    if isinstance(key, Name):
        return (vars(node) if isinstance(node, type) else node.__globals__)[key.identifier]
    return getattr(node, key.name) if isinstance(key, Attribute) else node[key]


def store(node: Any, key: Any, value: Any) -> None:
    if not isinstance(key, Name):
        assign(node, key, value)
    elif isinstance(node, type):
        setattr(node, key.identifier, value)
    else:
        node.__globals__[key.identifier] = value


def remove(node: Any, key: Any) -> None:
    if isinstance(key, Name) and isinstance(node, type):
        delattr(node, key.identifier)
    elif isinstance(key, Name):
        del node.__globals__[key.identifier]
    elif not isinstance(key, Attribute):
        del node[key]
    elif key.name in getattr(node, "__dict__", ()):
        del vars(node)[key.name]
    else:
        object.__delattr__(node, key.name)


@lru_cache(maxsize=4096)
def _globals_of(code: CodeType) -> tuple[str, ...]:
    if code.co_filename.startswith(_LIBRARIES):
        return ()
    own = (each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL"))
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _globals_of(each))
    return tuple(dict.fromkeys([*own, *inner]))
