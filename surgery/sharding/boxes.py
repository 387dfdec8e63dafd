"""A rank's local shard as boxes of the full tensor, which is how files store and address it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from surgery.comm.intervals import Spans, merged, with_offsets
from surgery.sharding.layout import Layout


class Box(NamedTuple):
    """Consecutive positions along each dim: where they lie in the full tensor, and in the local shard."""

    full: tuple[slice, ...]
    local: tuple[slice, ...]

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(each.start for each in self.full)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(each.stop - each.start for each in self.full)


def held_spans(shape: Sequence[int], layouts: Iterable[Layout]) -> tuple[Spans, ...]:
    """This rank's positions along each dim, under ``layouts`` from the outermost in."""
    held = [merged([(0, size)]) for size in shape]
    for layout in layouts:
        origins, own = range(0, layout.size, layout.period or 1), layout.spans[layout.group.rank]
        kept = merged((origin + start, origin + stop) for origin in origins for start, stop in own)
        held[layout.dim] = _select(held[layout.dim], kept)
    return tuple(held)


@lru_cache(maxsize=256)
def boxes(held: tuple[Spans, ...]) -> Mapping[tuple[int, ...], Box]:
    """The boxes that make up a shard, by their offsets. An empty shard has none."""
    found = (
        Box(
            tuple(slice(start, stop) for _, (start, stop) in sides),
            tuple(slice(offset, offset + stop - start) for offset, (start, stop) in sides),
        )
        for sides in product(*map(with_offsets, held))
    )
    return {box.offsets: box for box in found}


def _select(spans: Spans, kept: Spans) -> Spans:
    """Of the positions ``spans``, laid end to end, those at ``kept``."""
    return merged(
        (max(start, start + first - offset), min(stop, start + last - offset))
        for offset, (start, stop) in with_offsets(spans)
        for first, last in kept
    )
