"""What a sharded tensor knows of the model that it travels through."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Generic, TypeVar, cast
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import nn

from surgery._stack import callers
from surgery._torch.compiler import is_tracing
from surgery._torch.subclasses import guard_data_assignment
from surgery.comm.group import Group
from surgery.rewrite.plan import Plan
from surgery.rewrite.replicated import Replicated
from surgery.sharding.attention.grid import AttentionGrid

T = TypeVar("T")


class _Weak(Generic[T]):
    """A gradient refers to its context. The collector can't see ``.grad``, so that must close no cycle."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"_{name}"

    def __get__(self, context: Any, owner: type) -> T | None:
        reference = context and getattr(context, self._name)
        return cast("T | None", reference and reference())

    def __set__(self, context: Any, value: T | None) -> None:
        setattr(context, self._name, None if value is None else ref(value))


@dataclass(eq=False)
class Entries:
    """What the layers that shard their inputs have met since the outermost call began."""

    is_watched: bool = False
    sharded: bool = False
    obstacle: str | None = None
    #: These two last for all later calls. A compiled graph shards without saying so again.
    were_reached: bool = False
    in_graph: bool = False

    def note(self, obstacle: str | None = None) -> None:
        """A layer leaves its input whole because of ``obstacle``. With none, it has done what it is for."""
        self.were_reached = True
        if obstacle is not None:
            self.obstacle = self.obstacle or obstacle
        elif is_tracing():
            self.in_graph = True
        else:
            self.sharded = True


@dataclass(eq=False)
class Context:
    """Counts fallback gathers by module path and operation, or refuses them if ``strict``.

    It also keeps the specs and plans of its tensors, which so go when the model does.
    """

    model: _Weak[nn.Module] = _Weak()
    #: None for tensors of one rank, where a gather is only a copy.
    gathers: Counter[tuple[str, str]] | None = field(default_factory=Counter)
    strict: bool = False
    #: How to attend over sharded tokens. By default each rank fetches all keys and values.
    attention: AttentionGrid | None = None
    #: Whether pads, upsamples and concatenations give lazy views, in case a convolution follows.
    defers: bool = False
    #: Whether its tensors were sharded before the first block, which gives them their final layout.
    is_provisional: bool = False
    #: The context that sharded inputs are given, if not this one.
    for_inputs: "Context | None" = None
    replicated: Replicated | None = None
    #: The spatial dims that its convolutions shard, each with its group, if there are several.
    grid: tuple[tuple[int, Group], ...] = ()
    #: For fully sharded weights, what gathers them.
    blocks: _Weak[Any] = _Weak()

    specs: WeakValueDictionary[Any, Any] = field(init=False, repr=False)
    plans: dict[Any, Any] = field(init=False, repr=False)
    entries: Entries = field(init=False, repr=False)
    _paths: WeakKeyDictionary[nn.Module, str | None] = field(init=False, repr=False)

    #: A compiled graph can hold a number, but no object.
    by_id: ClassVar["WeakValueDictionary[int, Context]"] = WeakValueDictionary()
    #: Each is called when a context is made, and so before any tensor of it is sharded.
    preparations: ClassVar[list[Callable[[], object]]] = [guard_data_assignment]

    def __new__(cls, *_: Any, **__: Any) -> "Context":
        for prepare in cls.preparations:
            prepare()
        self = super().__new__(cls)
        cls.by_id[id(self)] = self
        self.specs, self.plans, self._paths = WeakValueDictionary(), {}, WeakKeyDictionary()
        self.entries = Entries()
        return self

    @staticmethod
    def of(plan: Plan, **settings: Any) -> "Context":
        """The one that tells the report of a pass what happens."""
        report = plan.report
        return Context(plan.model, report.gathers, plan.strict, replicated=report.replicated, **settings)

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.init}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def record(self, operation: str) -> None:
        if self.strict:
            raise self.error(
                f"{operation} has no rule for this sharded input, and strict=True forbids a gather"
            )
        if self.gathers is not None:
            self.gathers[self.running_module(), operation] += 1

    def note_whole(self, kind: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        """Every rank holds all of such a tensor."""
        if self.replicated is not None:
            self.replicated.note(kind, shape, dtype, self.running_module)

    def error(self, message: str) -> RuntimeError:
        return RuntimeError(f"in {self.running_module()}: {message}")

    def running_module(self) -> str:
        """The path of the innermost one of the model's modules on the call stack."""
        for caller, _ in callers() if self.model is not None else ():
            if isinstance(caller, nn.Module) and (path := self._path_of(caller)) is not None:
                return path or type(caller).__name__
        return "the backward pass or outside the model"

    def _path_of(self, module: nn.Module) -> str | None:
        if module not in self._paths:
            assert self.model is not None
            self._paths.update({module: None} | {each: path for path, each in self.model.named_modules()})
        return self._paths[module]
