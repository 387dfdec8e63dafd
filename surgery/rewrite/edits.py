"""The changes that a pass can make. Each remembers what it needs to take itself back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import getattr_static
from types import CodeType, FunctionType, MethodType
from typing import Any, Protocol, TypeVar

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from surgery._snapshot import Snapshot, set_contents
from surgery._torch import HOOK_ATTRIBUTES, children
from surgery._torch.compiler import IdleInGraph, StandIn, hidden_method, inlined_or_eager, only_inlined
from surgery._torch.higher_order import is_in_branch
from surgery._tree import contents

T = TypeVar("T")

#: Called in place of a method, as ``wrapper(method, *args, **kwargs)``.
Wrapper = Callable[..., Any]


class Edit(Protocol):
    """An ``apply`` that raises must leave everything as it was."""

    def apply(self) -> None: ...

    def revert(self) -> None: ...


class NoChange:
    """For a pass that applies to a model and has nothing to change in it."""

    def apply(self) -> None:
        pass

    def revert(self) -> None:
        pass


@dataclass(eq=False)
class Attach:
    """Leave a value with an object, in place of the one that an earlier pass may have left there."""

    holder: Any
    name: str
    value: Any
    _earlier: Any = None

    def apply(self) -> None:
        self._earlier = vars(self.holder).get(self.name)
        vars(self.holder)[self.name] = self.value

    def revert(self) -> None:
        vars(self.holder).pop(self.name, None)
        if self._earlier is not None:
            vars(self.holder)[self.name] = self._earlier


@dataclass(eq=False)
class Replace:
    """Put ``new`` wherever ``old`` is in ``model``. It takes over the hooks and the train/eval mode."""

    model: nn.Module
    old: nn.Module
    new: nn.Module
    _slots: list[tuple[nn.Module, str]] = field(default_factory=list)
    _own_hooks: dict[str, Any] = field(default_factory=dict)

    def apply(self) -> None:
        inside_old = set(self.old.modules())
        for module in self.new.modules():
            if module not in inside_old:
                module.training = self.old.training
        if self.old not in set(self.new.modules()):  # otherwise its hooks still run
            self._own_hooks = {name: vars(self.new)[name] for name in HOOK_ATTRIBUTES}
            for name, own in self._own_hooks.items():
                # Sharing the table keeps the user's handles valid.
                hooks = vars(self.old)[name]
                vars(self.new)[name] = (hooks | own if isinstance(own, dict) else own) if own else hooks
        self._slots = [
            (parent, name)
            for parent in self.model.modules()
            for name, child in children(parent).items()
            if child is self.old
        ]
        self._put(self.new)

    def revert(self) -> None:
        self._put(self.old)
        if self.old.training != self.new.training:
            self.old.train(self.new.training)
        vars(self.new).update(self._own_hooks)

    def _put(self, module: nn.Module) -> None:
        if self.old is self.model:  # the caller holds the root, so the two objects trade contents
            a, b = self.old, self.new
            a.__class__, b.__class__ = b.__class__, a.__class__
            a.__dict__, b.__dict__ = b.__dict__, a.__dict__
        for parent, name in self._slots:
            children(parent)[name] = module


@dataclass(eq=False)
class Retype:
    """Change a module's class in place, so that everything that refers to the module stays valid."""

    module: nn.Module
    #: The class that the module is not now. A generated one that was kept here could not be pickled.
    other_class: type[nn.Module]
    attributes: dict[str, Any]
    _generated: Any = None

    def apply(self) -> None:
        self._trade_classes()
        vars(self.module).update(self.attributes)

    def revert(self) -> None:
        for name in self.attributes:
            vars(self.module).pop(name, None)
        self._trade_classes()

    def _trade_classes(self) -> None:
        """A parametrized module has a generated class on top of its own, and that has to stay on top."""
        current, wanted = type(self.module), self.other_class
        self.other_class = type_before_parametrizations(self.module)
        if is_parametrized(self.module):
            earlier, self._generated = self._generated, current
            fits = earlier is not None and vars(earlier).keys() == vars(current).keys()
            wanted = (
                earlier if fits else type(f"Parametrized{wanted.__name__}", (wanted,), dict(vars(current)))
            )
        self.module.__class__ = wanted


