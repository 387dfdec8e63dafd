"""Patches that a script or a library has made to imported classes and modules, which new processes lack."""

import sys
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from surgery._code import is_users_module
from surgery._torch.bulk import modules_in
from surgery.serving.model import parts_of

#: No class comes from it, but attention kernels are swapped in there.
_FUNCTIONAL = "torch.nn.functional"


class Patch(NamedTuple):
    """The member ``name`` of a class or module is, or decorates, a function from the module ``origin``."""

    owner: str
    name: str
    origin: str
    function: str


def patches_around(model: Any) -> tuple[list[str], set[Patch], set[str]]:
    """The Python modules that the classes in ``model`` come from, their patches, and their members' names."""
    holders = [model, *modules_in(parts_of(model))]
    classes = {type(x) for holder in holders for x in (holder, *getattr(holder, "__dict__", {}).values())}
    names = {_FUNCTIONAL, *(base.__module__ for cls in classes for base in cls.__mro__)}
    unrelated = {"__main__", "surgery", *sys.stdlib_module_names}
    homes = [name for name in names & sys.modules.keys() if name.partition(".")[0] not in unrelated]
    return homes, set(_patches(homes)), {name for _, _, name, _ in _members(homes)}


def check_patches(homes: list[str], on_ranks: set[Patch], names: set[str]) -> None:
    """The arguments are what ``patches_around`` gives on a rank.

    A library may add a helper under a new name when it first needs it, and will do so on the ranks too.
    """
    for owner, name, origin, function in sorted(set(_patches(homes)) - on_ranks):
        if name in names or is_users_module(origin):
            raise ValueError(
                f"{owner}.{name} has been set to {origin}.{function} in this process, but the ranks import "
                "it afresh, so their results would differ. Give parallelize a function that makes this patch "
                "and builds the model"
            )


def _members(homes: Iterable[str]) -> Iterator[tuple[str, str, str, Any]]:
    """Those of the modules and of the classes that they define: home, owner, name and value."""
    for home in homes:
        members = dict(getattr(sys.modules.get(home), "__dict__", {}))
        classes = [x for x in members.values() if issubclass(type(x), type) and x.__module__ == home]
        for owner, table in [(home, members), *((f"{home}.{x.__qualname__}", vars(x)) for x in classes)]:
            yield from ((home, owner, name, member) for name, member in table.items())


def _patches(homes: Iterable[str]) -> Iterator[Patch]:
    for home, owner, name, member in _members(homes):
        for function in _functions_behind(member):
            origin = str(function.__globals__.get("__name__"))  # its __module__ may be that of what it wraps
            if _is_foreign(origin, home):
                yield Patch(owner, name, origin, function.__code__.co_name)


def _functions_behind(member: Any) -> list[FunctionType]:
    """A method's function, and those that it decorates."""
    found: list[FunctionType] = []
    function = member.__func__ if type(member) in (staticmethod, classmethod) else member
    while type(function) is FunctionType and function not in found:
        found.append(function)
        function = vars(function).get("__wrapped__")
    return found


def _is_foreign(origin: str, home: str) -> bool:
    """A library's changes to itself are left out: it makes them as its parts are imported."""
    is_outsider = origin.partition(".")[0] not in (home.partition(".")[0], "surgery")
    return is_outsider or (origin != home and is_users_module(origin))
