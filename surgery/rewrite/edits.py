"""The changes that a pass can make. Each remembers what it needs to take itself back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import getattr_static
from typing import Any, Protocol

from torch import nn

from surgery._torch import HOOK_ATTRIBUTES, children

#: Called in place of a method, as ``wrapper(method, *args, **kwargs)``.
Wrapper = Callable[..., Any]


class Edit(Protocol):
    """An ``apply`` that raises must leave everything as it was."""

    def apply(self) -> None: ...

    def revert(self) -> None: ...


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
        self.old.training = self.new.training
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

    def apply(self) -> None:
        self._trade_classes()
        vars(self.module).update(self.attributes)

    def revert(self) -> None:
        for name in self.attributes:
            vars(self.module).pop(name, None)
        self._trade_classes()

    def _trade_classes(self) -> None:
        self.module.__class__, self.other_class = self.other_class, type(self.module)


class Wrap:
    """Route one object's method through a wrapper. While applied, this edit stands in for the method."""

    def __init__(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        self.owner, self.__name__ = owner, name
        self.wrapper: Wrapper | None = wrapper
        self._shadowed = None

    @property
    def __wrapped__(self) -> Any:
        """The method underneath. ``inspect.signature`` follows it."""
        if self._shadowed is not None:
            return self._shadowed
        return getattr_static(type(self.owner), self.__name__).__get__(self.owner, type(self.owner))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.wrapper is None:
            return self.__wrapped__(*args, **kwargs)
        return self.wrapper(self.__wrapped__, *args, **kwargs)

    def apply(self) -> None:
        self._shadowed = vars(self.owner).get(self.__name__)
        if self._shadowed is None and not hasattr(type(self.owner), self.__name__):
            self._shadowed = getattr(self.owner, self.__name__)  # lent by __getattr__
        vars(self.owner)[self.__name__] = self

    def revert(self) -> None:
        self.wrapper = None  # if another library has wrapped the method since, it still calls this
        if vars(self.owner).get(self.__name__) is not self:
            return
        del vars(self.owner)[self.__name__]
        if self._shadowed is not None and getattr(self.owner, self.__name__, None) != self._shadowed:
            vars(self.owner)[self.__name__] = self._shadowed


@dataclass(eq=False)
class Configure:
    """Call a function that sets plain attributes on a module or on those inside it."""

    module: nn.Module
    function: Callable[[], object] | None
    _changed: list[tuple[nn.Module, str, Any]] = field(default_factory=list)
    _added: list[tuple[nn.Module, str]] = field(default_factory=list)

    def apply(self) -> None:
        function, self.function = self.function, None
        assert function is not None
        before = [(module, dict(vars(module))) for module in self.module.modules()]
        try:
            function()
        except BaseException:
            self._note_changes(before)
            self.revert()
            raise
        self._note_changes(before)

    def _note_changes(self, before: list[tuple[nn.Module, dict[str, Any]]]) -> None:
        for module, old in before:
            self._added += [(module, name) for name in vars(module) if name not in old]
            self._changed += [(module, k, v) for k, v in old.items() if vars(module).get(k, self) is not v]

    def revert(self) -> None:
        for module, name in self._added:
            vars(module).pop(name, None)
        for module, name, value in self._changed:
            vars(module)[name] = value
