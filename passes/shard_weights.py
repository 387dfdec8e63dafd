"""``shard_weights``: fully shard the weights, as FSDP and ZeRO-3 do."""

from dataclasses import dataclass

from torch import Tensor, nn

from surgery.comm.group import Role
from surgery.layers.quantised import SplitQuantised, is_quantised
from surgery.mesh.mesh import spanned
from surgery.passes._boundaries import (
    add_boundaries,
    entry_points,
    has_method,
    keep_padding_zero,
    watch_weights,
)
from surgery.passes._weights import clash, split, users_of
from surgery.registry import Pass, register_pass
from surgery.rewrite.paths import join
from surgery.rewrite.plan import Plan
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout
from surgery.sharding.subclass import layouts_of
from surgery.sharding.weights import obstacle

_REGION = "weights"
_TEXT = "keeps a shard of each weight, and all-gathers it for each use"


@register_pass("shard_weights")
@dataclass(frozen=True)
class ShardWeightsPass(Pass):
    """Each rank stores a shard of every parameter with two dims or more, and of its gradient.

    Quantised weights are stored in shards too, and travel as they are.

    It takes no ranks of its own: it shards over those that hold the same weights and make the same calls.
    """

    axes = ("data", "ring", "ulysses", "width")
    conflicts = ("vae_tile", "shard_weights")
    after = ("tensor_parallel",)

    def plan(self, plan: Plan) -> None:
        group = plan.mesh.group(*spanned(self.axes)).with_role(Role.WEIGHTS)
        context = Context.of(plan)
        owners: dict[str, nn.Module] = {}
        seen: set[int] = set()
        users = users_of(plan.model)
        for path, module in plan.find(lambda _, module: bool(_matrices(module))).items():
            for name, weight in _matrices(module).items():
                if is_quantised(weight) and len(users[id(weight)]) == 1 and has_method(module, "forward"):
                    owners[path], edit = module, SplitQuantised(module, name, group, context)
                    if group.size > 1:
                        plan.edit(path, edit, _TEXT)
                        plan.wrap(join(path, "forward"), edit.while_whole, _TEXT)
                    continue
                if reason := obstacle(weight) or clash(weight, group) or _reason(module, weight):
                    plan.skip(path, reason)
                    continue
                owners[path] = module
                if id(weight) not in seen:
                    seen.add(id(weight))
                    split(plan, path, name, Layout.of_weight(group, weight.shape), context, _TEXT)
        if owners:
            add_boundaries(plan, _REGION, group, set(owners.values()), entry_points(owners), None, context)
            keep_padding_zero(plan, set(owners.values()))
            watch_weights(plan, group, set(owners.values()))
            plan.note(f"weights are fully sharded over {group.size} rank{'s' * (group.size > 1)}")


def _matrices(module: nn.Module) -> dict[str, nn.Parameter]:
    own = module.named_parameters(recurse=False)
    return {name: weight for name, weight in own if obstacle(weight) or (weight.ndim > 1 and weight.numel())}


def _reason(module: nn.Module, weight: Tensor) -> str | None:
    if getattr(module, "max_norm", None) is not None:
        return "with max_norm, it writes to its weight"
    if isinstance(module, nn.RNNBase):
        return "its kernel keeps all its weights in one block"
    if getattr(module, "sparse", None) is True:
        return "its gradient is sparse"
    is_split = any(layout.group.role is Role.FEATURES for layout in layouts_of(weight))
    return "tensor_parallel has split it" if is_split else None
