"""``shard_weights``: fully shard the weights, as FSDP and ZeRO-3 do."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor, nn

from surgery.comm.group import Channel, Group, Role
from surgery.layers.quantised import SplitQuantised, is_quantised
from surgery.mesh.mesh import spanned
from surgery.passes._batch import has_replicas
from surgery.passes._boundaries import (
    add_boundaries,
    entry_points,
    has_method,
    keep_padding_zero,
    outermost_entry_points,
    watch_weights,
)
from surgery.passes._weights import clash, split, users_of
from surgery.registry import Pass, register_pass
from surgery.rewrite.edits import Wrap
from surgery.rewrite.paths import join, resolve_method
from surgery.rewrite.plan import Plan
from surgery.sharding.blocks import Blocks
from surgery.sharding.context import Context
from surgery.sharding.fully_sharded import WEIGHTS
from surgery.sharding.layout import Layout
from surgery.sharding.subclass import layouts_of
from surgery.sharding.weights import obstacle

_TEXT = "keeps a shard of each weight, and all-gathers it where it is used"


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
        context, callers = Context.of(plan), group
        if has_replicas(plan.earlier) and (replicas := plan.mesh.group("data")).size > 1:
            callers = plan.mesh.group(*spanned(self.axes[1:])).with_role(Role.WEIGHTS)
            group, callers = (replace(each, replicas=replicas) for each in (group, callers))
            plan.note("among replicas it runs eagerly, also under torch.compile")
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
            add_boundaries(plan, WEIGHTS, callers, set(owners.values()), entry_points(owners), None, context)
            keep_padding_zero(plan, set(owners.values()))
            watch_weights(plan, group, set(owners.values()))
            if group.size > 1:
                channel = Group.from_partition(plan.mesh.partition(*spanned(self.axes)), Channel.WEIGHTS)
                context.blocks = blocks = Blocks(_blocks(plan.model), group, channel)
                for path in outermost_entry_points("", plan.model, set(owners.values())):
                    plan.edits.append(Wrap(*resolve_method(plan.model, path), blocks))
            plan.note(f"weights are fully sharded over {group.size} rank{'s' * (group.size > 1)}")


def _blocks(model: nn.Module) -> list[list[nn.Module]]:
    """The members of the outermost lists, each with all that is in it, and the other modules by themselves.

    A member that has over half of the weights is too large to hold whole, and is taken apart in the same way.
    """
    most = _size(model) / 2

    def inside(module: nn.Module) -> Iterator[list[nn.Module]]:
        yield [module]
        for child in module.children():
            is_block = isinstance(module, (nn.ModuleList, nn.Sequential)) and has_method(child, "forward")
            yield from [list(child.modules())] if is_block and _size(child) <= most else inside(child)

    return list(inside(model))


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if not nn.parameter.is_lazy(weight))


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
