"""How activations are sharded, and what each rank reads of its neighbours'."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from surgery._scopes import setting
from surgery._tree import find
from surgery.analysis.call import ModelCall
from surgery.analysis.pictures.canvas import color, literal, new_figure, require_matplotlib
from surgery.analysis.trial import Trial, watch
from surgery.analysis.verification.observation import Mode, perform
from surgery.api import Passes
from surgery.comm.intervals import Interval, overlap
from surgery.mesh.mesh import MeshLike
from surgery.sharding.layout import Layout
from surgery.sharding.rules.windows import halo_observer
from surgery.sharding.signature import replanning
from surgery.sharding.subclass import ShardedTensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS, _MOST_BARS, _MOST_LABELLED = 8, 32, 16


class _Row(NamedTuple):
    """For each of some ranks, the positions that it holds and those that it reads."""

    ranks: tuple[int, ...]
    held: tuple[Interval, ...]
    read: tuple[Interval, ...]


def shards(
    model: Any,
    passes: Passes | Mapping[str, Passes],
    inputs: Any,
    *,
    world_size: int | None = None,
    mesh: MeshLike | None = None,
    method: str = "forward",
    kwargs: Mapping[str, Any] | None = None,
) -> "Figure":
    """Each rank's shard and halo, as seen in a call on real ranks. The arguments are as for ``verify``.

    A row is one layout with its halos, named after the first module that uses it. The most used are drawn.
    """
    require_matplotlib()
    trial = Trial(model, passes, ModelCall.of(inputs, kwargs, method), mesh)
    if not (users := next(filter(None, trial.on_ranks(_observe, world_size)), None)):
        raise ValueError("these passes shard no activation on this input and these ranks")
    most = min(_MOST_ROWS, max(3, _MOST_BARS // max(len(row.ranks) for row in users)))
    common = sorted(users, key=lambda row: (row.held == row.read, -len(users[row])))[:most]
    shown = [row for row in users if row in common]

    some = f" ({len(shown)} of {len(users)} layouts)" * (len(shown) < len(users))
    halos = any(row.held != row.read for row in shown)
    title = f"Shards{' and halos (hatched)' * halos} in {type(model).__name__}.{method}{some}"
    figure = new_figure(
        8, 0.6 + sum(0.35 + 0.16 * min(len(row.ranks), _MOST_LABELLED) for row in shown), title
    )
    for row, axes in zip(shown, figure.subplots(len(shown), squeeze=False)[:, 0]):
        for line, (rank, (start, stop), (first, last)) in enumerate(zip(*row)):
            axes.barh(line, last - first, 0.9, first, color="white", edgecolor=color(rank), hatch="//////")
            axes.barh(line, stop - start, 0.9, start, color=color(rank))
            if start < stop and len(row.ranks) <= _MOST_LABELLED:
                shared = overlap((start, stop), (first, last))
                halo = last - first - (shared[1] - shared[0])
                label = f"rank {rank}: {stop - start}" + f" + {halo}" * (halo > 0)
                axes.text((start + stop) / 2, line, label, ha="center", va="center", fontsize=8)
        paths = users[row]
        name = (paths[0] or "the model") + f"\nand {len(paths) - 1} more" * (len(paths) > 1)
        axes.set_ylabel(literal(name), rotation=0, ha="right", va="center", fontsize=8)
        bounds = sorted({bound for interval in row.held for bound in interval})
        axes.set(xlim=(0, bounds[-1]), xticks=[*bounds[: -1 : 1 + len(bounds) // 12], bounds[-1]], yticks=[])
        axes.invert_yaxis()
        axes.tick_params(labelsize=8)
        axes.spines[["left", "top", "right"]].set_visible(False)
    axes.set_xlabel("position along the sharded dim", fontsize=9)
    return figure


def _observe(trial: Trial) -> dict[_Row, list[str]]:
    """The paths of the modules that use each layout with its halos."""
    users: dict[_Row, list[str]] = {}
    running, windowed = [""], set[str]()

    def record(layout: Layout, wanted: list[Interval] | tuple[Interval, ...]) -> None:
        if layout.group.size > 1:
            read = tuple(overlap(interval, (0, layout.period)) for interval in wanted)
            paths = users.setdefault(_Row(layout.group.ranks, layout.in_one_segment().intervals, read), [])
            paths += [running[-1]] * (running[-1] not in paths)

    def slide(layout: Layout, wanted: list[Interval]) -> None:
        windowed.add(running[-1])
        record(layout, wanted)

    def call(path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        running.append(path)
        try:
            result = forward(*args, **kwargs)
            for x in () if path in windowed else find(ShardedTensor, result):
                record(x.spec.layout, x.spec.layout.in_one_segment().intervals)
            return result
        finally:
            running.pop()

    watch(model := trial.rewritten(), call)
    with setting(halo_observer, slide), replanning(lambda *_: None):  # a cached plan would show nothing
        perform(trial, model, Mode(gradients=False, autocast=None))
    return users