class Wrap(StandIn):
    """Route one object's method through a wrapper. While applied, this edit stands in for the method.

    A wrapper goes around the earlier ones, except those with a higher ``wrap_priority`` than its own.
    """

    def __init__(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        self.owner, self.__name__ = owner, name
        self.wrapper: Wrapper | None = wrapper
        self._shadowed: Any = None

    @property
    @inlined_or_eager
    def __wrapped__(self) -> Any:
        """The method underneath. ``inspect.signature`` follows it."""
        if self._shadowed is not None:
            return self._shadowed
        if torch.compiler.is_dynamo_compiling():
            hidden = hidden_method(type(self.owner), self.__name__)
            if hidden is not None:
                return partial(hidden, self.owner)
        for cls in type(self.owner).__mro__:
            if self.__name__ in cls.__dict__:
                method = cls.__dict__[self.__name__]
                if torch.compiler.is_dynamo_compiling() and isinstance(method, FunctionType):
                    return partial(method, self.owner)  # torch 2.11 does not trace __get__
                return method.__get__(self.owner, type(self.owner))
        raise AttributeError(f"{type(self.owner).__name__} has no method {self.__name__}")

    @property
    def __code__(self) -> CodeType:
        """``torch.export`` reads the file and the line of a ``forward`` from it."""
        code: CodeType = self.__wrapped__.__code__
        return code

    @only_inlined
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            method = self
            while isinstance(method, Wrap) and _stands_aside(method.wrapper):  # a loop spares its stack
                method = method.__wrapped__
            if method is not self:
                return method(*args, **kwargs)
        if self.wrapper is None:
            return self.__wrapped__(*args, **kwargs)
        return self.wrapper(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Libraries bind the method that they had saved, as they put it back. This one is bound already.

        With ``__get__`` on the class, torch 2.11 would compile it as a member of the module's class.
        """
        if name != "__get__":
            raise AttributeError(f"a wrapped method has no attribute {name!r}")
        return lambda *_: self

    @property
    def is_displaced(self) -> bool:
        """Whether the method has been set to something that shows no sign of calling this."""
        return not any(method is self for method in _unwrapping(vars(self.owner).get(self.__name__)))

    def _around(self) -> Iterator["Wrap"]:
        """The edits on this method, from the outermost in."""
        edit = vars(self.owner).get(self.__name__)
        while isinstance(edit, Wrap):
            yield edit
            edit = edit._shadowed

    def apply(self) -> None:
        own = getattr(self.wrapper, "wrap_priority", 0)
        if outer := [edit for edit in self._around() if getattr(edit.wrapper, "wrap_priority", 0) > own]:
            self._shadowed, outer[-1]._shadowed = outer[-1]._shadowed, self
            return
        self._shadowed = vars(self.owner).get(self.__name__)
        if self._shadowed is None and not hasattr(type(self.owner), self.__name__):
            self._shadowed = getattr(self.owner, self.__name__)  # lent by __getattr__
        vars(self.owner)[self.__name__] = self

    def revert(self) -> None:
        self.wrapper = None  # if another library has wrapped the method since, it still calls this
        for edit in self._around():
            if edit._shadowed is self:
                edit._shadowed = self._shadowed
        if vars(self.owner).get(self.__name__) is not self:
            return
        del vars(self.owner)[self.__name__]
        if self._shadowed is not None and getattr(self.owner, self.__name__, None) != self._shadowed:
            vars(self.owner)[self.__name__] = self._shadowed


def _stands_aside(wrapper: Wrapper | None) -> bool:
    """A branch of ``torch.cond`` runs on whole tensors, where the built-in wrappers change no result."""
    if wrapper is None or isinstance(wrapper, IdleInGraph):
        return True
    return is_in_branch() and type(wrapper).__module__.startswith("surgery.")


def wrapper_of(method: Any, kind: type[T]) -> T | None:
    """The outermost wrapper of that kind on ``method``."""
    wrappers = (each.wrapper for each in _unwrapping(method) if isinstance(each, Wrap))
    return next((wrapper for wrapper in wrappers if isinstance(wrapper, kind)), None)


def wraps_on(owner: Any, name: str = "forward") -> list[Wrap]:
    """The edits that are in force on a method, from the outermost in."""
    return wraps_in(vars(owner).get(name))


def wraps_in(method: Any) -> list[Wrap]:
    return [each for each in _unwrapping(method) if isinstance(each, Wrap) and each.wrapper is not None]


def has_foreign_wrapper(module: nn.Module) -> bool:
    """Whether something other than a pass stands in for the ``forward`` of the module's class."""
    method = vars(module).get("forward")
    while isinstance(method, Wrap):
        method = method._shadowed
    if isinstance(method, MethodType) and method.__self__ is module:  # one that a library has put back
        return method.__func__ is not getattr_static(type(module), "forward")
    return method is not None


def through(wrappers: Sequence[Any], method: Callable[..., Any]) -> Callable[..., Any]:
    """``method`` inside the wrappers, of which the first is the outermost."""
    for wrapper in reversed(wrappers):
        method = partial(wrapper, method)
    return method


def _unwrapping(method: Any) -> Iterator[Any]:
    while method is not None:
        yield method
        method = getattr(method, "__wrapped__", None)


@dataclass(eq=False)
class Configure:
    """Call a function that changes a module's settings, or those of the modules and objects inside it."""

    module: nn.Module
    function: Callable[[], object] | None
    _changes: list[tuple[Any, dict[Any, Any], dict[Any, Any]]] = field(default_factory=list)

    def apply(self) -> None:
        function, self.function = self.function, None
        assert function is not None
        before = Snapshot(self.module)
        try:
            function()
        except BaseException:
            before.restore_contents()
            raise
        self._changes = [(node, dict(old), dict(new)) for node, old, new in before.changes()]

    def revert(self) -> None:
        """Only the entries that the function changed go back. The user may have changed others since."""
        for node, old, new in self._changes:
            now = {key: value for key, value in contents(node) if key in old or key not in new}
            undone = {key: value for key, value in old.items() if new.get(key, self) is not value}
            set_contents(node, list((now | undone).items()))
