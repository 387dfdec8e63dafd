"""What a rule is given, and what it returns.

A rule is a pure function from a call on specs to a plan: how to move each operand, a kernel for the local
tensors, and the specs of the results. It runs once for each signature. It must decide from what it is given
alone, so that all ranks issue the same collectives, and a cache miss on one can't put them out of step.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from surgery._device import current_device
from surgery._meta import Geometry, infer
from surgery._torch import OpOverload, named_arguments, with_torch_function
from surgery.comm.group import Group, Role
from surgery.comm.intervals import Interval
from surgery.local.device import gives_contiguous_results
from surgery.local.lazy import LazyView
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout, Partial
from surgery.sharding.spec import Inner, Spec, latest


class Move(Enum):
    """What a kernel gets of an operand. See the methods of ``Source``."""

    GIVEN = auto()
    SHARD = auto()
    FETCH = auto()
    REPLICATE = auto()
    GATHER = auto()
    PARTS = auto()
    #: A held shard as it lies.
    HELD = auto()


class Input(NamedTuple):
    source: "Source"
    move: Move
    target: Any = None


class Source:
    """Where an input of a kernel comes from: mostly an operand, or the result of another plan."""

    @property
    def given(self) -> Input:
        """The tensor itself. If it is distributed, the kernel's own operations meet the rules."""
        return Input(self, Move.GIVEN)

    def shard(self, layout: Layout) -> Input:
        """This rank's shard under ``layout``."""
        return Input(self, Move.SHARD, layout)

    def replicate(self, group: Group) -> Input:
        """All of it, as a weight is used on each shard. Its gradient is summed over the ranks."""
        return Input(self, Move.REPLICATE, group)

    def full(self) -> Input:
        """All of it as a plain tensor, of which every rank makes the same use."""
        return Input(self, Move.GATHER)


class Scalar(float, Source):
    """A float whose value is no part of the signature. The kernel gets each call's own."""

    index: int


@dataclass(eq=False)
class Fixed(Source):
    """A value that is the same in every call."""

    value: Any


