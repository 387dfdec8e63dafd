"""Which ranks compute which part of a tiled result."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from surgery._tree import find
from surgery.analysis.call import ModelCall
from surgery.analysis.pictures.canvas import color, new_figure, require_matplotlib
from surgery.analysis.trial import Refusal, Trial
from surgery.api import Passes
from surgery.comm.host import gather_numbers
from surgery.mesh.mesh import MeshLike
from surgery.rewrite.edits import wrapper_of
from surgery.tiling.dry_run import Blank
from surgery.tiling.phantom import NotParallel
from surgery.tiling.runner import TileRunner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELLED = 64


def tiles(
    model: Any,
    passes: Passes | Mapping[str, Passes],
    inputs: Any,
    *,
    world_size: int | None = None,
    mesh: MeshLike | None = None,
    method: str = "decode",
    kwargs: Mapping[str, Any] | None = None,
) -> "Figure":
    """The result of a method that ``vae_tile`` spreads, colored by rank. Arguments are as for ``verify``.

    No tile is computed: the model's own code blends marked tiles, so colors mix where tiles do.
    """
    require_matplotlib()
    trial = Trial(model, passes, ModelCall.of(inputs, kwargs, method), mesh)
    schedule, teams, weights = trial.on_ranks(_footprints, world_size)[0]
    weights = weights / weights.sum(0).clamp(min=1e-30)
    colors = torch.tensor([color(team[0]) for team in teams], dtype=weights.dtype)
    height, width = weights.shape[1:]

    title = f"{len(teams)} tiles of {type(model).__name__}.{method} on {schedule}"
    figure = new_figure(7.5, min(max(7 * height / width, 1), 5) + 1, title)
    axes = figure.subplots()
    image = torch.einsum("thw,tc->hwc", weights, colors).clamp(0, 1)
    axes.imshow(image.numpy(), extent=(0, width, height, 0), interpolation="nearest")
    owners = weights.argmax(0)
    # Outlines run between positions where different tiles have the most weight.
    ys, xs = (owners[:, 1:] != owners[:, :-1]).nonzero().T
    axes.vlines(xs + 1, ys, ys + 1, color="white", capstyle="projecting")
    ys, xs = (owners[1:] != owners[:-1]).nonzero().T
    axes.hlines(ys + 1, xs, xs + 1, color="white", capstyle="projecting")
    for tile, team in enumerate(teams) if len(teams) <= _MOST_LABELLED else ():
        if len(positions := (owners == tile).nonzero().float()):
            (y, x), (tall, wide) = positions.mean(0) + 0.5, positions.amax(0) - positions.amin(0)
            label = f"rank{'s' * (len(team) > 1)} {', '.join(map(str, team))}"
            rotation = 90 if wide < min(width / 9, float(tall)) else 0
            axes.text(float(x), float(y), label, ha="center", va="center", fontsize=8, rotation=rotation)
    axes.set(xlim=(0, width), ylim=(height, 0), xlabel="last dim", ylabel="dim before it")
    return figure


@torch.no_grad()
def _footprints(trial: Trial) -> tuple[str, list[list[int]], Tensor]:
    """The schedule; and for each tile its ranks, and how much it moves each position of the result."""
    call = trial.fresh_call()
    method = call.target(trial.rewritten())
    method = getattr(method, "forward", method)
    if (runner := wrapper_of(method, TileRunner)) is None:
        raise Refusal(f"the passes spread no tiles of {call.method!r}: use vae_tile, and name its method")
    while wrapper_of(method, TileRunner):
        method = method.__wrapped__
    try:
        script, schedule, assemble = runner.survey(method, call.args, call.kwargs)
    except NotParallel as error:
        raise Refusal(f"vae_tile can't spread {call.method}: {error}") from error
    if len(script.tiles) < 2:
        raise Refusal(
            f"{call.method} does not split this input into tiles: give a larger one, or smaller tiles"
        )
    ranks = gather_numbers(schedule.team.ranks, schedule.everyone)

    def marked(calls: tuple[int, ...]) -> Tensor:
        results = {}
        for index, position in script.needed:
            blank = script.calls[index].made[position]
            assert isinstance(blank, Blank)
            results[index, position] = torch.full_like(blank.like, index in calls, device=blank.device)
        if (result := next((x for x in find(Tensor, assemble(results)) if x.ndim > 1), None)) is None:
            raise Refusal(f"{call.method} returns no tensor with two dims or more")
        return result.float()

    unmarked = marked(())
    changes = ((marked(calls) - unmarked).abs() for calls in script.tiles)
    footprints = [change.reshape(-1, *change.shape[-2:]).amax(0).cpu() for change in changes]
    return str(schedule), [ranks[leader] for leader in schedule.leaders], torch.stack(footprints)
