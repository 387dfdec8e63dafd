"""What the compiler keeps of a distributed tensor, and compares before each call of a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import eq
from typing import Any, NamedTuple, cast
from weakref import ref

import torch

from surgery._meta import Geometry
from surgery._symbols import numbers, surely
from surgery.comm.group import Group
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout, Partial
from surgery.sharding.signature import cached
from surgery.sharding.spec import Inner, Spec

# A model that unfolds its tokens into patches of these sizes leaves bounds at their multiples.
_UNITS = 1, 2, 4, 8, 16


@dataclass(frozen=True)
class _Even:
    """A layout of evenly sharded segments. The longest has no size here, so it fits any length."""

    group: Group
    dim: int
    segments: tuple[int | None, ...]
    unit: int

    def layout(self, shape: Sequence[int]) -> Layout:
        rest = shape[self.dim] - sum(size for size in self.segments if size is not None)
        return Layout.joining(
            [Layout.even(self.group, self.dim, size or rest, unit=self.unit) for size in self.segments]
        )


_Placement = Layout | Partial | _Even


class _Level(NamedTuple):
    """A spec would keep the model alive, so its context is given by its id."""

    placement: _Placement
    context: int
    inner: tuple["_Level", ...]


@dataclass(frozen=True)
class Outline:
    """A spec without its shape, strides, dtype and device, and what its memory says of writes."""

    level: _Level
    offset: int
    stepped: bool
    written: bool
    is_copied: bool

    @staticmethod
    def of(spec: Spec, written: bool, is_copied: bool) -> "Outline":
        level = _level(spec.placement, spec.context, spec.inner, spec.geometry.shape)
        return Outline(level, numbers(spec.geometry.offset), spec.stepped, written, is_copied)

    def spec(
        self, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Spec:
        geometry = Geometry(torch.Size(shape), tuple(stride), self.offset, dtype)
        return Spec.of(geometry, device, *_restored(self.level, shape), stepped=self.stepped)

    def kept_spec(self, *form: Any) -> Spec:
        """``spec``, for a graph's result. The context keeps it, and the latest is found at once."""
        latest, found = self.__dict__.get("latest", (None, None))
        if latest != form or (spec := found()) is None:
            spec = cached(_context(self.level), (self, *form), self.spec, *form)
            self.__dict__["latest"] = form, ref(spec)
        return cast(Spec, spec)

    def __deepcopy__(self, memo: Any) -> "Outline":
        return self


def with_numbers(spec: Spec) -> Spec:
    """``spec`` for just the sizes that the compiler has seen."""

    def inner(levels: tuple[Inner, ...]) -> tuple[Inner, ...]:
        return tuple(Inner(_numbered(layout), context, inner(beneath)) for layout, context, beneath in levels)

    geometry = Geometry(*numbers(tuple(spec.geometry)))
    return spec.replace(geometry=geometry, placement=_numbered(spec.placement), inner=inner(spec.inner))


def _numbered(placement: Any) -> Any:
    if isinstance(placement, Partial):
        return placement
    return replace(placement, bounds=numbers(placement.bounds), outer=numbers(placement.outer))


def _level(
    placement: Layout | Partial, context: Context, inner: Sequence[Inner], shape: Sequence[int]
) -> _Level:
    """An inner layout that fits no dim is left out, as ``Spec.agreed_inner`` would do."""
    beneath = tuple(_level(*each, shape) for each in inner if each.layout.size in shape)
    return _Level(_as_even(placement, shape) or _numbered(placement), id(context), beneath)


def _as_even(layout: Layout | Partial, shape: Sequence[int]) -> _Even | None:
    if isinstance(layout, Partial) or layout.outer != 1:
        return None
    fits = layout.dim < len(shape) and shape[layout.dim] == layout.size
    sizes = [stop - start for start, stop in pairwise(layout.bounds[:: layout.group.size])]
    longest = max(range(len(sizes)), key=sizes.__getitem__)
    segments = tuple(None if at == longest else int(size) for at, size in enumerate(sizes))
    dim = layout.dim if fits else shape.index(layout.size)
    forms = [_Even(layout.group, dim, segments, unit) for unit in _UNITS]
    for agrees in surely, bool:  # the second adds a condition to the graph
        for form in forms:
            bounds = form.layout(shape).bounds
            if len(bounds) == len(layout.bounds) and all(map(agrees, map(eq, bounds, layout.bounds))):
                return form
    return None


def _restored(level: _Level, shape: Sequence[int]) -> tuple[Any, Context, tuple[Inner, ...]]:
    placement = level.placement.layout(shape) if isinstance(level.placement, _Even) else level.placement
    inner = tuple(Inner(*_restored(each, shape)) for each in level.inner)
    return placement, _context(level), inner


def _context(level: _Level) -> Context:
    return Context.by_id.get(level.context) or Context()
