"""Dotted paths into any object."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from surgery._names import unknown
from surgery._tree import is_closed, slots_of


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def resolve(root: Any, path: str) -> Any:
    """Follow ``path`` through attributes, dict keys and list indices. The empty path is the root."""
    if not isinstance(path, str):
        raise TypeError(f"a path is a string such as 'decoder.forward', not {path!r}")
    node, walked, names = root, "", path.split(".") if path else []
    while names:
        name = names.pop(0)
        if isinstance(node, Mapping) and name in node:
            node = node[name]
        elif isinstance(node, Mapping) and (keys := [k for k in node if _spells(k, [name, *names])]):
            node, name = node[keys[0]], str(keys[0])
            del names[: name.count(".")]
        elif isinstance(node, Sequence) and name.isdecimal() and int(name) < len(node):
            node = node[int(name)]
        elif hasattr(node, name):
            node = getattr(node, name)
        else:
            valid = [join(walked, other) for other in _names_in(node)]
            raise unknown("path", join(walked, name) if name else path, valid, f" in {type(root).__name__}")
        walked = join(walked, name)
    return node


def resolve_method(root: Any, path: str) -> tuple[Any, str]:
    """The owner and the name of a method. The path of a module stands for its ``forward``."""
    target = resolve(root, path)
    if isinstance(target, nn.Module):
        return target, "forward"
    parent, _, name = path.rpartition(".")
    owner = resolve(root, parent)
    if not callable(target):
        raise ValueError(f"{path!r} is a {type(target).__name__}, not a method")
    if name.startswith("__") or not hasattr(owner, "__dict__"):
        raise ValueError(f"{path!r} can't be wrapped on one object; for a module, name its 'forward'")
    return owner, name


def modules_in(root: Any, depth: int = 4) -> dict[str, nn.Module]:
    """The outermost modules within ``depth`` attributes or items of ``root``, each by its shortest path."""
    found: dict[str, nn.Module] = {}
    seen, level = {id(root)}, [("", root)]
    for _ in range(depth + 1):
        found |= {path: node for path, node in level if isinstance(node, nn.Module)}
        parents, level = [(path, node) for path, node in level if path not in found], []
        for path, node in parents:
            for name, member in _members(node):
                if id(member) not in seen and (isinstance(member, nn.Module) or not is_closed(type(member))):
                    seen.add(id(member))
                    level.append((join(path, name), member))
    return found


def _members(node: Any) -> list[tuple[str, Any]]:
    if isinstance(node, (list, tuple)):
        return [(str(index), item) for index, item in enumerate(node)]
    if isinstance(node, dict):
        return [(str(key), item) for key, item in node.items() if str(key)]
    slots = [(name, getattr(node, name)) for name in slots_of(node) if hasattr(node, name)]
    return [*getattr(node, "__dict__", {}).items(), *slots]


def _spells(key: Any, names: list[str]) -> bool:
    """Whether a path starts with a key such as ``0`` or ``"v1.5"``."""
    parts = str(key).split(".")
    return names[: len(parts)] == parts


def _names_in(node: Any) -> list[str]:
    if isinstance(node, Mapping):
        return list(map(str, node))
    if isinstance(node, Sequence):
        return list(map(str, range(len(node))))
    if not isinstance(node, nn.Module):
        return [name for name in dir(node) if not name.startswith("__")]
    own = {*dir(node)} - {*dir(nn.Module())}
    return ["forward", *own, *(name for name, _ in node.named_children())]
