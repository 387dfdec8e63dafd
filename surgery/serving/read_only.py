"""Copies of another process's state. A write to one would be lost, so it raises."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from surgery._torch import without_torch_function
from surgery._tree import rebuilt
from surgery.serving.reference import itself

_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_WRITES = {"__set__", "__setitem__", "__delitem__", "__setattr__", *(f"__i{x}__" for x in _OPERATORS)}
_MUTATORS = {"append", "extend", "insert", "pop", "popitem", "remove", "clear", "sort", "reverse", "update"}
_MUTATORS |= {"setdefault", "add", "discard", *_WRITES}
_MUTATORS |= {f"{name}_update" for name in ("difference", "intersection", "symmetric_difference")}


def read_only(value: Any) -> Any:
    """``value`` with its tensors, arrays, lists, sets and dicts protected. Copies of those are ordinary."""
    cls = type(value)
    if cls in (Tensor, torch.nn.Parameter) and value.layout is torch.strided:
        return value.as_subclass(ReadOnlyTensor)
    if cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return rebuilt(value, dict(enumerate(map(read_only, value))))
    if issubclass(cls, dict):
        return _protected(_Dict, {key: read_only(item) for key, item in value.items()}, value)
    if cls in (list, set):
        return _protected(_List if cls is list else _Set, map(read_only, value), value)
    if cls is getattr(sys.modules.get("numpy"), "ndarray", None):
        value.flags.writeable = False
    return value


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "this is a copy of what another process holds, so a change to it would be lost. Assign a new "
        "value to the attribute, or make the change with on_ranks(function)"
    )


class ReadOnlyTensor(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        first = args[0] if args else kwargs.get("tensor")
        if isinstance(first if writes else kwargs.get("out"), cls):
            _refuse()
        with without_torch_function():
            result = func(*args, **kwargs)
            is_view = type(result) is Tensor and isinstance(first, cls) and result.layout is torch.strided
            if is_view and result.untyped_storage().data_ptr() == first.untyped_storage().data_ptr():
                return result.as_subclass(cls)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return itself, (self._plain(),)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._plain()

    def _plain(self) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


class _Protected:
    _original: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        return itself, (self._original,)

    def __getattr__(self, name: str) -> Any:
        """Of a subclass, such as a config that shows its items as attributes."""
        found = getattr(self._original, name)
        return _refuse if name == "move_to_end" else read_only(found)


def _refusing(base: type) -> Callable[[Any], Any]:
    members = {name: _refuse for name in _MUTATORS if hasattr(base, name)}
    return type(base.__name__, (_Protected, base), members)


_List, _Set, _Dict = map(_refusing, (list, set, dict))


def _protected(cls: Callable[[Any], Any], items: Any, original: Any) -> Any:
    protected = cls(items)
    vars(protected)["_original"] = original
    return protected
