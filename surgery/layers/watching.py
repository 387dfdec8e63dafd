"""Noticing a call in which a pass shares no work, so that the report says so and ``strict`` refuses it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from surgery._torch.bulk import slots_of
from surgery._torch.compiler import IdleInGraph, compiling_the_method
from surgery.comm.group import Group
from surgery.rewrite.report import PassReport
from surgery.sharding.context import Context, Entries
from surgery.sharding.foreign import groups_beneath


@dataclass(frozen=True)
class WatchEntries(IdleInGraph):
    """A method wrapper for a pass whose layers shard their inputs, and tell ``context`` whether they could.

    A call that reaches none of them counts only until one has: a cache may answer for all the blocks. It does
    not count if the pass ``is_narrowed`` to a part of the model.
    """

    report: PassReport
    context: Context
    is_narrowed: bool

    @compiling_the_method()
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        entries: Entries = self.context.entries
        if entries.is_watched:
            return method(*args, **kwargs)
        entries.is_watched, entries.sharded, entries.obstacle = True, False, None
        try:
            result = method(*args, **kwargs)
        finally:
            entries.is_watched = False
        if entries.sharded or entries.in_graph:
            self.report.shared_work()
        elif entries.obstacle or not (entries.were_reached or self.is_narrowed):
            self.report.shared_no_work(entries.obstacle or "the call reached none of the layers that shard")
        return result


@dataclass(frozen=True)
class WatchWeights(IdleInGraph):
    """A method wrapper for a pass that has split weights of ``modules``, which may be replaced later."""

    report: PassReport
    group: Group
    modules: Sequence[nn.Module]

    @compiling_the_method()
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        weights = (weight for module in self.modules for weight in slots_of([module]).tensors)
        if any(self.group in groups_beneath(weight) for weight in weights):
            self.report.shared_work()
        else:
            self.report.shared_no_work(
                "the weights that it split have been replaced by whole ones; apply the pass after that"
            )
        return method(*args, **kwargs)
