"""From the user's list to pass instances that may be used together, in that order."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

from surgery._names import unknown
from surgery.registry.base import Pass
from surgery.registry.choosing import ChoosingPass
from surgery.registry.names import lookup, name_of
from surgery.registry.options import build, check_types

PassLike = str | Pass | tuple[str, Mapping[str, Any]]

_MOST_PASSES = 256


def resolve(items: PassLike | Sequence[PassLike]) -> list[Pass]:
    """Instances for names, ``(name, options)`` pairs and instances. Named lists are spliced in."""
    if isinstance(items, (str, Pass)) or _is_pair(items):
        items = [items]  # type: ignore[list-item]
    if not isinstance(items, (list, tuple)):
        raise TypeError(f"expected a list of passes, such as ['patch_conv3d'], not {items!r}")
    if not items:
        raise ValueError("the list of passes is empty")
    instances = _expand_all(items, ())
    if instances[1:] and (chooser := next((x for x in instances if isinstance(x, ChoosingPass)), None)):
        raise ValueError(
            f"{name_of(chooser)} chooses the passes, so it stands alone: apply others separately"
        )
    return instances


def check_together(passes: Sequence[Pass]) -> None:
    """Refuse conflicts and a wrong order. The user's list is never reordered."""
    for earlier, later in combinations(passes, 2):
        first, second = name_of(earlier), name_of(later)
        if earlier == later:
            raise ValueError(f"{first} conflicts with itself: it is already applied with these options")
        if second in earlier.conflicts or first in later.conflicts:
            raise ValueError(f"{first} conflicts with {second}: they can't be applied to one model")
        if second in earlier.after or first in later.before:
            raise ValueError(f"{second} must be applied before {first}")


def _is_pair(item: Any) -> bool:
    return isinstance(item, (list, tuple)) and len(item) == 2 and isinstance(item[1], Mapping)


def _expand_all(items: Iterable[Any], within: tuple[str, ...]) -> list[Pass]:
    """A pass that is named beside a list that has it, with the same options, is applied once."""
    instances: list[Pass] = []
    unpaired: dict[bool, list[Pass]] = {True: [], False: []}
    for item in items:
        expanded = _expand(item, within)
        is_list = len(expanded) > 1
        for instance in expanded:
            if instance in unpaired[not is_list]:
                unpaired[not is_list].remove(instance)
            else:
                unpaired[is_list].append(instance)
                instances.append(instance)
        if len(instances) > _MOST_PASSES:
            raise ValueError(f"a list may have at most {_MOST_PASSES} passes")
    return instances


def _expand(item: Any, within: tuple[str, ...]) -> list[Pass]:
    if isinstance(item, Pass):
        check_types(name_of(item), type(item), _options_of(item))
        return [item]
    name, options = item if _is_pair(item) else (item, dict[str, Any]())
    if not isinstance(name, str):
        raise TypeError(f"a pass is a name, a (name, options) pair or a Pass instance, not {item!r}")
    if name in within:
        raise ValueError(f"the pass {name!r} contains itself: {' -> '.join([*within, name])}")
    entry = lookup(name)
    if isinstance(entry, type):
        return [build(name, entry, options)]

    # An option of a named list goes to each member that has it.
    members = _expand_all(entry, (*within, name))
    valid = {option for member in members for option in _options_of(member)}
    for option in options:
        if option not in valid:
            raise unknown("option", option, valid, f" for {name}")
    return [
        build(name_of(member), type(member), {k: options.get(k, v) for k, v in _options_of(member).items()})
        for member in members
    ]


def _options_of(instance: Pass) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance) if field.init}
