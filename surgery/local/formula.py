"""A large tensor as a pointwise expression of thin ones, as an attention mask is of positions.

Any block of it can be evaluated by itself. So can bounds on the values in each block, without the values.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, reduce
from itertools import product
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from surgery.comm.intervals import Interval, even_intervals

T = TypeVar("T")

_MOST_REMEMBERED, _STRIPES = 16, 16


class Trend(Enum):
    """Where a function takes its extremes, given a range for each operand."""

    #: At the ends of the ranges, or at zero.
    ENDS = auto()
    EQUAL = auto()
    UNEQUAL = auto()
    #: Anywhere, so it is known only where its operands are constant.
    ANY = auto()


class Leaf:
    """Values that nothing writes to. They have the formula's dims, each of size 1 or full, or else none."""

    size = 1

    def __init__(self, values: Tensor, on_host: Callable[[], Tensor] | None = None) -> None:
        self.values, self._on_host = values, on_host

    @cached_property
    def host(self) -> Tensor:
        """Copying waits for the device, so a leaf that was made from another is made again from its copy."""
        return self.values if self.values.is_cpu else (self._on_host or self.values.cpu)()


@dataclass(frozen=True, eq=False)
class Step:
    function: Callable[..., Tensor]
    #: Leaves, steps and constants.
    arguments: tuple[Any, ...]
    trend: Trend = Trend.ENDS

    @cached_property
    def size(self) -> int:
        return 1 + sum(x.size for x in self.arguments if isinstance(x, (Leaf, Step)))


class Bounds(NamedTuple):
    """For each block. Where ``is_unknown``, the other two mean nothing."""

    low: Any
    high: Any
    is_unknown: Any


