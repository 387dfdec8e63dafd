"""The record of a stretch: its operations, and running them whole."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from surgery._torch import (
    base_of,
    is_autocasting,
    saved_tensor_hooks,
    with_torch_function,
    write_count,
)
from surgery.comm.lockstep import meet
from surgery.comm.session import first_message_of
from surgery.sharding.deferred.leaves import CHANGED, Leaf
from surgery.sharding.subclass import layouts_of
from surgery.sharding.tensor import full_tensor, settled

#: Takes an operation's tensors. It holds none itself, so autograd may keep it.
Function = Callable[..., Any]

OFF = object()
_RESULT = "a result that chunk_tokens has put off, and whose weights or inputs are split"
_numbers = count()


class _Thread(threading.local):
    #: The saved-tensor hooks under which a stretch may start.
    hooks: object = OFF
    #: The steps that the running call of a model has recorded.
    steps: "WeakSet[Step] | None" = None


thread = _Thread()


@contextmanager
def replaying() -> Iterator[None]:
    """Inside, operations meet the rules, and start no stretch."""
    outer, thread.hooks = thread.hooks, OFF
    try:
        with with_torch_function():
            yield
    finally:
        thread.hooks = outer


@contextmanager
def without_stretches() -> Iterator[None]:
    """Inside, a model runs as it would without ``chunk_tokens``: no call is the outermost one."""
    outer, thread.steps = thread.steps, WeakSet()
    try:
        yield
    finally:
        thread.steps = outer


@dataclass(frozen=True)
class Late:
    """Stands in for the end of a model's call, for what is computed only afterwards."""

    reducer: Any

    def result(self, x: Tensor) -> Tensor:
        x = full_tensor(x)
        if self.reducer is not None and x.requires_grad:
            base_of(x).grad_fn.register_prehook(self.reducer.enter)
        return x


@dataclass(eq=False)
class Gradient:
    """What is known of the gradient of a step's result.

    Attributes:
        is_bypassed: Whether some of it will flow through the operation where autograd does not see it.
        is_wanted: Whether a hook or the like is waiting for it.
    """

    is_bypassed: bool = False
    is_wanted: bool = False


@dataclass(eq=False)
class Step:
    """One operation of a stretch.

    Attributes:
        like: A meta tensor for the result.
        tokens: How many are in a chunk.
        move: For an operation that only selects or regroups tokens: what does that to a tensor of any width.
        is_turned: Whether the result has its features in dim 1, as a loss wants them.
        value: The result, once the stretch has been written out.
        history: The autograd node of the deferred tensor, if ``value`` leads to the same gradients.
        upstream: Its own ``gradient``, and those of the steps that it depends on.
        late: Set once it has outlasted the call of the model.
    """

    function: Function
    operands: "Sequence[Step | Leaf]"
    like: Tensor
    device: torch.device
    tokens: int
    move: Callable[[Tensor], Tensor] | None = None
    is_turned: bool = False
    value: Any = None
    history: object = None
    writes: int | None = None
    was_chunked: bool = False
    gradient: Gradient = field(default_factory=Gradient)
    upstream: set[Gradient] = field(default_factory=set)
    is_watched: bool = False
    late: Late | None = None
    with_autograd: bool = field(default_factory=torch.is_grad_enabled)
    hooks: object = field(default_factory=saved_tensor_hooks)
    number: int = field(default_factory=_numbers.__next__)
    readers: "WeakSet[Step]" = field(default_factory=WeakSet)

    def __post_init__(self) -> None:
        self.function = with_present_autocast(self.function, self.device.type)
        self.upstream.add(self.gradient)
        for source in self.sources:
            self.upstream |= source.upstream
            source.readers.add(self)
            self.late = self.late or source.late
        if thread.steps is not None:
            thread.steps.add(self)

    @property
    def sources(self) -> "list[Step]":
        return [each for each in self.operands if isinstance(each, Step)]

    def stretch(self, with_readers: bool = False) -> "list[Step]":
        """The steps that it depends on and itself, in their order."""
        found, pending = set[Step](), [self]
        while pending:
            if (step := pending.pop()) not in found:
                found.add(step)
                pending += [*step.sources, *(step.readers if with_readers else ())]
        return sorted(found, key=attrgetter("number"))


def with_present_autocast(function: Function, device: str) -> Function:
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    return partial(_autocast, function, device, torch.get_autocast_dtype(device) if is_on else None)


def _autocast(function: Function, device: str, dtype: torch.dtype | None, *tensors: Any) -> Any:
    if device == "meta" or (dtype is None and not is_autocasting()):
        return function(*tensors)
    with torch.autocast(device, dtype, dtype is not None, cache_enabled=False):
        return function(*tensors)


