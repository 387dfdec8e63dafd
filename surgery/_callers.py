"""Working out which ranks call each method together, so that one consistency check serves all passes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from surgery.comm.consistency import CALLERS, Callers
from surgery.comm.group import Ranks
from surgery.comm.world import position
from surgery.mesh.mesh import spanned
from surgery.passes._batch import has_replicas
from surgery.pipeline.runner import Runner
from surgery.rewrite.edits import Attach, Retype, Wrap
from surgery.rewrite.history import Step, all_steps, own_steps
from surgery.sharding.region import Boundary
from surgery.tiling.runner import TileRunner


def record_callers(model: nn.Module, everyone: Ranks) -> None:
    """Give ``Callers`` to each method that several passes spread. Undoing the latest pass takes it back.

    Args:
        everyone: The ranks that are known to have these passes. No check reaches beyond them.
    """
    own = [step for step in own_steps(model) if step.applied.axes]
    if len(everyone) == 1 or not own or position()[0] not in (mesh := own[-1].mesh).ranks:
        return
    inner = [step for _, step in all_steps(model) if step.applied.axes and step.mesh == mesh]
    apart = {"data"} if has_replicas(step.applied for step in inner) else set()  # each makes its own calls
    lines: dict[frozenset[str], Ranks] = {}

    def ranks_along(axes: frozenset[str]) -> Ranks:
        if axes not in lines:
            lines[axes] = tuple(sorted(next(p for p in mesh.partition(*axes) if position()[0] in p)))
        return lines[axes]

    for owner, methods in _steps_by_method(list(dict.fromkeys([*own, *inner]))):
        callers = {}
        for name, steps in methods.items():
            axes = frozenset(axis for step in steps for axis in spanned(step.applied.axes)) - apart
            if len(steps) > 1 and set(everyone).issuperset(ranks_along(axes)):
                callers[name] = Callers(ranks_along(axes), ranks_along(axes - {"cfg"}))
        if callers:
            (edit := Attach(owner, CALLERS, vars(owner).get(CALLERS, {}) | callers)).apply()
            own_steps(model)[-1].edits.append(edit)


def _steps_by_method(steps: list[Step]) -> Iterator[tuple[Any, dict[str, set[Step]]]]:
    """For each object whose methods check their calls: by method, the passes that take part in a call."""
    owners: dict[int, tuple[Any, dict[str, set[Step]]]] = {}
    regions: dict[int, set[Step]] = defaultdict(set)
    for step in steps:
        for edit in step.edits:
            if isinstance(edit, Retype):  # a convolution that shards its own input
                owner, name, opens_region = edit.module, "forward", True
            elif isinstance(edit, Wrap):
                owner, name = edit.owner, edit.__name__
                opens_region = isinstance(getattr(edit.wrapper, "boundary", edit.wrapper), Boundary)
                if not opens_region and not isinstance(edit.wrapper, (Runner, TileRunner)):
                    continue
            else:
                continue
            owners.setdefault(id(owner), (owner, defaultdict(set)))[1][name].add(step)
            if opens_region:
                regions[id(owner)].add(step)
    for owner, methods in owners.values():
        below = [*owner.modules()][1:] if isinstance(owner, nn.Module) else []
        inside = {step for module in below for step in regions.get(id(module), ())}
        yield owner, {name: found | inside for name, found in methods.items()}
