"""Giving a model one reducer for the gradients of all its passes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from surgery.comm.group import Channel, Group
from surgery.comm.world import position
from surgery.mesh.mesh import spanned
from surgery.passes.reduce_gradients import ReduceGradientsPass
from surgery.rewrite.edits import Attach, Wrap
from surgery.rewrite.history import all_steps, own_steps
from surgery.sharding.blocks import Blocks
from surgery.sharding.gradients.assignment import Groups, Options
from surgery.sharding.gradients.origins import REDUCER, reducer_of
from surgery.sharding.gradients.reducer import Reducer
from surgery.sharding.gradients.replicas import Replicas

#: Ranks along these axes use the same weights on different data. Stages and tiles sum their own gradients.
_AXES = frozenset({"data", "cfg", "depth", "height", "width", "ring", "ulysses", "tensor"})


def add_reducer(model: nn.Module) -> None:
    """For the passes that ``model`` has now. Undoing the latest takes it back. Collective."""
    steps = own_steps(model)
    spread = [step for step in steps if step.applied.axes]
    if not spread or (mesh := spread[-1].mesh).apart or position()[0] not in mesh.ranks:
        return
    axes = _AXES.intersection(axis for step in spread for axis in spanned(step.applied.axes))
    if not axes or len(mesh.partition(*axes)[0]) == 1:
        return

    edits = [edit for step in steps for edit in step.edits]
    replicas = next((edit for edit in edits if isinstance(edit, Replicas)), None)
    blocks = next((x.wrapper for x in edits if isinstance(x, Wrap) and isinstance(x.wrapper, Blocks)), None)
    chosen = (step.applied.options for step in steps if isinstance(step.applied, ReduceGradientsPass))
    options = next(chosen, Options())

    def groups(axes: frozenset[str]) -> Groups:
        kinds = axes, axes - {"tensor"}, axes - {"tensor", "cfg"} if blocks else ()
        return Groups(*(Group.from_partition(mesh.partition(*each), Channel.GRADIENTS) for each in kinds))

    reducer = Reducer(model, groups(axes), options, replicas, blocks)
    if any("pipeline" in step.applied.axes for step in spread):
        # Replicas may have different numbers of micro-batches, so they average the weights' own gradients.
        within = groups(axes - {"data"}) if replicas else reducer.groups
        if within.whole.size > 1:
            reducer.stage = Reducer(model, within, options, blocks=None if replicas else blocks)
    (edit := Attach(model, REDUCER, reducer)).apply()
    steps[-1].edits.append(edit)


@contextmanager
def no_sync(model: Any) -> Iterator[None]:
    """Backward passes inside add to each rank's own gradients. The next one outside sums them over the ranks.

    Use it on every rank, for all but the last batch of an optimizer's step. A ``.grad`` that is read in
    between is summed then, so every rank has to read it.

    Args:
        model: A module with passes on it or on modules in it, or an object that holds such modules.
    """
    models = dict.fromkeys(step.model for _, step in all_steps(model))
    if not models:
        raise ValueError(f"no_sync needs a model that has passes, and this {type(model).__name__} has none")
    with ExitStack() as stack:
        for reducer in filter(None, map(reducer_of, models)):
            stack.enter_context(reducer.skipping())
        yield
