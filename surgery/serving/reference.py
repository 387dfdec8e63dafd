"""Objects that stand for one in another process, and pass on whatever is done to them."""

import copy
import inspect
import operator
from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple, NoReturn


class Kind(Enum):
    """What an operation is expected to do. It decides what is copied, who runs it, and what is logged."""

    #: Of an attribute or an item. Plain data is copied, and anything else is referred to.
    READ = auto()
    #: Of the whole object.
    COPY = auto()
    #: It computes a result.
    REQUEST = auto()
    #: It changes the model, and its arguments may become part of that.
    CHANGE = auto()
    #: Either of those two, as its result and its effects will show.
    METHOD = auto()
    #: It writes files.
    SAVE = auto()


_CHANGING = ("set_", "add_", "register_", "enable_", "disable_", "load_")


def kind_of_call(name: str) -> Kind:
    """For a method, by the naming conventions of torch and the libraries on it."""
    if name in ("", "forward"):
        return Kind.REQUEST
    if name in ("save", "push_to_hub") or name.startswith("save_"):
        return Kind.SAVE
    return Kind.CHANGE if name in ("apply", "compile", "to") or name.startswith(_CHANGING) else Kind.METHOD


class Operation(NamedTuple):
    """``function(*args, **kwargs)``, where the first argument is the object that is referred to."""

    kind: Kind
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Description(NamedTuple):
    """What a reference tells of its object without asking."""

    text: str
    #: If it is a method.
    name: str
    specials: frozenset[str]
    #: A class that ``isinstance`` is to find.
    base: type | None

    @staticmethod
    def of(value: Any, base: type | None = None) -> "Description":
        cls, is_method = type(value), inspect.isroutine(value)
        bases = () if is_method else cls.__mro__[:-1]
        specials = {name for name in _SPECIALS if any(vars(x).get(name) for x in bases)}
        specials |= {"__call__"} if callable(value) else set()
        name = str(getattr(value, "__name__", "")) if is_method else ""
        return Description(f"function {name}" if is_method else cls.__name__, name, frozenset(specials), base)


class Handle:
    """All of a reference's own state, so that the object's attributes are not hidden by it.

    Attributes:
        origin: The log's entry that would make the object again after a restart, if there is one.
        keeps: What must last for as long as the reference.
    """

    def __init__(self, key: Any, description: Description, owner: Any) -> None:
        self.key, self.description, self.owner = key, description, owner
        self.name = description.name
        self.origin: Any = None
        self.keeps: Any = None


class _Sealed(type):
    def __setattr__(cls, name: str, value: Any) -> NoReturn:
        raise TypeError(
            f"this is the class of a reference, so the object would not get {name}. Patch the object's own "
            "class with on_ranks(function)"
        )


class Reference(metaclass=_Sealed):
    __slots__ = ("__weakref__", "_surgery_handle")
    _surgery_handle: Handle

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        found = perform(self, Kind.READ, name, getattr, name)
        if is_reference(found) and found._surgery_handle.name:  # a wrapper may have another
            found._surgery_handle.name = name
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        perform(self, Kind.CHANGE, name, setattr, name, value)

    def __delattr__(self, name: str) -> None:
        perform(self, Kind.CHANGE, name, delattr, name)

    def __dir__(self) -> list[str]:
        return list(perform(self, Kind.COPY, "dir", dir))

    def __deepcopy__(self, memo: Any) -> Any:
        return perform(self, Kind.COPY, "deepcopy", itself)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(f"{self!r} can't be pickled here. copy.deepcopy gives a copy of the object")

    def __repr__(self) -> str:
        handle = self._surgery_handle
        return f"<{handle.description.text} {handle.owner.whereabouts}>"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._surgery_handle.description.base or type(self)

    @property
    def __signature__(self) -> Any:
        return perform(self, Kind.COPY, "signature", _signature)

    def _surgery_query(self, function: Callable[[Any], Any]) -> Any:
        """A copy of ``function(this)``, which changes nothing."""
        return perform(self, Kind.COPY, function.__name__, function)

    def on_ranks(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a copy of ``function(this, *args, **kwargs)`` on every rank, and return the first's result."""
        name = getattr(function, "__name__", "on_ranks")
        kind = Kind.REQUEST if kind_of_call(name) is Kind.SAVE else Kind.METHOD
        return self._surgery_handle.owner.perform(Operation(kind, name, function, (self, *args), kwargs))


def is_reference(value: Any) -> bool:
    return issubclass(type(value), Reference)


def refer_to(handle: Handle, base: type = Reference) -> Any:
    reference: Reference = object.__new__(_class_with(base, handle.description.specials))
    object.__setattr__(reference, "_surgery_handle", handle)
    return reference


def perform(reference: Reference, kind: Kind, name: str, function: Callable[..., Any], *args: Any) -> Any:
    return reference._surgery_handle.owner.perform(Operation(kind, name, function, (reference, *args), {}))


def itself(value: Any) -> Any:
    return value


def _signature(function: Any) -> inspect.Signature:
    """Without what may not be picklable."""
    empty = inspect.Parameter.empty
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [x.replace(annotation=empty, default=empty if x.default is empty else ...) for x in parameters]
    )


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _calling(self: Reference, /, *args: Any, **kwargs: Any) -> Any:
    handle = self._surgery_handle
    name = handle.name or handle.description.text
    return handle.owner.perform(Operation(kind_of_call(handle.name), name, _call, (self, *args), kwargs))


def _exiting(self: Reference, kind: Any, error: BaseException | None, _: Any) -> Any:
    try:
        error = copy.copy(error)
    except TypeError:
        error = RuntimeError(repr(error))
    return perform(self, Kind.CHANGE, "__exit__", _exit, error)


def _exit(context: Any, error: BaseException | None) -> Any:
    return context.__exit__(None if error is None else type(error), error, None)


def _special(kind: Kind, name: str, function: Any) -> Callable[..., Any]:
    return lambda self, *args: perform(self, kind, name, function, *args)


#: A reference has those of them that its object has, so that ``callable`` and ``Iterable`` tell the truth.
_SPECIALS: dict[str, Callable[..., Any]] = {
    "__call__": _calling,
    "__exit__": _exiting,
    **{
        name: _special(kind, name, function)
        for name, kind, function in [
            ("__getitem__", Kind.READ, operator.getitem),
            ("__setitem__", Kind.CHANGE, operator.setitem),
            ("__delitem__", Kind.CHANGE, operator.delitem),
            ("__contains__", Kind.READ, operator.contains),
            ("__eq__", Kind.READ, operator.eq),
            ("__len__", Kind.READ, len),
            ("__bool__", Kind.READ, bool),
            ("__iter__", Kind.REQUEST, iter),
            ("__next__", Kind.REQUEST, next),
            ("__enter__", Kind.CHANGE, operator.methodcaller("__enter__")),
        ]
    },
}


@cache
def _class_with(base: type, specials: frozenset[str]) -> type:
    members: dict[str, Any] = {name: _SPECIALS[name] for name in specials if name not in vars(base)}
    members |= {"__slots__": (), "__module__": base.__module__, "__hash__": object.__hash__}
    return _Sealed(base.__name__, (base,), members)
