"""The registered passes, built in or from other packages."""

import inspect
from collections.abc import Callable, Sequence
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar, overload

from surgery._names import unknown
from surgery.registry.base import Pass

ENTRY_POINT_GROUP = "surgery.passes"

P = TypeVar("P", bound=type[Pass])
Entry = type[Pass] | tuple[Any, ...]

_registered: dict[str, Entry] = {}


@overload
def register_pass(name: str, *, overwrite: bool = False) -> Callable[[P], P]: ...
@overload
def register_pass(name: str, entry: type[Pass] | Sequence[Any], *, overwrite: bool = False) -> None: ...
def register_pass(name: str, entry: Any = None, *, overwrite: bool = False) -> Any:
    """Give a name to a pass class, or to a list of passes. Without ``entry``, this is a class decorator.

    A name that is taken is refused, unless ``overwrite`` is set or the same class is being defined
    again, as when a notebook cell runs twice.
    """
    if not isinstance(name, str):
        raise TypeError(f"register_pass takes a name first, as in @register_pass('my_pass'), not {name!r}")
    if entry is None:

        def decorate(cls: P) -> P:
            register_pass(name, cls, overwrite=overwrite)
            return cls

        return decorate

    entry = _validated(name, entry)
    if name in _registered and not overwrite and _identity(_registered[name]) != _identity(entry):
        raise ValueError(f"a pass named {name!r} is registered already; pass overwrite=True to replace it")
    _registered[name] = entry
    return None


def list_passes() -> list[str]:
    """The names that ``apply_passes`` takes, those from other installed packages included."""
    return sorted({*_registered, *(point.name for point in entry_points(group=ENTRY_POINT_GROUP))})


def registered() -> dict[str, Entry]:
    """The passes that have been registered or loaded so far."""
    return dict(_registered)


def lookup(name: str) -> Entry:
    """What a name stands for. Another package is imported only when one of its passes is asked for."""
    if name not in _registered:
        points = {point.value: point for point in entry_points(group=ENTRY_POINT_GROUP, name=name)}
        if not points:
            raise unknown("pass", name, list_passes())
        if len(points) > 1:
            raise ValueError(f"several packages provide a pass named {name!r}: {', '.join(points)}")
        _load(*points.values())
    return _registered[name]


def name_of(instance: Pass) -> str:
    """The name that a pass's class is registered under, else the class's own."""
    cls = type(instance)
    return next((name for name, entry in _registered.items() if entry is cls), cls.__name__)


def _load(point: EntryPoint) -> None:
    try:
        loaded = point.load()
    except Exception as error:
        raise ImportError(
            f"the pass {point.name!r} could not be loaded from {point.value}: {error}"
        ) from error
    if point.name not in _registered:  # importing it may have registered it
        register_pass(point.name, loaded)


def _validated(name: str, entry: Any) -> Entry:
    if isinstance(entry, (list, tuple)) and entry:
        return tuple(entry)
    if not (isinstance(entry, type) and issubclass(entry, Pass)):
        raise TypeError(f"{name!r} must be a subclass of surgery.Pass or a list of passes, not {entry!r}")
    if inspect.isabstract(entry):
        raise TypeError(f"{entry.__name__} needs a method plan(self, plan)")
    if inspect.get_annotations(entry) and "__dataclass_fields__" not in vars(entry):
        raise TypeError(f"{entry.__name__} needs @dataclass(frozen=True), below @register_pass")
    return entry


def _identity(entry: Entry) -> tuple[Any, ...]:
    return (entry.__module__, entry.__qualname__) if isinstance(entry, type) else entry