@dataclass(frozen=True, eq=False)
class Formula:
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    root: Leaf | Step
    _remembered: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def of(tensor: Tensor) -> "Formula":
        """With a copy of what ``tensor`` does not repeat."""
        leaf = Leaf(without_repeats(tensor.detach()).clone())
        return Formula(tuple(tensor.shape), tensor.dtype, tensor.device, leaf)

    def remembering(self, key: Hashable, make: Callable[[], T]) -> T:
        """Each layer of a model asks the same of its mask."""
        if key not in self._remembered:
            if len(self._remembered) >= _MOST_REMEMBERED:
                self._remembered.clear()
            self._remembered[key] = make()
        found: T = self._remembered[key]
        return found

    def map(self, function: Callable[[Tensor], Tensor], shape: Sequence[int]) -> "Formula":
        """The formula of ``shape`` whose leaves ``function`` has rearranged."""

        def mapped(leaf: Leaf) -> Leaf:
            return Leaf(function(leaf.values), lambda: function(leaf.host)) if leaf.values.ndim else leaf

        return Formula(tuple(shape), self.dtype, self.device, _with_leaves(self.root, mapped))

    def on(self, device: torch.device) -> "Formula":
        root = _with_leaves(self.root, lambda leaf: Leaf(leaf.values.to(device), lambda: leaf.host))
        return Formula(self.shape, self.dtype, device, root)

    def to(self, dtype: torch.dtype) -> "Formula":
        if dtype == self.dtype:
            return self
        may_wrap = not dtype.is_floating_point and torch.bool not in (dtype, self.dtype)
        step = Step(Tensor.to, (self.root, dtype), Trend.ANY if may_wrap else Trend.ENDS)
        return Formula(self.shape, dtype, self.device, step)

    def with_dims(self, ndim: int) -> "Formula":
        new = (None,) * (ndim - len(self.shape))
        return self.map(lambda x: x[new], (1,) * len(new) + self.shape) if new and self.shape else self

    def along(self, dim: int, take: Callable[[Tensor], Tensor], length: int) -> "Formula":
        """``take`` gives ``length`` positions of ``dim``."""
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return self.map(lambda x: take(x) if x.size(dim) > 1 else x, shape)

    def block(self, rows: Interval, columns: Interval) -> Tensor:
        """Those positions of the last two dims. It may be of size 1 where it is constant, or be a leaf."""

        def part(x: Tensor) -> Tensor:
            for dim, (start, stop) in (-2, rows), (-1, columns):
                x = x.narrow(dim, start, stop - start) if x.ndim >= -dim and x.size(dim) > 1 else x
            return x

        return _evaluated(self.root, part)

    def stripes(self) -> Iterator[tuple[Interval, Tensor]]:
        """All the values, some rows at a time."""
        *lead, rows, columns = (1, *self.shape) if len(self.shape) == 1 else self.shape
        for start, stop in even_intervals((0, rows), min(_STRIPES, rows) or 1):
            yield (start, stop), self.block((start, stop), (0, columns)).expand(*lead, stop - start, columns)

    def write_to(self, out: Tensor) -> Tensor:
        for (start, stop), values in self.stripes():
            torch.atleast_2d(out)[..., start:stop, :].copy_(values)
        return out

    def bounds(self, side: int) -> Bounds:
        """On the host, with an element for each block of ``side`` rows and columns, over all other dims."""
        found, grid = _bounds(self.root, side), [-(-size // side) for size in self.shape[-2:]]
        low, high, is_unknown = (x.expand(*x.shape[:-2], *grid).reshape(-1, *grid) for x in found)
        return Bounds(low.amin(0), high.amax(0), is_unknown.any(0))


def without_repeats(tensor: Tensor) -> Tensor:
    """A view that is of size 1 where ``tensor`` is expanded."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def _with_leaves(node: Any, function: Callable[[Leaf], Leaf]) -> Any:
    if isinstance(node, Step):
        return Step(node.function, tuple(_with_leaves(x, function) for x in node.arguments), node.trend)
    return function(node) if isinstance(node, Leaf) else node


def _evaluated(node: Any, part: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(node, Step):
        return node.function(*[_evaluated(x, part) for x in node.arguments])
    return part(node.values) if isinstance(node, Leaf) else node


def _bounds(node: Any, side: int) -> Bounds:
    if isinstance(node, Leaf):
        low, high = (_by_block(node.host, side, extreme) for extreme in (torch.amin, torch.amax))
        return Bounds(low, high, low.isnan())
    if not isinstance(node, Step):
        return Bounds(node, node, False)
    operands = [_bounds(x, side) for x in node.arguments]
    tensors = [x for x in operands if isinstance(x.low, Tensor)]
    doubts = [x.is_unknown for x in tensors]
    if node.trend in (Trend.EQUAL, Trend.UNEQUAL):
        a, b = operands
        always, ever = (a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (a.high >= b.low)
        low, high = (always, ever) if node.trend is Trend.EQUAL else (~ever, ~always)
    elif node.trend is Trend.ANY:
        low = high = node.function(*(x.low for x in operands))
        doubts += [x.low != x.high for x in tensors]
    else:
        points = list(product(*map(_critical_points, operands)))
        values = [node.function(*point) for point in points]
        low, high = reduce(torch.minimum, values), reduce(torch.maximum, values)
        if _is_integer(low) and any(_is_integer(x.low) for x in tensors):  # it may have wrapped around
            doubts += [node.function(*map(_widened, point)) != x for point, x in zip(points, values)]
    return Bounds(low, high, reduce(torch.logical_or, doubts, low.isnan() | high.isnan()))


def _by_block(x: Tensor, side: int, extreme: Callable[[Tensor, int], Tensor]) -> Tensor:
    for dim in -2, -1:
        if x.ndim and (size := x.size(dim)) > 1:
            positions = torch.arange(size + -size % side, device="cpu").clamp_(max=size - 1)
            x = extreme(x.index_select(dim, positions).unflatten(dim, (-1, side)), dim)
    return x


def _critical_points(x: Bounds) -> list[Any]:
    if not isinstance(x.low, Tensor):
        return [x.low]
    zero = [] if x.low.dtype == torch.bool else [torch.zeros_like(x.low).maximum(x.low).minimum(x.high)]
    return [x.low, x.high, *zero]


def _is_integer(x: Tensor) -> bool:
    return not x.is_floating_point() and x.dtype != torch.bool


def _widened(x: Any) -> Any:
    return x.double() if isinstance(x, Tensor) and _is_integer(x) else x
