"""What the passes that split weights have in common."""

from collections import defaultdict

from torch import Tensor, nn

from surgery.comm.group import Group
from surgery.rewrite.edits import Wrap
from surgery.rewrite.paths import join
from surgery.rewrite.plan import Plan
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout
from surgery.sharding.subclass import layouts_of
from surgery.sharding.weights import Split


def users_of(model: nn.Module) -> dict[int, set[nn.Module]]:
    """By the id of each parameter and buffer, the modules that have it as their own."""
    users = defaultdict(set)
    for module in model.modules():
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            users[id(tensor)].add(module)
    return users


def _is_offloaded(module: nn.Module, weight: Tensor) -> bool:
    """Whether another library's wrapper puts the weight in place for each call."""
    forward = vars(module).get("forward")
    while isinstance(forward, Wrap):
        forward = forward.__wrapped__
    return weight.is_meta and forward is not None and getattr(forward, "__self__", None) is not module


def clash(weight: Tensor, group: Group) -> str | None:
    """Why ``group`` can't shard a weight that other passes may have sharded, if there is a reason."""
    others = (layout.group for layout in layouts_of(weight))
    if all(map(group.nests_with, others)):
        return None
    return "its weight is already split over some of these ranks"


def split(plan: Plan, path: str, name: str, layout: Layout, context: Context, text: str) -> None:
    """Add the edit that splits the weight ``name`` of the module at ``path``. One rank needs none."""
    if layout.group.size > 1:
        owner, _, attribute = join(path, name).rpartition(".")
        module = plan.model.get_submodule(owner)
        if _is_offloaded(module, getattr(module, attribute)):
            raise ValueError(f"{join(path, name)} is offloaded, so {plan.report.name} can't split it")
        edit = Split(module, attribute, join(path, name), layout, context)
        plan.edit(path, edit, text)
