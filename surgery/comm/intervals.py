"""Half-open ranges of positions along one dim."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise

Interval = tuple[int, int]
#: The positions that a tensor holds along one dim, in its own order.
Spans = tuple[Interval, ...]


def even_intervals(span: Interval, count: int) -> list[Interval]:
    """``span`` in ``count`` parts as equal as can be, the larger ones first."""
    lengths = ((span[1] - span[0] + count - 1 - part) // count for part in range(count - 1))
    return list(pairwise([*accumulate(lengths, initial=span[0]), span[1]]))


def overlap(a: Interval, b: Interval) -> Interval:
    """The common part, which may be empty."""
    start = max(a[0], b[0])
    return start, max(start, min(a[1], b[1]))


def merged(intervals: Iterable[Interval]) -> Spans:
    """The same positions in ascending order, with no interval empty or adjacent to the next."""
    spans: list[Interval] = []
    for start, stop in sorted(intervals):
        if start < stop:
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, stop))
    return tuple(spans)


def total_length(spans: Iterable[Interval]) -> int:
    return sum(stop - start for start, stop in spans)


def with_offsets(spans: Spans) -> Iterator[tuple[int, Interval]]:
    """Each span, with where it starts in a tensor that holds them one after another."""
    offset = 0
    for span in spans:
        yield offset, span
        offset += span[1] - span[0]


def common_runs(a: Spans, b: Spans) -> Iterator[tuple[int, int, int]]:
    """The positions that two tensors share: where each run starts in the one and the other, and its length.

    The spans of both must ascend.
    """
    left, right = with_offsets(a), with_offsets(b)
    ours, theirs = next(left, None), next(right, None)
    while ours and theirs:
        start, stop = overlap(ours[1], theirs[1])
        if start < stop:
            yield ours[0] + start - ours[1][0], theirs[0] + start - theirs[1][0], stop - start
        if ours[1][1] <= theirs[1][1]:
            ours = next(left, None)
        else:
            theirs = next(right, None)
