"""The all-to-all from sharded tokens to each rank's share of an attention, and back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from surgery._meta import Geometry, dense_like, dense_meta, stride_order
from surgery._symbols import remembered
from surgery.comm.functional import is_in_graph
from surgery.comm.group import Group
from surgery.comm.intervals import Interval, Spans, merged
from surgery.comm.redistribute import move, redistribute, schedule_for
from surgery.comm.route import Method, Route
from surgery.comm.schedule import Schedule, Transfer
from surgery.sharding.attention.grid import Rows, Share, has_whole_groups, key_heads_of, rounds_of, shares
from surgery.sharding.layout import Layout


class Tokens(NamedTuple):
    """An operand of attention, whose last dims are heads, tokens and features, with each rank's tokens."""

    geometry: Geometry
    spans: tuple[Spans, ...]
    #: The spans are those of one period. Only one row of ranks can take several, and with no mask.
    periods: int = 1


def token_layout(own: Layout | None, shape: Sequence[int], group: Group) -> Layout:
    """A tensor's ``own`` layout if that is along its tokens, or else an even one."""
    dim = len(shape) - 2
    if own is not None and (own.group, own.dim, own.outer) == (group, dim, 1):
        return own
    return Layout.even(group, dim, shape[dim])


@dataclass(frozen=True)
class Reshard:
    """One rank's moves for one attention, or for one round of it.

    Attributes:
        most_heads: How many a rank attends at a time, if not all of its share.
        keeps_keys: Whether this round uses the keys and values of the one before, and so receives none.
    """

    heads: int
    key_heads: int
    shares: list[Share]
    share: Share
    schedule: Schedule
    most_heads: int | None = None
    keeps_keys: bool = False

    @staticmethod
    @remembered(256)
    def of(
        rows: Rows,
        rank: int,
        most_heads: int | None,
        query: Tokens,
        key: Tokens,
        value: Tokens,
        causal: bool,
        split_queries: bool = True,
    ) -> "Reshard":
        heads, key_heads = query.geometry.shape[-3], key.geometry.shape[-3]
        everyone = shares(rows, heads, key_heads, query.spans, key.spans, causal, split_queries)
        queries = _route(query, [(share.heads, share.queries) for share in everyone])
        keys = _route(key, [(share.key_heads, share.keys) for share in everyone])
        transfers = tuple(
            Transfer(route, tuple(x.geometry.shape), _order(x.geometry))
            for route, x in ((queries, query), (keys, key), (keys, value))
        )
        return Reshard(heads, key_heads, everyone, everyone[rank], schedule_for(transfers, rank), most_heads)

    def has_rounds(self) -> bool:
        """In a graph the compiler orders the steps, and all heads are attended at once."""
        return not is_in_graph() and len(self.rounds) > 1

    @cached_property
    def rounds(self) -> list["Reshard"]:
        """The same bytes in several exchanges. A rank with fewer heads than others has none in the last."""
        if self.most_heads is None or self.schedule.is_identity:
            return [self]
        served, rank, rounds = self.heads // self.key_heads, self.schedule.rank, []
        held = [(0, 0)] * len(self.shares)
        for runs in zip_longest(*(rounds_of(share.heads, served, self.most_heads) for share in self.shares)):
            runs = tuple(run or (share.heads[0],) * 2 for run, share in zip(runs, self.shares))
            used = [key_heads_of(run, served) for run in runs]
            new = [(0, 0) if now == before else now for now, before in zip(used, held)]
            transfers = tuple(map(_for_heads, self.schedule.transfers, (runs, new, new)))
            parts = [s._replace(heads=a, key_heads=b) for a, b, s in zip(runs, used, self.shares)]
            schedule, keeps_keys = Schedule(transfers, rank, Method.ALL_TO_ALL), new[rank] != used[rank]
            rounds.append(Reshard(self.heads, self.key_heads, parts, parts[rank], schedule, None, keeps_keys))
            held = used
        return rounds

    def way_back(self, out: Tensor) -> Schedule:
        """What ``to_tokens`` runs."""
        route, _, order = self.schedule.transfers[0]
        return schedule_for((Transfer(route.adjoint, tuple(out.shape), order),), self.schedule.rank)

    def to_heads(self, shards: Sequence[Tensor], group: Group) -> Sequence[Tensor]:
        """This rank's share of query, key and value, from its local shards of them."""
        return redistribute(shards, self.schedule, group)

    def to_tokens(self, out: Tensor, group: Group) -> Tensor:
        """This rank's shard of the result, from the output for its share."""
        route, _, order = self.schedule.transfers[0]
        return move(out, route.adjoint, group, order)

    def key_head_index(self, device: torch.device) -> Tensor | None:
        """For each of this rank's heads, which of its key heads it uses. None if they pair off."""
        if self.heads == self.key_heads:
            return None
        return (
            torch.arange(*self.share.heads, device=device) // (self.heads // self.key_heads)
            - self.share.key_heads[0]
        )

    @cached_property
    def has_whole_groups(self) -> bool:
        return has_whole_groups(self.share.heads, self.heads // self.key_heads)

    @cached_property
    def attended(self) -> slice:
        """The heads that the kernel is called with. With none, it runs on zeros in place of one."""
        start, stop = self.share.heads
        return slice(start, stop) if start < stop else slice(start % self.heads, start % self.heads + 1)


def attention_like(query: Geometry, features: int) -> Tensor:
    """The geometry of an attention's result. Fused kernels give it the query's stride order."""
    return dense_meta((*query.shape[:-1], features), query.dtype, _order(query))


def _order(geometry: Geometry) -> tuple[int, ...]:
    """Its dims from the outermost in memory, but with the features last."""
    return tuple(sorted(stride_order(dense_like(geometry)), key=lambda dim: dim == len(geometry.shape) - 1))


def _for_heads(transfer: Transfer, heads: Sequence[Interval]) -> Transfer:
    """The same, if each rank wants only these heads."""
    want = {rank: (merged([heads[rank]]), tokens) for rank, (_, tokens) in transfer.route.want.items()}
    return transfer._replace(route=replace(transfer.route, want=want))


def _route(x: Tokens, wanted: list[tuple[Interval, Spans]]) -> Route:
    ndim, all_heads = len(x.geometry.shape), ((0, x.geometry.shape[-3]),)
    have = {rank: (all_heads, spans) for rank, spans in enumerate(x.spans)}
    want = {rank: (merged([heads]), tokens) for rank, (heads, tokens) in enumerate(wanted)}
    return Route(Method.ALL_TO_ALL, (ndim - 3, ndim - 2), (1, x.periods), have, want)
