"""Functions that a script has put into imported classes and modules, which new processes import without."""

import sys
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from surgery._code import is_users
from surgery._torch.bulk import modules_in
from surgery.serving.model import parts_of

#: Here a library's function counts too: that is how attention kernels are swapped in.
_FUNCTIONAL = "torch.nn.functional"


def patches_around(model: Any) -> tuple[list[str], set[tuple[str, str]]]:
    """The Python modules that the classes in ``model`` come from, and this process's patches to them."""
    holders = [model, *modules_in(parts_of(model))]
    classes = {type(x) for holder in holders for x in (holder, *getattr(holder, "__dict__", {}).values())}
    names = {_FUNCTIONAL, *(base.__module__ for cls in classes for base in cls.__mro__)}
    unrelated = {"__main__", "surgery", *sys.stdlib_module_names}
    homes = [name for name in names & sys.modules.keys() if name.partition(".")[0] not in unrelated]
    return homes, set(_patches(homes))


def check_patches(homes: list[str], on_ranks: set[tuple[str, str]]) -> None:
    """The arguments are what ``patches_around`` gives on a rank."""
    for place, function in sorted(set(_patches(homes)) - on_ranks):
        raise ValueError(
            f"{place} has been set to {function} in this process, but the ranks import it afresh, so their "
            "results would differ. Give parallelize a function that makes this patch and builds the model"
        )


def _patches(homes: Iterable[str]) -> Iterator[tuple[str, str]]:
    for home in homes:
        members = dict(getattr(sys.modules.get(home), "__dict__", {}))
        classes = [x for x in members.values() if issubclass(type(x), type) and x.__module__ == home]
        for owner, table in [(home, members), *((f"{home}.{x.__qualname__}", vars(x)) for x in classes)]:
            for name, member in table.items():
                function = member.__func__ if type(member) in (staticmethod, classmethod) else member
                if type(function) is FunctionType and _is_foreign(function, home):
                    yield f"{owner}.{name}", function.__code__.co_name


def _is_foreign(function: FunctionType, home: str) -> bool:
    origin = str(function.__globals__.get("__name__"))  # its __module__ may be that of what it wraps
    if home == _FUNCTIONAL:
        return origin.partition(".")[0] not in ("torch", "surgery")
    return origin != home and is_users(type("Neighbour", (), {"__module__": origin}))
