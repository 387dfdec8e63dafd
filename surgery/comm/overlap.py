"""An all-to-all that travels while the caller computes, in the backward pass too.

Its start and its end are two nodes of autograd's graph. Autograd runs nodes in the reverse of the order in
which they were made, so the end's backward starts the adjoint and the start's backward waits for it. What
the caller computed in between hides both exchanges.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from surgery.comm.functional import is_in_graph
from surgery.comm.group import Group
from surgery.comm.redistribute import AllToAll, redistribute, tracks_grad
from surgery.comm.schedule import Schedule


class Exchange:
    """Starts the all-to-all of ``schedule``. All ranks must start and finish theirs in the same order.

    Args:
        after: An exchange that took another part of the same tensors. The gradients of all parts then stay
            in their inboxes until the last has come, and are summed in one buffer.
        behind: A result of another exchange, which the backward pass must reach if it reaches this one.
            Otherwise a rank that made no use of it would leave out a collective.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        schedule: Schedule,
        group: Group,
        after: "Exchange | None" = None,
        behind: Tensor | None = None,
    ) -> None:
        self._flight = flight = _Flight(schedule, group, is_first=after is None)
        self._sources: Sequence[Tensor] = ()
        if after is not None:
            after._flight.following, tensors = flight, after._sources or tensors
        if tracks_grad(*tensors):
            self._sources = _Start.apply(flight, behind, *tensors)
        else:
            flight.pending = AllToAll(tensors, schedule, group)

    def finish(self, totals: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        """The results. If the route leaves gaps, they can be added to ``totals`` in place."""
        if not self._sources:
            return self._flight.results(totals)
        results: Sequence[Tensor] = _Finish.apply(self._flight, len(totals), *totals, *self._sources)
        return results


@dataclass
class _Flight:
    """What the two nodes share. ``pending`` is the exchange in the forward pass, and then its adjoint."""

    schedule: Schedule
    group: Group
    is_first: bool
    following: "_Flight | None" = None
    pending: AllToAll | None = None

    def results(self, totals: Sequence[Tensor]) -> Sequence[Tensor]:
        pending, self.pending = self.pending, None
        assert pending is not None
        return pending.results(totals)


class _Start(torch.autograd.Function):
    """It hands on its inputs, so that the nodes that take them run before it in the backward pass."""

    @staticmethod
    def forward(ctx: Any, flight: _Flight, _: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.flight, flight.pending = flight, AllToAll(tensors, flight.schedule, flight.group)
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if (pending := (flight := ctx.flight).pending) is not None:
            pending.wait()
        if pending is None or not flight.is_first:
            return None, None, *grads
        totals: Sequence[Tensor] = ()
        while flight is not None:
            totals, flight = flight.results(totals), flight.following
        return None, None, *totals


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: _Flight, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The first ``count`` tensors are totals, and the others the sources."""
        ctx.flight, ctx.count = flight, count
        ctx.mark_dirty(*tensors[:count])
        return tuple(flight.results(tensors[:count]))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        flight, adjoint = ctx.flight, ctx.flight.schedule.adjoint
        if torch.is_grad_enabled() or is_in_graph():  # a graph of the backward pass must hold the exchange
            flight.pending = None
            return None, None, *grads[: ctx.count], *redistribute(grads, adjoint, flight.group)
        flight.pending = AllToAll(grads, adjoint, flight.group)
        return None, None, *grads[: ctx.count], *[None] * len(grads)
