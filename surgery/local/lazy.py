"""Padded, repeated and concatenated tensors that have not been written out.

A lazy view says where each element comes from, and holds no tensor. A convolution reads one block by block,
and sees from it which positions are zero or equal.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from operator import itemgetter
from types import EllipsisType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery._meta import dense_strides

#: For each position along one dim, the position in the base that it shows, or ``ZERO``.
Index = tuple[int, ...]
ZERO = -1
#: Makes a view's values from a tensor for each of its parts.
Reader = Callable[[Sequence[Tensor]], Tensor]


class Part(NamedTuple):
    origin: tuple[int, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class LazyView:
    """Element ``[i, j, ...]`` is ``base[indices[0][i], indices[1][j], ...]``, and ``parts`` tile the base."""

    parts: tuple[Part, ...]
    indices: tuple[Index, ...]

    @staticmethod
    def of(shape: Sequence[int]) -> "LazyView":
        """One tensor, as it is."""
        return LazyView((Part((0,) * len(shape), tuple(shape)),), tuple(map(_identity, shape)))

    @staticmethod
    def cat(views: Sequence["LazyView"], dim: int) -> "LazyView | None":
        """None unless they are padded and repeated alike in the other dims."""
        if len({view.with_index(dim, ()).indices for view in views}) > 1:
            return None
        parts: list[Part] = []
        index: list[int] = []
        for view in views:
            shift = max((origin[dim] + shape[dim] for origin, shape in parts), default=0)
            parts += [Part(_put(at, dim, at[dim] + shift), shape) for at, shape in view.parts]
            index += [ZERO if at == ZERO else at + shift for at in view.indices[dim]]
        return LazyView(tuple(parts), _put(views[0].indices, dim, tuple(index)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.indices))

    def with_index(self, dim: int, index: Index) -> "LazyView":
        return LazyView(self.parts, _put(self.indices, dim, index))

    def select(self, dim: int, positions: Iterable[int]) -> "LazyView":
        """Some positions along ``dim``, with zeros for those beyond the ends."""
        index = self.indices[dim]
        return self.with_index(dim, tuple(index[at] if 0 <= at < len(index) else ZERO for at in positions))

    def window(self, dim: int, start: int, stop: int) -> "LazyView":
        if 0 <= start <= stop <= len(self.indices[dim]):
            return self.with_index(dim, self.indices[dim][start:stop])
        return self.select(dim, range(start, stop))

    def pad(self, dim: int, before: int, after: int, mode: str = "constant") -> "LazyView":
        """As ``F.pad`` along one dim. The constant is zero."""
        size = len(self.indices[dim])
        if not size or not (before or after):
            return self.window(dim, -before, size + after)
        source = {
            "constant": lambda at: at,
            "replicate": lambda at: min(max(at, 0), size - 1),
            "reflect": lambda at: size - 1 - abs(size - 1 - abs(at)),
            "circular": lambda at: at % size,
        }[mode]
        return self.select(dim, map(source, range(-before, size + after)))

    def repeat_interleave(self, dim: int, times: int) -> "LazyView":
        return self.with_index(dim, tuple(at for at in self.indices[dim] for _ in range(times)))

    def unsqueeze(self, dim: int) -> "LazyView":
        """Each part has to be unsqueezed too."""
        parts = (Part((*at[:dim], 0, *at[dim:]), (*n[:dim], 1, *n[dim:])) for at, n in self.parts)
        return LazyView(tuple(parts), (*self.indices[:dim], (0,), *self.indices[dim:]))

    def margin(self, dim: int, length: int) -> tuple["LazyView", Reader]:
        """For a tensor that continues this along ``dim``, and repeats where this does in the other dims.

        It returns a view that ``cat`` joins to this one, and what makes its one part from that tensor.
        """
        parts = LazyView.of(_put(self.shape, dim, length)).parts
        base = LazyView(parts, tuple(map(_first_positions, self.indices))).with_index(dim, _identity(length))
        view = LazyView(LazyView.of(base.shape).parts, _put(self.indices, dim, _identity(length)))
        return view, base.reader()

    def reader(self, order: Sequence[int] | None = None, is_thin: bool = False) -> Reader:
        """Its result may be a view of a part. The arguments apply to a new tensor, as in ``writer``."""
        for number, (origin, shape) in enumerate(self.parts):
            slices = tuple(map(_as_slice, self.indices, origin, shape))
            if None not in slices:
                key = _key(slices, shape)
                return itemgetter(number) if key is None else partial(_view_of_part, number, key)
        return self.writer(order, is_thin)

    def writer(self, order: Sequence[int] | None = None, is_thin: bool = False) -> Reader:
        """Its result is a new tensor, with its dims in ``order`` from the outermost in memory.

        A thin one, such as a halo, is zeroed as a whole, which is cheaper than a kernel for each margin.
        """
        order, shape = list(order or range(len(self.indices))), self.shape
        if order == sorted(order) and (dim := self._joined_along()) is not None:
            return partial(_joined, dim)
        copies = []
        for number, (origin, sizes) in enumerate(self.parts):
            for moves in product(*map(_moves_from_part, self.indices, origin, sizes)):
                targets, sources = zip(*moves)
                copies.append((_key(targets, shape) or ..., number, _key(sources, sizes)))
        fills: list[tuple[_Key, _Key | None]] = []
        for dim in reversed(order):
            lead = (slice(None),) * dim
            repeats, zeros = _fills(self.indices[dim])
            fills += [((*lead, target), (*lead, source)) for target, source in repeats]
            fills += [((*lead, target), None) for target in zeros]
        if is_zeroed := is_thin and any(source is None for _, source in fills):
            fills = [fill for fill in fills if fill[1] is not None]
        return _Writer(shape, dense_strides(shape, order), is_zeroed, tuple(copies), tuple(fills))

    def _joined_along(self) -> int | None:
        """The dim along which this is just its parts concatenated, if it is."""
        views = [LazyView.of(shape) for _, shape in self.parts]
        dims = (dim for dim, start in enumerate(self.parts[-1].origin) if start)
        return next((dim for dim in dims if LazyView.cat(views, dim) == self), None)


_Key = tuple[slice, ...] | EllipsisType


@dataclass(frozen=True)
class _Writer:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    is_zeroed: bool
    #: Where to, from which part, and from where in it.
    copies: tuple[tuple[_Key, int, _Key | None], ...]
    #: Where to, and from where in the result itself. None stands for zeros.
    fills: tuple[tuple[_Key, _Key | None], ...]

    def __call__(self, parts: Sequence[Tensor]) -> Tensor:
        out = parts[0].new_empty_strided(self.shape, self.stride)
        if self.is_zeroed:
            out.zero_()
        for target, number, source in self.copies:
            out[target] = parts[number] if source is None else parts[number][source]
        for target, source in self.fills:
            if source is None:
                out[target].zero_()
            else:
                out[target] = out[source]
        return out


def _view_of_part(number: int, key: _Key, parts: Sequence[Tensor]) -> Tensor:
    return parts[number][key]


def _joined(dim: int, parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), dim).contiguous()


def _key(slices: Sequence[Any], shape: Sequence[int]) -> _Key | None:
    """``slices`` in the form that torch applies fastest, or None if they take everything."""
    key = [slice(None) if len(range(size)[each]) == size else each for each, size in zip(slices, shape)]
    while key and key[-1] == slice(None):
        key.pop()
    return tuple(key) or None


def _put(items: tuple, at: int, item: object) -> tuple:
    return (*items[:at], item, *items[at + 1 :])


@lru_cache(maxsize=1024)
def _identity(size: int) -> Index:
    return tuple(range(size))


@lru_cache(maxsize=4096)
def _first_positions(index: Index) -> Index:
    """The inverse of ``index``: for each position in the base, the first that shows it."""
    firsts = {source: at for at, source in reversed(list(enumerate(index)))}
    return tuple(firsts.get(source, ZERO) for source in range(max(index, default=ZERO) + 1))


@lru_cache(maxsize=4096)
def _as_slice(index: Index, origin: int, size: int) -> slice | None:
    start, step = index[0] - origin if index else 0, index[1] - index[0] if len(index) > 1 else 1
    if start < 0 or step < 1 or index != tuple(range(origin + start, origin + size, step)[: len(index)]):
        return None
    return slice(start, start + step * len(index), step)


@lru_cache(maxsize=4096)
def _moves_from_part(index: Index, origin: int, size: int) -> list[tuple[slice, slice]]:
    firsts = _first_positions(index)[origin : origin + size]
    return _as_slices([(target, source) for source, target in enumerate(firsts) if target != ZERO])


@lru_cache(maxsize=4096)
def _fills(index: Index) -> tuple[list[tuple[slice, slice]], list[slice]]:
    """The moves from each position that first shows a value to those that repeat it, and the zeros."""
    firsts, seen = _first_positions(index), Counter[int]()
    by_repeat = defaultdict(list)
    for at, source in enumerate(index):
        if source != ZERO and seen[source]:
            by_repeat[seen[source]].append((at, firsts[source]))
        seen[source] += 1
    zeros = _as_slices([(at, at) for at, source in enumerate(index) if source == ZERO])
    return [move for pairs in by_repeat.values() for move in _as_slices(pairs)], [at for at, _ in zeros]


def _as_slices(pairs: list[tuple[int, int]]) -> list[tuple[slice, slice]]:
    """Pairs of positions as few pairs of slices."""
    runs: list[list[tuple[int, int]]] = []
    for pair in pairs:
        if runs and _continues(runs[-1], pair):
            runs[-1].append(pair)
        else:
            runs.append([pair])
    sides = (zip(*run) for run in runs)
    return [(_slice_of(targets), _slice_of(sources)) for targets, sources in sides]


def _continues(run: list[tuple[int, int]], pair: tuple[int, int]) -> bool:
    steps = [new - last for new, last in zip(pair, run[-1])]
    return min(steps) > 0 if len(run) == 1 else steps == [b - a for a, b in zip(*run[:2])]


def _slice_of(positions: Sequence[int]) -> slice:
    return slice(positions[0], positions[-1] + 1, positions[1] - positions[0] if len(positions) > 1 else 1)