@dataclass(eq=False)
class Operand(Source):
    """The tensor at ``index`` among a call's operands. Unless it is ``Sharded``, rules take it for plain."""

    index: int
    geometry: Geometry
    device: torch.device
    #: Whether autograd records the rule's own steps for it.
    tracked: bool
    #: None for a plain tensor.
    spec: Spec | None
    #: Whether it is a mask that has not been written out.
    is_formula: bool = field(default=False, kw_only=True)

    def __bool__(self) -> Literal[True]:
        """So ``bias and bias.full()`` is None or an input."""
        return True

    @property
    def shape(self) -> torch.Size:
        return self.geometry.shape

    @property
    def ndim(self) -> int:
        return len(self.geometry.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.geometry.dtype

    @cached_property
    def meta(self) -> Tensor:
        return self.geometry.on_meta() if self.spec is None else self.spec.meta

    def size(self, dim: int) -> int:
        return self.geometry.shape[dim]

    def numel(self) -> int:
        return math.prod(self.geometry.shape)


@dataclass(eq=False)
class Sharded(Operand):
    spec: Spec

    @property
    def layout(self) -> Layout:
        return self.spec.layout

    @property
    def group(self) -> Group:
        return self.spec.layout.group

    @property
    def view(self) -> LazyView:
        """The local shard, as a lazy view of ``parts``."""
        return self.spec.lazy or LazyView.of(self.spec.local_shape)

    @property
    def local(self) -> Input:
        return self.shard(self.layout)

    @property
    def parts(self) -> Input:
        """A sequence of tensors. No gradient."""
        return Input(self, Move.PARTS)

    def fetch(self, want: Sequence[Interval]) -> Input:
        """The positions ``want[rank]`` of each period, with zeros beyond the ends."""
        return Input(self, Move.FETCH, self.layout.fetching(want))


@dataclass(eq=False)
class OpPlan(Source):
    """Call ``kernel`` on ``inputs``, and make the result from what it returns.

    Attributes:
        output: The spec of which the kernel gives the local shard or term. Or the operand that it writes to.
            Or None, to take the result as it is. Or a list or tuple of those. If the spec is lazy, the kernel
            gives its parts.
        base: The operand that the results are views of. The kernel gives views of its local shard.
    """

    kernel: Callable[..., Any]
    inputs: Sequence[Input | None]
    output: Any = None
    base: Sharded | None = None


@dataclass(eq=False)
class HeldPlan(OpPlan):
    """The kernel gives a new shard in any memory order, in which it is held.

    With ``swept_dims`` it waits until the values are needed, and may then get blocks of its first input.
    """

    swept_dims: frozenset[int] | None = None


@dataclass(eq=False)
class LazyViewPlan:
    """A view of a lazy shard that stays lazy. ``view`` applies to each part, or to the shard once written."""

    base: Sharded
    view: Callable[[Tensor], Tensor]
    output: Spec


@dataclass(eq=False)
class ReplicaPlan:
    """A view that the shards can't give. It is taken from a copy that is then kept equal to ``base``.

    A copy that is ``derived`` has other values, so it raises instead.
    """

    base: Sharded
    copy: Input
    view: Callable[[Tensor], Any]
    like: Any
    derived: bool = False


class Decomposition(Enum):
    #: For a torch function: let torch run its own steps, whose operators meet the rules.
    TORCH = auto()


AnyPlan = OpPlan | LazyViewPlan | ReplicaPlan | Decomposition
#: Takes a ``Call`` and the operation's own arguments, with an ``Operand`` for each tensor.
#: None declines: the operands are then gathered, and the report counts it.
Rule = Callable[..., AnyPlan | None]
R = TypeVar("R", bound=Rule)

#: Rules for torch functions run above autograd, so their kernels must be differentiable.
#: Rules for aten operators run below it, in the backward pass too.
RULES: dict[Any, Rule] = {}
#: Functions that are simply called in place of others. Their own operations meet the rules.
SUBSTITUTES: dict[Any, Callable[..., Any]] = {}
#: The rules that are marked ``any_size``.
ANY_SIZE: set[Rule] = set()


def spellings(names: str) -> frozenset[Any]:
    """The torch functions and tensor methods with these names."""
    found = (getattr(owner, name, None) for owner in (torch, Tensor) for name in names.split())
    return frozenset(function for function in found if callable(function))


def rule(*operations: Any) -> Callable[[R], R]:
    """Register the rule for some torch functions or aten overloads."""

    def register(function: R) -> R:
        for operation in operations:
            if _name(RULES.get(operation, function)) != _name(function):  # a notebook cell may run twice
                raise ValueError(f"{operation} already has the rule {RULES[operation].__qualname__}")
            set_rule(operation, function)
        return function

    return register


def any_size(function: R) -> R:
    """Mark a rule that can plan with the compiler's symbols for sizes. The others are given numbers."""
    ANY_SIZE.add(function)
    return function


def set_rule(operation: Any, function: Rule) -> None:
    """In place of any other, and of the plans that were made without it."""
    if RULES.get(operation) is not function:
        RULES[operation] = function
        for context in list(Context.by_id.values()):
            context.plans.clear()


def _name(function: Rule) -> tuple[str, str]:
    return function.__module__, function.__qualname__


@dataclass(eq=False)
class Call:
    """One valid call of ``func`` with a sharded operand. ``out`` is its result as meta tensors."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: Sequence[Operand | Scalar]
    #: The operand whose context the call runs in.
    leader: Sharded
    out: Any = field(default=None)

    @property
    def context(self) -> Context:
        return self.leader.spec.context

    @property
    def tensors(self) -> list[Operand]:
        return [operand for operand in self.operands if isinstance(operand, Operand)]

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """An operator's arguments by name."""
        return named_arguments(self.func, self.args, self.kwargs)

    def sharded(
        self, layout: Layout | Partial, like: Tensor | None = None, lazy: LazyView | None = None
    ) -> Spec:
        """The spec of a new result. By default it has the geometry of ``out``."""
        geometry, device = Geometry.of(self.out if like is None else like), self.device
        if gives_contiguous_results(device) and not _chooses_strides(self.func):
            geometry = Geometry.dense(geometry.shape, geometry.dtype)
        return Spec.of(geometry, device, layout, self.context, self._inner(layout.group, geometry), lazy=lazy)

    def summed(self, group: Group, like: Tensor | None = None) -> Spec:
        """The spec of a result that is the sum of the ranks' terms."""
        like = self.out if like is None else like
        return self.sharded(Partial(group), Geometry.dense(like.shape, like.dtype).on_meta())

    def in_format(self, memory_format: torch.memory_format | None) -> Tensor:
        """``out``, corrected for a meta kernel that ignores the memory format."""
        like: Tensor = infer(torch.empty_like, (self.out,), {"memory_format": memory_format})
        return self.out if memory_format is None else like

    @property
    def device(self) -> torch.device:
        """That of the result."""
        if (device := self.kwargs.get("device")) is None:
            return self.leader.device
        has_index = device.index is not None and device.type != "cpu"  # a tensor sent to "cpu:0" is on "cpu"
        return device if has_index or device.type == "meta" else current_device(device.type)

    def on(self, move: Callable[[Operand], Input], output: Any = None) -> OpPlan:
        """The plan that makes the same call on moved operands."""
        inputs = [move(x) if isinstance(x, Operand) else x.given for x in self.operands]
        return OpPlan(self.bound(self.func), inputs, output)

    def as_given(self, function: Callable[..., Any]) -> OpPlan:
        """The plan that hands the call's arguments to ``function``, whose own operations meet the rules."""
        return OpPlan(self.bound(function), [x.given for x in self.operands])

    def bound(self, func: Callable[..., Any]) -> Callable[..., Any]:
        """``func`` with the call's arguments, as a function of the operands alone."""
        count = len(self.operands)
        if not all(isinstance(arg, Source) for arg in self.args[:count]) or count > len(self.args):
            return partial(_call_with, func, self.args, self.kwargs)
        if rest := self.args[count:]:
            return partial(_call_with_rest, func, rest, self.kwargs)
        return partial(func, **self.kwargs) if self.kwargs else func

    def _inner(self, group: Group, result: Geometry) -> tuple[Inner, ...]:
        if not group.level:
            return ()
        nested = (x for x in self.tensors if x.spec and (x.spec.inner or _shards_positions(x.spec)))
        specs: list[Any] = [x.spec for x in sorted(nested, key=Operand.numel, reverse=True)]
        direct = (Inner(s.layout, s.context) for s in specs if _shards_positions(s) and not group.takes_turns)
        found = [*direct, *(inner for spec in specs for inner in spec.inner_for(result))]
        return latest(inner for inner in found if group.encloses(inner.layout.group))


def _shards_positions(spec: Spec) -> bool:
    group = spec.placement.group
    return spec.is_sharded and group.role is Role.POSITIONS and group.size > 1


def _chooses_strides(func: Any) -> bool:
    name = func.__name__.split(".")[0] if isinstance(func, OpOverload) else ""
    return name in ("clone", "_to_copy", "new_empty_strided") or name.endswith("_like")


def with_rules(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call ``function`` so that the torch functions inside it meet the rules."""
    with with_torch_function():
        return function(*arguments)


def substituted(value: Any, function: Callable[[Any], Any], kind: Any = Source) -> Any:
    """Arguments with ``function`` applied to each ``kind`` in them, from left to right."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([substituted(item, function, kind) for item in value])
    if type(value) is dict:
        return {name: substituted(item, function, kind) for name, item in value.items()}
    return value


def _call_with(func: Callable[..., Any], args: Any, kwargs: Any, *operands: Any) -> Any:
    remaining: Iterator[Any] = iter(operands)
    args, kwargs = substituted((args, kwargs), lambda _: next(remaining))
    return func(*args, **kwargs)


def _call_with_rest(func: Callable[..., Any], rest: tuple[Any, ...], kwargs: Any, *operands: Any) -> Any:
    return func(*operands, *rest, **kwargs)
