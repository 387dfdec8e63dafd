"""What the passes that tune kernels have in common."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from surgery.comm.group import Group
from surgery.layers.tuning import AXIS, Tune
from surgery.local.convolution import Chooser
from surgery.passes._boundaries import CONVOLUTIONS, add_exclusions, entry_points
from surgery.registry import Pass
from surgery.rewrite.paths import resolve_method
from surgery.rewrite.plan import Plan
from surgery.sharding.context import Context
from surgery.sharding.region import Boundary


@dataclass(frozen=True)
class TuningPass(Pass):
    """Changes the tuning inside each convolution and each module around one."""

    conflicts = ("ring", "ulysses")

    @abstractmethod
    def changes(self) -> tuple[dict[str, Any], str]:
        """New values for fields of ``Tuning``, and what the report says of them."""

    def chooser(self, plan: Plan) -> Chooser | None:
        """What picks the algorithms of the convolutions inside, if this pass does."""
        return None

    def plan(self, plan: Plan) -> None:
        if any(type(other) is type(self) for other in plan.earlier):
            raise ValueError(f"{plan.report.name} conflicts with itself: it is already applied")
        convolutions = set(plan.find(CONVOLUTIONS).values())
        if not convolutions:
            plan.note("it looks for nn.Conv3d, nn.Conv2d, nn.Conv1d and their transposed forms")
            return
        changes, description = self.changes()
        context, chooser = Context(plan.model, gathers=None, defers=True), self.chooser(plan)
        for path in entry_points(plan.find(lambda _, module: not convolutions.isdisjoint(module.modules()))):
            boundary = Boundary(AXIS, Group.alone(), path, resolve_method(plan.model, path)[0])
            plan.wrap(path, Tune(changes, context, boundary, chooser), description)
        add_exclusions(plan, AXIS, self.exclude)