def leaves_of(steps: Sequence[Step]) -> list[Leaf]:
    return [each for step in steps for each in step.operands if isinstance(each, Leaf)]


def check_unchanged(steps: Sequence[Step]) -> None:
    """After the call, the ranks that share a leaf also make sure that all of them are reading."""
    leaves, is_late = leaves_of(steps), any(step.late for step in steps)
    has_changed = any(leaf.has_changed(may_wait=is_late) for leaf in leaves)
    if is_late:
        groups = {layout.group for leaf in leaves for layout in layouts_of(leaf.tensor)}
        for group in sorted((each for each in groups if each.size > 1), key=attrgetter("level")):
            with first_message_of(f"for {_RESULT}", group.ranks):
                has_changed = bool(meet(group.ranks, f"reading {_RESULT}", has_changed))
    if has_changed:
        raise RuntimeError(CHANGED)


def write_out(step: Step, with_autograd: bool = True) -> None:
    """Run all that is linked to ``step``, so that later writes reach what they would have, and no more."""
    check_unchanged(steps := step.stretch(with_readers=True))
    steps.reverse()
    while steps:
        step = steps.pop()
        # A checkpoint that has begun since would not find this work to do when it recomputes.
        is_elsewhere = saved_tensor_hooks() not in (None, step.hooks)
        saving = (
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x) if is_elsewhere else None
        )
        tracked = step.with_autograd and with_autograd
        with (
            replaying(),
            torch.inference_mode(False),
            torch.set_grad_enabled(tracked),
            saving or nullcontext(),
        ):
            value = step.function(*(x.value if isinstance(x, Step) else x.tensor for x in step.operands))
            if isinstance(value, Tensor):
                step.value = step.late.result(value) if step.late else settled(value)
                step.writes = write_count(step.value)
            else:
                step.value = value
        step.operands, step.history = (), step.history if with_autograd else None


class Program(NamedTuple):
    """A stretch without its activations. An entry is a function with its operands' places, or an input."""

    entries: Sequence[tuple[Function | None, Sequence[int]]]
    #: For each input.
    has_rows: Sequence[bool]
    #: The leaves that the model keeps anyway.
    weights: Sequence[Leaf]

    @staticmethod
    def of(
        function: Function, operands: Sequence[Step | Leaf], by_rows: bool = False
    ) -> "tuple[Program, list[Tensor]]":
        """The program that ends with ``function``, and its inputs.

        With ``by_rows``, tokens are selected and regrouped in the inputs, so it can take any rows of those.
        """
        builder = _Builder(by_rows)
        builder.entries.append((function, [builder.place(each, ()) for each in operands]))
        return Program(builder.entries, builder.has_rows, builder.weights), builder.inputs

    def check_weights(self) -> None:
        for leaf in self.weights:
            leaf.check_for_backward()

    def __call__(self, *inputs: Tensor) -> Any:
        values, given = list[Any](), iter(inputs)
        for function, places in self.entries:
            values.append(next(given) if function is None else function(*map(values.__getitem__, places)))
        return values[-1]


class _Builder:
    def __init__(self, by_rows: bool) -> None:
        self.by_rows, self._places = by_rows, dict[Any, int]()
        self.entries: list[tuple[Function | None, Sequence[int]]] = []
        self.inputs: list[Tensor] = []
        self.has_rows: list[bool] = []
        self.weights: list[Leaf] = []

    def place(self, node: Step | Leaf, moves: tuple[Callable[[Tensor], Tensor], ...]) -> int:
        if isinstance(node, Leaf):
            return self._input(node, moves if node.has_rows else ())
        if self.by_rows and (node.move or node.is_turned):
            return self.place(node.operands[0], (node.move, *moves) if node.move else moves)
        if (node, moves) not in self._places:
            self.entries.append((node.function, [self.place(each, moves) for each in node.operands]))
            self._places[node, moves] = len(self.entries) - 1
        return self._places[node, moves]

    def _input(self, leaf: Leaf, moves: tuple[Callable[[Tensor], Tensor], ...]) -> int:
        if (key := (id(leaf.tensor), leaf.has_rows, moves)) not in self._places:
            tensor = leaf.tensor
            for move in moves:
                tensor = move(tensor)
            self._places[key] = len(self.entries)
            self.entries.append((None, ()))
            self.inputs.append(tensor)
            self.has_rows.append(leaf.has_rows)
            self.weights += [copy(leaf)] if leaf.is_weight else []  # the leaf may yet be gathered
        return self._places[key]
