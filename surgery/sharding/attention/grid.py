"""Which heads and tokens each rank attends with."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from surgery.comm.collectives import Interval, even_intervals
from surgery.comm.group import Group


class Share(NamedTuple):
    """One rank's part of an attention. Tokens come as lists of intervals."""

    heads: Interval
    key_heads: Interval
    queries: tuple[Interval, ...]
    keys: tuple[Interval, ...]


@dataclass(frozen=True)
class AttentionGrid:
    """The ranks of ``group`` as ``rows``. A row shares out the heads; keys travel round a column.

    Attributes:
        rows: Indices into ``group``. One row is Ulysses, and one column is a ring.
        ring: This rank's column.
    """

    group: Group
    rows: tuple[tuple[int, ...], ...]
    ring: Group

    @staticmethod
    def one_row(group: Group) -> "AttentionGrid":
        return AttentionGrid(group, (tuple(range(group.size)),), Group.alone())

    def shares(
        self,
        heads: int,
        key_heads: int,
        queries: tuple[Interval, ...],
        keys: tuple[Interval, ...],
        *,
        causal: bool = False,
        split_queries: bool = True,
    ) -> list[Share]:
        """Each rank's share, given the tokens that each rank holds.

        If there are fewer heads than ranks in a row, those with the same head split its queries, or
        without ``split_queries`` all but one idle.
        """
        shares, group_size = {}, heads // key_heads
        for position, row in enumerate(self.rows):
            row_queries, row_keys = (self._tokens(position, held, causal) for held in (queries, keys))
            for rank, (own, part, parts) in zip(row, _head_shares(heads, len(row), split_queries)):
                used = (own[0] // group_size, -(-own[1] // group_size)) if own[0] < own[1] else (0, 0)
                pieces = tuple(even_intervals(span, parts)[part] for span in row_queries)
                shares[rank] = Share(own, used, pieces, row_keys)
        return [shares[rank] for rank in range(self.group.size)]

    def _tokens(self, position: int, held: tuple[Interval, ...], causal: bool) -> tuple[Interval, ...]:
        if causal and len(self.rows) > 1:
            # Late queries see more keys than early ones, so a row takes a stretch from each end.
            stretches = even_intervals((0, held[-1][1]), 2 * len(self.rows))
            return _merged([stretches[position], stretches[-1 - position]])
        return _merged(held[rank] for rank in self.rows[position])


def _head_shares(heads: int, ranks: int, split_queries: bool) -> list[tuple[Interval, int, int]]:
    """For each rank its heads, and which part of how many of their queries."""
    if heads >= ranks or not split_queries:
        return [(own, 0, 1) for own in even_intervals((0, heads), ranks)]
    teams = [stop - start for start, stop in even_intervals((0, ranks), heads)]
    return [((head, head + 1), part, parts) for head, parts in enumerate(teams) for part in range(parts)]


def _merged(intervals: Iterable[Interval]) -> tuple[Interval, ...]:
    merged: list[Interval] = []
    for start, stop in sorted(intervals):
        if merged and merged[-1][1] == start:
            start = merged.pop()[0]
        merged.append((start, stop))
    return tuple(merged)
