"""Which heads and tokens each rank attends with."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from surgery.comm.group import Group
from surgery.comm.intervals import Interval, Spans, even_intervals, merged, total_length

#: Indices into a group.
Rows = tuple[tuple[int, ...], ...]
_Held = tuple[Spans, ...]


class Share(NamedTuple):
    """One rank's part of an attention."""

    heads: Interval
    key_heads: Interval
    queries: Spans
    keys: Spans


@dataclass(frozen=True)
class AttentionGrid:
    """The ranks of ``group`` as ``rows``. A row shares out the heads; keys travel round a column.

    Attributes:
        rows: One row is Ulysses, and one column is a ring.
        ring: This rank's column.
        heads: The most that a rank attends at a time. None for all of its share.
    """

    group: Group
    rows: Rows
    ring: Group
    heads: int | None = None

    def in_one_row(self) -> "AttentionGrid":
        return replace(self, rows=(tuple(range(self.group.size)),), ring=Group.alone())


def shares(
    rows: Rows, heads: int, key_heads: int, queries: _Held, keys: _Held, causal: bool, split_queries: bool
) -> list[Share]:
    """Each rank's share in a grid with these rows, given the tokens that each rank holds.

    If there are fewer heads than ranks in a row, those with the same head split its queries, or
    without ``split_queries`` all but one idle.
    """
    found, group_size = {}, heads // key_heads
    for position, row in enumerate(rows):
        row_queries, row_keys = (_tokens(rows, position, held, causal) for held in (queries, keys))
        for rank, (own, part, parts) in zip(row, _head_shares(heads, len(row), split_queries)):
            own_queries = merged(even_intervals(span, parts)[part] for span in row_queries)
            found[rank] = Share(own, key_heads_of(own, group_size), own_queries, row_keys)
    return [found[rank] for rank in range(len(found))]


def key_heads_of(heads: Interval, group_size: int) -> Interval:
    """Those that serve ``heads``, if each serves ``group_size`` of them."""
    return (heads[0] // group_size, -(-heads[1] // group_size)) if heads[0] < heads[1] else (0, 0)


def has_whole_groups(heads: Interval, group_size: int) -> bool:
    """Whether each of the key heads of ``heads`` serves equally many of them, as the kernels assume."""
    start, stop = heads
    return start % group_size == stop % group_size == 0 or start // group_size == (stop - 1) // group_size


def rounds_of(heads: Interval, group_size: int, most: int) -> list[Interval]:
    """``heads`` in runs of ``most`` or fewer. Each has the key heads of the one before, or none of them."""
    start, stop = heads
    cuts = [start]
    while start < stop:
        end = min(start + most, stop)
        boundary = end - end % group_size
        if start % group_size and start > heads[0]:  # the run before began this key head's group
            end = min(end, start - start % group_size + group_size)
        elif start < boundary and end < stop:
            end = boundary
        cuts.append(start := end)
    return list(pairwise(cuts))


def _tokens(rows: Rows, position: int, held: _Held, causal: bool) -> Spans:
    if causal and len(rows) > 1:
        # Late queries see more keys than early ones, so a row takes a stretch from each end.
        # The stretches end where even shards do, or in their middles.
        total, ranks = sum(map(total_length, held)), len(held)
        starts = [start for start, _ in even_intervals((0, total), ranks)]
        halves = [(total + 2 * ranks - 1 - rank) // (2 * ranks) for rank in range(ranks)]
        cuts = [*(cut for start, half in zip(starts, halves) for cut in (start, start + half)), total]
        stretches = list(pairwise(cuts[:: len(rows[position])]))
        return merged([stretches[position], stretches[-1 - position]])
    return merged(span for rank in rows[position] for span in held[rank])


def _head_shares(heads: int, ranks: int, split_queries: bool) -> list[tuple[Interval, int, int]]:
    """For each rank its heads, and which part of how many of their queries."""
    if heads >= ranks or not split_queries:
        return [(own, 0, 1) for own in even_intervals((0, heads), ranks)]
    teams = [stop - start for start, stop in even_intervals((0, ranks), heads)]
    return [((head, head + 1), part, parts) for head, parts in enumerate(teams) for part in range(parts)]
