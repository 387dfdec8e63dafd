"""Assigning to slices of a formula."""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from surgery.local.formula import Formula, Leaf, Step
from surgery.sharding.masks.operations import positions


def region_of(key: Any, shape: Sequence[int]) -> list[range | int] | None:
    """What an index selects along each dim, if it has only numbers and slices without a step."""
    items = list(key) if isinstance(key, tuple) else [key]
    if dots := [at for at, item in enumerate(items) if item is ...]:
        items[dots[0] : dots[0] + 1] = [slice(None)] * (len(shape) - len(items) + 1)
    if len(items) > len(shape) or not all(isinstance(item, slice) or _is_number(item) for item in items):
        return None
    try:
        region: list[Any] = [range(n)[item] for n, item in zip(shape, [*items, *[slice(None)] * len(shape)])]
    except (IndexError, TypeError, ValueError):
        return None
    return region if all(isinstance(side, int) or side.step == 1 for side in region) else None


def assigned(x: Formula, region: Sequence[range | int], value: Formula) -> Formula | None:
    """``x`` with ``value`` in the region. None if it does not broadcast to that."""
    sizes = [len(side) for side in region if isinstance(side, range)]
    fits = all(own in (1, size) for own, size in zip(reversed(value.shape), reversed(sizes)))
    if not fits or len(value.shape) > len(sizes) or value.device != x.device:
        return None
    key, sides = tuple(slice(None) if isinstance(side, range) else None for side in region), _ranges(region)

    def spread(leaf: Tensor) -> Tensor:
        leaf = leaf[key]
        for dim, (side, size) in enumerate(zip(sides, x.shape)):
            if 1 < leaf.size(dim) < size:
                places = torch.arange(-side.start, size - side.start, device=leaf.device)
                leaf = leaf.index_select(dim, places.clamp_(0, len(side) - 1))
        return leaf

    if not all(sides):
        return x
    if not value.shape:  # with dims, it promotes as any other part of the mask does
        value = Formula.of(value.block((0, 1), (0, 1)).view([1] * len(x.shape)))
    else:
        value = value.with_dims(len(sizes)).map(spread, x.shape)
    values = value.to(x.dtype)
    return _where(_inside(x, sides), values.root, x)


class Fill:
    """Rectangles that get one value. A loop may fill one for each row, so they are kept as a span a row."""

    def __init__(self, x: Formula, region: Sequence[range | int], value: Any) -> None:
        self.x, self.lead, self.value = x, _ranges(region)[:-2], value
        self.element = torch.zeros((), dtype=x.dtype, device=x.device).fill_(value)
        self.starts, self.stops = [0] * x.shape[-2], [0] * x.shape[-2]

    def add(self, region: Sequence[range | int], value: Any) -> bool:
        """Whether it could be added: in each row it must meet what is there already."""
        *lead, rows, columns = _ranges(region)
        starts, stops, start, stop = self.starts, self.stops, columns.start, columns.stop
        if lead != self.lead or repr(value) != repr(self.value):  # 0.0 and -0.0 are equal
            return False
        if not columns:
            return True
        if any(stops[row] and (start > stops[row] or stop < starts[row]) for row in rows):
            return False
        for row in rows:
            starts[row], stops[row] = min(starts[row], start) if stops[row] else start, max(stops[row], stop)
        return True

    def formula(self) -> Formula:
        x, last = self.x, len(self.x.shape) - 1
        starts, stops = (_by_row(x, values) for values in (self.starts, self.stops))
        tests = [Step(torch.ge, (positions(x, last), starts)), Step(torch.lt, (positions(x, last), stops))]
        return _where([*_inside(x, self.lead), *tests], Leaf(self.element), x)


def _is_number(item: Any) -> bool:
    is_scalar = type(item) is Tensor and not item.ndim and item.dtype in (torch.int32, torch.int64)
    return is_scalar or (not isinstance(item, (bool, Tensor)) and hasattr(item, "__index__"))


def _ranges(region: Sequence[range | int]) -> list[range]:
    return [side if isinstance(side, range) else range(side, side + 1) for side in region]


def _inside(x: Formula, sides: Sequence[range]) -> list[Step]:
    tests = []
    for dim, (side, size) in enumerate(zip(sides, x.shape)):
        tests += [Step(torch.ge, (positions(x, dim), side.start))] if side.start else []
        tests += [Step(torch.lt, (positions(x, dim), side.stop))] if side.stop < size else []
    return tests


def _where(tests: list[Step], values: Leaf | Step, x: Formula) -> Formula:
    if not tests:
        return Formula(x.shape, x.dtype, x.device, values)
    inside = reduce(lambda a, b: Step(operator.and_, (a, b)), tests)
    return Formula(x.shape, x.dtype, x.device, Step(torch.where, (inside, values, x.root)))


def _by_row(x: Formula, values: list[int]) -> Leaf:
    host = torch.tensor(values, device="cpu").view(*[1] * (len(x.shape) - 2), -1, 1)
    return Leaf(host.to(x.device, non_blocking=True), partial(Tensor.detach, host))
