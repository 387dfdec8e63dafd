"""Copying the closures that lead back to a model, such as a patched ``forward``.

``deepcopy`` shares functions, so the copy of such a model would run the original.
"""

import copy
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, FunctionType, ModuleType
from typing import Any, TypeVar

from torch import nn

from surgery._code import Name, code_contents, is_code
from surgery._tree import ATOMS, contents

T = TypeVar("T")


def closures_in(tree: Any) -> list[FunctionType]:
    """The functions in ``tree`` whose cells or defaults lead to a module."""
    functions = (node for node in _reachable(tree) if isinstance(node, FunctionType))
    return [each for each in functions if any(isinstance(node, nn.Module) for node in _reachable(each))]


def captured_by(function: FunctionType) -> list[Any]:
    cells = (value for cell in function.__closure__ or () for value in _referents(cell))
    return [*cells, function.__defaults__, function.__kwdefaults__]


def deepcopy(original: T, closures: list[FunctionType], memo: dict[int, Any]) -> T:
    """As ``copy.deepcopy``, with new ``closures`` that refer to the copy."""
    cells = {id(cell): cell for function in closures for cell in function.__closure__ or ()}
    fresh = {key: CellType() for key in cells}
    for function in closures:
        own = tuple(fresh[id(cell)] for cell in function.__closure__ or ())
        memo[id(function)] = FunctionType(
            function.__code__, function.__globals__, function.__name__, None, own
        )

    def copied(value: Any) -> Any:
        with suppress(TypeError):  # such as a file or a lock, which stays shared
            return value if isinstance(value, ModuleType) else copy.deepcopy(value, memo)
        return value

    result = copy.deepcopy(original, memo)
    for key, cell in cells.items():
        for value in _referents(cell):
            fresh[key].cell_contents = copied(value)
    for function in closures:
        for name in "__defaults__", "__kwdefaults__", "__dict__":
            setattr(memo[id(function)], name, copied(getattr(function, name)))
    return result


def _reachable(root: Any) -> Iterator[Any]:
    seen, queue = {id(root)}, [root]
    for node in queue:
        yield node
        for value in _referents(node):
            if id(value) not in seen and not isinstance(value, (*ATOMS, type)):
                seen.add(id(value))
                queue.append(value)


def _referents(node: Any) -> list[Any]:
    """With a module's hooks, and without a function's globals."""
    if isinstance(node, nn.Module):
        return list(vars(node).values())
    if is_code(type(node)):
        return [value for key, value in code_contents(node) if not isinstance(key, Name)]
    return [value for _, value in contents(node)]
