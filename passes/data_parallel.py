"""``data_parallel``: shard the batch, or give each replica its own."""

from dataclasses import dataclass
from itertools import chain
from typing import Literal

from surgery.passes._batch import BatchPass
from surgery.passes._boundaries import entry_points, outermost_entry_points
from surgery.registry import register_pass
from surgery.rewrite.edits import NoChange, Wrap
from surgery.rewrite.paths import resolve_method
from surgery.rewrite.plan import Plan
from surgery.sharding.gradients.replicas import Replicas


@register_pass("data_parallel")
@dataclass(frozen=True)
class DataParallelPass(BatchPass):
    """Each rank computes some of the samples.

    Args:
        batch: With ``"global"``, all ranks pass the whole batch, and statistics, RNG and gradients are its.
            With ``"local"``, each replica passes its own and gets its own result, and gradients are the mean
            over the replicas, as under DDP.
    """

    axes = ("data",)

    batch: Literal["global", "local"] = "global"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.has_replicas and (self.dim, self.include, self.exclude) != (None, None, None):
            raise ValueError(
                "batch='local' replicates the whole model, so it takes no dim, include or exclude"
            )

    @property
    def has_replicas(self) -> bool:
        return self.batch == "local"

    @property
    def before(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("shard_weights",) if self.has_replicas else ()

    def plan(self, plan: Plan) -> None:
        if self.has_replicas:
            self._replicate(plan)
        else:
            super().plan(plan)

    def _replicate(self, plan: Plan) -> None:
        self.with_earlier(plan)
        replicas = Replicas(plan.model, plan.mesh.group("data"))
        text = f"averages its gradients over {replicas.group.size} replica{'s' * (replicas.group.size > 1)}"
        if replicas.group.size == 1:
            plan.edit("", NoChange(), text)
            return
        plan.edit("", replicas, text)
        modules = set(plan.model.modules())
        parts = (outermost_entry_points(*each, modules) for each in plan.model.named_children())
        for path in chain(entry_points({"": plan.model}), *parts):
            plan.edits.append(Wrap(*resolve_method(plan.model, path), replicas))
