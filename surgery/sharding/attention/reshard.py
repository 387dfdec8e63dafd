"""The all-to-all from sharded tokens to each rank's share of an attention, and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from surgery._meta import Geometry, dense_like, dense_meta, stride_order
from surgery._symbols import remembered
from surgery.comm.group import Group
from surgery.comm.intervals import Interval, Spans, merged
from surgery.comm.redistribute import move, redistribute, schedule_for
from surgery.comm.route import Method, Route
from surgery.comm.schedule import Schedule, Transfer
from surgery.sharding.attention.grid import Rows, Share, has_whole_groups, shares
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
    """One rank's moves for one attention."""

    heads: int
    key_heads: int
    shares: list[Share]
    share: Share
    schedule: Schedule

    @staticmethod
    @remembered(256)
    def of(
        rows: Rows,
        rank: int,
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
        return Reshard(heads, key_heads, everyone, everyone[rank], schedule_for(transfers, rank))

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

    @property
    def has_whole_groups(self) -> bool:
        return has_whole_groups(self.share.heads, self.heads // self.key_heads)


def attention_like(query: Geometry, features: int) -> Tensor:
    """The geometry of an attention's result. Fused kernels give it the query's stride order."""
    return dense_meta((*query.shape[:-1], features), query.dtype, _order(query))


def _order(geometry: Geometry) -> tuple[int, ...]:
    """Its dims from the outermost in memory, but with the features last."""
    return tuple(sorted(stride_order(dense_like(geometry)), key=lambda dim: dim == len(geometry.shape) - 1))


def _route(x: Tokens, wanted: list[tuple[Interval, Spans]]) -> Route:
    ndim, all_heads = len(x.geometry.shape), ((0, x.geometry.shape[-3]),)
    have = {rank: (all_heads, spans) for rank, spans in enumerate(x.spans)}
    want = {rank: (merged([heads]), tokens) for rank, (heads, tokens) in enumerate(wanted)}
    return Route(Method.ALL_TO_ALL, (ndim - 3, ndim - 2), (1, x.periods), have, want)
