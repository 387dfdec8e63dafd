"""What code can read without setting off a trap: a container that it has its own name for, say."""

import sys
from collections.abc import Collection, Container, Iterable, Iterator
from types import FrameType
from typing import Any

from torch import nn

from surgery._code import code_contents, is_code, is_followed, is_users, variables_of
from surgery._tree import contents

# Outside the model, a longer container is taken for data, and not looked into.
_MOST_ENTRIES = 1024


def callers_variables(state: Container[int]) -> Iterator[Any]:
    """Those of the user's code on the stack, and what they hold if they are no part of ``state``."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        for value in variables_of(frame):
            yield value
            if id(value) not in state and _is_small(value):  # such as a library's pipeline
                yield from (member for _, member in contents(value))
        frame = frame.f_back


def within_reach(roots: Iterable[Any], state: Container[int], trapped: Collection[int]) -> set[int]:
    """The ids of all that ``roots`` lead to, short of the objects and the proxies that are ``trapped``.

    A trapped container is among them if anything outside ``state`` refers to it: that has got no proxy.
    """
    found, stack = dict[int, Any](), list(roots)
    while stack:
        if id(node := stack.pop()) in found:
            continue
        found[id(node)], is_state = node, id(node) in state
        if id(node) not in trapped and (is_state or _is_worth_a_look(node)):
            inside = code_contents(node) if is_code(type(node)) else contents(node)
            stack += [x for _, x in inside if not (is_state and id(x) in trapped)]
    return set(found)


def _is_worth_a_look(node: Any) -> bool:
    is_wanted = is_users if isinstance(node, nn.Module) else is_followed
    return is_wanted(type(node)) and _is_small(node)


def _is_small(node: Any) -> bool:
    return not issubclass(type(node), (tuple, list, dict)) or len(node) <= _MOST_ENTRIES
