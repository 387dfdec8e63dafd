"""Checking a pass's options against its annotations."""

import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from surgery._names import unknown
from surgery.registry.base import Pass


def build(name: str, cls: type[Pass], options: Mapping[str, Any]) -> Pass:
    """An instance of ``cls``, or an error that names the pass and the option."""
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init}
    for option in options:
        if option not in fields:
            raise unknown("option", option, fields, f" for {name}")
    for option, field in fields.items():
        if option not in options and field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{name} needs the option {option!r}")
    check_types(name, cls, options)
    return cls(**options)


def check_types(name: str, cls: type[Pass], options: Mapping[str, Any]) -> None:
    try:
        hints = get_type_hints(cls)
    except NameError:  # an annotation in quotes names something that is not imported
        hints = get_type_hints(Pass)
    for option, value in options.items():
        hint = hints.get(option, Any)
        if _conforms(value, hint):
            continue
        if get_origin(hint) is Literal:
            raise unknown("value", value, map(str, get_args(hint)), f" for option {option!r} of {name}")
        raise TypeError(f"option {option!r} of {name} must be {_describe(option, hint)}, not {value!r}")


def _conforms(value: Any, hint: Any) -> bool:
    origin, parameters = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return any(_conforms(value, alternative) for alternative in parameters)
    if origin is Literal:
        return value in parameters
    if origin is Callable:
        return callable(value)
    if origin in (tuple, list, Sequence):
        if not isinstance(value, (list, tuple)):  # a list does for a tuple: options may come from JSON
            return False
        if origin is tuple and parameters and parameters[-1] is not Ellipsis:
            return len(value) == len(parameters) and all(map(_conforms, value, parameters))
        return not parameters or all(_conforms(item, parameters[0]) for item in value)
    if hint in (int, float):
        return isinstance(value, (int, hint)) and not isinstance(value, bool)
    try:
        return isinstance(value, origin or hint)
    except TypeError:  # Any, a type variable or a protocol
        return True


def _describe(option: str, hint: Any) -> str:
    if option in ("include", "exclude"):
        return "a module type, a glob on the dotted path, a predicate of path and module, or a list of these"
    return hint.__name__ if type(hint) is type else str(hint).replace("typing.", "")
