"""Overriding methods of another library's object, whatever subclass of the user's it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

F = TypeVar("F")

_MARK = "_surgery_overrides"


def overrides(method: F) -> F:
    """The library must have this method. If a release renamed it, the override would silently do nothing."""
    setattr(method, _MARK, True)
    return method


def missing_methods(mixin: type) -> list[str]:
    """Those that ``mixin`` overrides and its base lacks."""
    marked = (name for name, member in vars(mixin).items() if hasattr(member, _MARK))
    return [name for name in marked if not hasattr(mixin.__base__, name)]


def mix_in(instance: Any, mixin: type, behind: type | None = None) -> None:
    """``mixin`` goes before the instance's own class, which keeps its name.

    ``behind`` goes between that class and the library's, so a subclass's ``super()`` reaches it.
    """
    if not isinstance(instance, mixin):
        instance.__class__ = _mixed(mixin, type(instance), behind)  # type: ignore[arg-type]


@contextmanager
def assigned(instance: Any, **attributes: Any) -> Iterator[None]:
    """Inside, ``instance`` has these attributes of its own."""
    own = vars(instance)
    before = {name: own[name] for name in attributes.keys() & own.keys()}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


@cache
def _mixed(mixin: type, cls: type, behind: type | None) -> type:
    bases = (cls,) if behind is None else (behind,) if issubclass(behind, cls) else (cls, behind)
    return type(cls.__name__, (mixin, *bases), {"__module__": cls.__module__})
