"""What ``data_parallel`` and ``cfg_parallel`` share: where the batch is sharded, and on which ranks."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from surgery.comm.group import Group, Role
from surgery.layers.batch import AXIS, Batch, Listed, ShardBatch, ShardStacked
from surgery.layers.guidance import TakeTurns
from surgery.layers.sequence import parameter_names
from surgery.passes._boundaries import (
    add_boundaries,
    entry_points,
    has_method,
    keep_padding_zero,
    watch_entries,
)
from surgery.passes._transformers import attention_modules, blocks, sequence_dim
from surgery.registry import Pass
from surgery.rewrite.edits import Wrap
from surgery.rewrite.paths import resolve_method
from surgery.rewrite.plan import Plan
from surgery.sharding.context import Context
from surgery.sharding.region import Boundary


@dataclass(frozen=True)
class BatchPass(Pass):
    """Shards the batch on entering the model. If both passes are applied, the later one uses both axes.

    Args:
        dim: The batch dim of the inputs. Default: 0, or 1 for a model that takes the sequence first.
    """

    conflicts = ("vae_tile",)

    dim: int | None = None

    def __post_init__(self) -> None:
        check_batch_dim(self.dim)

    @property
    def has_replicas(self) -> bool:
        """Whether the ranks along its axis each get data of their own, so that it shards nothing."""
        return False

    def with_earlier(self, plan: Plan) -> "list[BatchPass]":
        passes = [self, *(other for other in plan.earlier if isinstance(other, BatchPass))]
        if len({other.axes for other in passes}) < len(passes):
            raise ValueError(f"{plan.report.name} conflicts with itself: it is already applied")
        return passes

    def plan(self, plan: Plan) -> None:
        passes = [other for other in self.with_earlier(plan) if not other.has_replicas]
        axes = [axis for other in passes for axis in other.axes]
        dim = next((other.dim for other in passes if other.dim is not None), None)
        group = plan.mesh.group(*sorted(axes)).with_role(Role.BATCH)
        context = Context.of(plan)

        modules, listed = outermost_callable(plan), Listed()
        for path in entry_points(modules):
            owner, name = resolve_method(plan.model, path)
            batch = batch_of(owner, name, dim)
            boundary = Boundary(AXIS, group, path, owner, context)
            wrapper = ShardBatch(batch, context, boundary, "cfg" in axes, listed)
            plan.wrap(path, wrapper, f"shards the batch along dim {batch.dim}")
            if "cfg" in axes:
                data = (plan.mesh.group("data") if "data" in axes else Group.alone()).with_role(Role.BATCH)
                within = Boundary(AXIS, data, path, owner, context)
                turns = TakeTurns(owner, batch, plan.mesh.group("cfg"), within, group, plan.report)
                plan.wrap(path, turns, "spreads consecutive calls on the same latents")
        for block in _blocks_in(modules.values()) if group.size > 1 else ():
            stacked = ShardStacked(batch_of(block, "forward", dim), context, listed)
            plan.edits.append(Wrap(block, "forward", stacked))
        if modules:
            add_boundaries(plan, AXIS, group, set(modules.values()), (), self.exclude, context)
            keep_padding_zero(plan, set(modules.values()))
            watch_entries(plan, group, context, set(modules.values()))
            plan.note(f"the batch is sharded {group.size}-way")


def has_replicas(passes: Iterable[object]) -> bool:
    return any(isinstance(each, BatchPass) and each.has_replicas for each in passes)


def _blocks_in(modules: Iterable[nn.Module]) -> list[nn.Module]:
    found = []
    for module in modules:
        wanted = blocks(module, attention_modules(module))
        found += [block for block in module.modules() if block in wanted and has_method(block, "forward")]
    return found


def check_batch_dim(dim: int | None) -> None:
    if dim is not None and dim < 0:
        raise ValueError(f"dim counts from the front, since inputs differ in length; got {dim}")


def batch_of(owner: nn.Module, method: str, dim: int | None) -> Batch:
    if dim is None:
        is_torch_layer = type(owner).__module__.startswith("torch.nn.")
        dim = int(is_torch_layer and sequence_dim(owner) == 0)
    return Batch(dim, parameter_names(getattr(owner, method)))


def outermost_callable(plan: Plan) -> dict[str, nn.Module]:
    """The model itself, unless it is a mere container or ``include`` names parts of it."""
    found = plan.find(lambda path, module: bool(entry_points({path: module})))
    inside = {inner for module in found.values() for inner in module.modules() if inner is not module}
    return {path: module for path, module in found.items() if module not in inside}
