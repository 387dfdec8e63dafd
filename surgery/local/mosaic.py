"""Padded, repeated and concatenated tensors that have not been written out.

A convolution reads a mosaic block by block, and sees from it which positions are zero or equal.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

#: For each position along one dim, the position in the base that it shows, or ``ZERO``.
Index = tuple[int, ...]
ZERO = -1


class Part(NamedTuple):
    origin: tuple[int, ...]
    tensor: Tensor


@dataclass(frozen=True)
class Mosaic:
    """Element ``[i, j, ...]`` is ``base[indices[0][i], indices[1][j], ...]``, and ``parts`` tile the base."""

    parts: tuple[Part, ...]
    indices: tuple[Index, ...]

    @staticmethod
    def of(tensor: Tensor) -> "Mosaic":
        return Mosaic((Part((0,) * tensor.ndim, tensor),), tuple(map(_identity, tensor.shape)))

    @staticmethod
    def cat(mosaics: Sequence["Mosaic"], dim: int) -> "Mosaic | None":
        """None unless they are padded and repeated alike in the other dims."""
        if len({mosaic.with_index(dim, ()).indices for mosaic in mosaics}) > 1:
            return None
        parts: list[Part] = []
        index: list[int] = []
        for mosaic in mosaics:
            shift = max((origin[dim] + tensor.size(dim) for origin, tensor in parts), default=0)
            parts += [Part(_put(at, dim, at[dim] + shift), tensor) for at, tensor in mosaic.parts]
            index += [ZERO if at == ZERO else at + shift for at in mosaic.indices[dim]]
        return Mosaic(tuple(parts), _put(mosaics[0].indices, dim, tuple(index)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.indices))

    @property
    def sample(self) -> Tensor:
        """A tensor with its dtype and device."""
        return self.parts[0].tensor

    def with_index(self, dim: int, index: Index) -> "Mosaic":
        return Mosaic(self.parts, _put(self.indices, dim, index))

    def select(self, dim: int, positions: Iterable[int]) -> "Mosaic":
        """Some positions along ``dim``, with zeros for those beyond the ends."""
        index = self.indices[dim]
        return self.with_index(dim, tuple(index[at] if 0 <= at < len(index) else ZERO for at in positions))

    def window(self, dim: int, start: int, stop: int) -> "Mosaic":
        if 0 <= start <= stop <= len(self.indices[dim]):
            return self.with_index(dim, self.indices[dim][start:stop])
        return self.select(dim, range(start, stop))

    def pad(self, dim: int, before: int, after: int, mode: str = "constant") -> "Mosaic":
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

    def repeat_interleave(self, dim: int, times: int) -> "Mosaic":
        return self.with_index(dim, tuple(at for at in self.indices[dim] for _ in range(times)))

    def unsqueeze(self, dim: int) -> "Mosaic":
        parts = (Part((*at[:dim], 0, *at[dim:]), tensor.unsqueeze(dim)) for at, tensor in self.parts)
        return Mosaic(tuple(parts), (*self.indices[:dim], (0,), *self.indices[dim:]))

    def to(self, dtype: torch.dtype) -> "Mosaic":
        return replace(self, parts=tuple(Part(at, tensor.to(dtype)) for at, tensor in self.parts))

    def copied(self) -> "Mosaic":
        return replace(self, parts=tuple(Part(at, tensor.clone()) for at, tensor in self.parts))

    def compact(self) -> "Mosaic":
        """With copies of the parts that would keep much larger tensors alive."""
        parts = (
            Part(at, tensor if 2 * tensor.nbytes > tensor.untyped_storage().nbytes() else tensor.clone())
            for at, tensor in self.parts
        )
        return replace(self, parts=tuple(parts))

    def margin(self, tensor: Tensor, dim: int) -> "Mosaic":
        """``tensor`` in a form that ``cat`` joins to this along ``dim``. It must repeat where this does."""
        base = Mosaic(Mosaic.of(tensor).parts, tuple(map(_first_positions, self.indices)))
        index = _identity(tensor.size(dim))
        return Mosaic(Mosaic.of(base.with_index(dim, index).read()).parts, _put(self.indices, dim, index))

    def read(self, order: Sequence[int] | None = None) -> Tensor:
        """The values, which may be a view of a part. ``order`` applies to a new tensor, as in ``write``."""
        for origin, tensor in self.parts:
            slices = tuple(map(_as_slice, self.indices, origin, tensor.shape))
            if None not in slices:
                return tensor[slices]
        return self.write(order)

    def write(self, order: Sequence[int] | None = None) -> Tensor:
        """The values in a new tensor, with its dims in ``order`` from the outermost in memory."""
        order = list(order or range(len(self.indices)))
        out = torch.empty_permuted(self.shape, order, dtype=self.sample.dtype, device=self.sample.device)
        for origin, tensor in self.parts:
            for moves in product(*map(_moves_from_part, self.indices, origin, tensor.shape)):
                targets, sources = zip(*moves)
                out[targets] = tensor[sources]
        for dim in reversed(order):
            lead = (slice(None),) * dim
            repeats, zeros = _fills(self.indices[dim])
            for target, source in repeats:
                out[(*lead, target)] = out[(*lead, source)]
            for target in zeros:
                out[(*lead, target)].zero_()
        return out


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
    start = index[0] - origin if index else 0
    inside = (
        0 <= start <= size - len(index) and index == tuple(range(origin + start, origin + size))[: len(index)]
    )
    return slice(start, start + len(index)) if inside else None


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
