"""Giving every rank the tiles' results, and the one-device gradients.

A rank's graph covers only its own tiles. It is fenced by two nodes that every rank has: ``enter``
before it, which sums the gradients of all tiles, and ``share`` after it.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from surgery._meta import dense_like
from surgery.comm.collectives import all_reduce, broadcast
from surgery.comm.host import gather_numbers
from surgery.comm.redistribute import move
from surgery.sharding.layout import Layout
from surgery.tiling.dry_run import Blank
from surgery.tiling.phantom import NotParallel, Origin, Phantom
from surgery.tiling.schedule import TileSchedule


def enter(sources: Sequence[Tensor], schedule: TileSchedule) -> tuple[Tensor, dict[int, Tensor]]:
    """A token for ``share``, and by id an alias of each source for the tiles to use in its place."""
    token, *aliases = _Enter.apply(schedule, *sources)
    return token, {id(source): alias for source, alias in zip(sources, aliases)}


def check_fenced(results: Sequence[Tensor], token: Tensor) -> None:
    """Refuse a graph that has a way round ``enter``: those gradients would miss the other ranks' tiles."""
    seen, stack = {None, token.grad_fn}, [result.grad_fn for result in results]
    while stack:
        if (node := stack.pop()) in seen or node is None:
            continue
        seen.add(node)
        if not node.next_functions:
            raise NotParallel("a tile needs the gradient of a tensor that is not a parameter or an argument")
        if node.name() == "CheckpointFunctionBackward":
            raise NotParallel("a tile is checkpointed with use_reentrant=True")
        stack += [successor for successor, _ in node.next_functions]


def share(
    token: Tensor, results: Sequence[Tensor | Blank], leaders: Sequence[int], schedule: TileSchedule
) -> Sequence[Tensor]:
    """Every result on every rank. A rank gives those that its team computed, and blanks for the rest."""
    shared: Sequence[Tensor] = _Share.apply(token, leaders, schedule, *results)
    return shared


def collect(
    results: list[Tensor | Blank], leaders: Sequence[int], schedule: TileSchedule, host: bool
) -> Iterator[Tensor]:
    """As ``share``, but all ranks except the first get phantoms. It empties ``results`` as it goes."""
    everyone = schedule.everyone
    for leader in leaders:
        result = results.pop(0)
        blank = result if isinstance(result, Blank) else Blank.of(result)
        size, device = blank.like.numel(), torch.device("cpu") if host else blank.device
        source, first = (Layout.on_one_rank(everyone, holder, 0, size) for holder in (leader, 0))
        flat = torch.empty(0, dtype=blank.like.dtype, device=device)
        if everyone.rank == leader and isinstance(result, Tensor):
            flat = result.as_strided((size,), (1,)).to(device)
        flat = move(flat, source.moving_to(first), everyone)
        like = dense_like(blank.like)
        yield (
            Phantom.like(like, device, origin=Origin())
            if everyone.rank
            else flat.as_strided(like.shape, like.stride())
        )


def in_order_of(tensor: Tensor, blank: Blank) -> Tensor:
    """A copy of ``tensor`` whose strides every rank knows."""
    return torch.empty_like(blank.like, device=blank.device).copy_(tensor)


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, schedule: TileSchedule, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.schedule, ctx.blanks = schedule, [Blank.of(source) for source in sources]
        ctx.set_materialize_grads(False)
        device = sources[0].device if sources else "cpu"
        return torch.empty(0, device=device), *(source.detach() for source in sources)

    @staticmethod
    def backward(ctx: Any, _: Tensor, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("vae_tile has no second derivatives: create_graph=True can't be used")
        everyone, leads = ctx.schedule.everyone, ctx.schedule.team.rank == 0
        used = map(any, zip(*gather_numbers([grad is not None for grad in grads], everyone)))
        totals: list[Tensor | None] = []
        for grad, blank, anywhere in zip(grads, ctx.blanks, used):
            if anywhere and (grad is None or not leads):  # a team's members all hold the team's sum
                grad = torch.zeros_like(blank.like, device=blank.device)
            totals.append(None if grad is None else all_reduce(grad, everyone))
        return None, *totals


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, token: Tensor, leaders: Sequence[int], schedule: TileSchedule, *results: Tensor | Blank
    ) -> tuple[Tensor, ...]:
        ctx.token, ctx.mine = torch.empty_like(token), [isinstance(result, Tensor) for result in results]
        ctx.set_materialize_grads(False)
        shared = []
        for result, leader in zip(results, leaders):
            if isinstance(result, Blank):
                result = torch.empty_like(result.like, device=result.device)
            flat = result.as_strided((result.numel(),), (1,))
            shared.append(
                broadcast(flat, leader, schedule.everyone).as_strided(result.shape, result.stride()).detach()
            )
        return tuple(shared)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return ctx.token, None, None, *(grad if mine else None for grad, mine in zip(grads, ctx.mine))
