"""``tensor_parallel``: split the weights and the features of attention, MLPs, experts and the vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from surgery.comm.group import Group, Role
from surgery.layers.linear import AXIS, COLUMNS, LearnEagerly, SplitLinear
from surgery.passes._boundaries import (
    add_boundaries,
    has_method,
    keep_padding_zero,
    outermost_entry_points,
    watch_weights,
)
from surgery.passes._experts import expert_layouts, packed_weights
from surgery.passes._transformers import attention_modules, blocks
from surgery.passes._vocabulary import table_obstacle, vocabulary_layers
from surgery.passes._weights import clash, split, users_of
from surgery.registry import Pass, register_pass
from surgery.rewrite.edits import Wrap
from surgery.rewrite.paths import join, resolve_method
from surgery.rewrite.plan import Plan
from surgery.sharding.advice import Advice
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout
from surgery.sharding.region import Boundary
from surgery.sharding.weights import obstacle

# A layer that is this much narrower on one side, such as an adapter, would send more than it computes.
_NARROW = 32
_BY_VOCABULARY, _EXPERTS = "split by vocabulary", "each expert's features are split"


@register_pass("tensor_parallel")
@dataclass(frozen=True)
class TensorParallelPass(Pass):
    """Splits the linear layers of a transformer's blocks, or all of them in a model that has no blocks.

    It also splits packed experts, and the token embedding and the head by vocabulary.
    """

    axes = (AXIS,)
    conflicts = ("vae_tile", "tensor_parallel")

    def plan(self, plan: Plan) -> None:
        group = plan.mesh.group(AXIS).with_role(Role.FEATURES)
        context = Context.of(plan)
        stack = blocks(plan.model, attention_modules(plan.model)) if self.include is None else set()
        inside = {module for block in stack for module in block.modules()}
        fused = {
            module.out_proj for module in plan.model.modules() if isinstance(module, nn.MultiheadAttention)
        }
        users, vocabulary = users_of(plan.model), vocabulary_layers(plan.model, inside)
        changed = _split_vocabulary(plan, vocabulary, group, context, users)
        changed |= _split_experts(plan, inside if stack else set(plan.model.modules()), group, context, users)

        others, layers = fused | vocabulary, []
        for path, module in plan.find(lambda _, m: m not in others and bool(_weights(m))).items():
            weights = _weights(module)
            reasons = [_reason(module, weight, group, users) for weight in weights.values()]
            if stack and module not in inside:
                plan.skip(path, "it is outside the blocks")
                continue
            if any(reasons):
                plan.skip(path, next(filter(None, reasons)))
                continue
            changed.add(module)
            boundary = Boundary(AXIS, group, join(path, "forward"), module, context)
            if isinstance(module, nn.MultiheadAttention):
                for name in weights:
                    split(plan, path, name, _by_heads(module, name, group), context, "split by heads")
                plan.wrap(path, boundary, "split by heads")
            else:
                outputs = int(not isinstance(module, nn.Linear))
                layout = Layout.even(group, outputs, weights["weight"].size(outputs))
                split(plan, path, "weight", layout, context, COLUMNS)
                layers.append(SplitLinear(module, outputs, boundary, plan.report, path))
                plan.wrap(path, layers[-1], COLUMNS)
        if not changed:
            plan.note("it looks for linear layers and nn.MultiheadAttention")
            return
        add_boundaries(plan, AXIS, group, changed, (), self.exclude, context)
        keep_padding_zero(plan, changed)
        watch_weights(plan, group, changed)
        for path in outermost_entry_points("", plan.model, changed) if group.size > 1 else ():
            owner, name = resolve_method(plan.model, path)
            plan.edits.append(Wrap(owner, name, LearnEagerly(owner, layers)))
        plan.note(f"features are sharded {group.size}-way; a column becomes a row when its input is sharded")


def _split_vocabulary(
    plan: Plan, layers: set[nn.Module], group: Group, context: Context, users: dict[int, set[nn.Module]]
) -> set[nn.Module]:
    """A weight that ties them is split once, if all its users are among them."""
    found: dict[str, Any] = plan.find(lambda _, module: module in layers)
    changed, seen = set(), set()
    for path, module in found.items():
        weight = next(module.parameters(), torch.empty(0)) if is_parametrized(module) else module.weight
        reason = _unsplittable(module, weight, group)
        if not reason and not (sharing := users[id(weight)]) <= {*found.values()}:
            reason = "its weight is tied to another module's"
        if reason := reason or next(filter(None, map(table_obstacle, sharing)), None):
            plan.skip(path, reason)
            continue
        if id(weight) not in seen:
            seen.add(id(weight))
            split(plan, path, "weight", Layout.even(group, 0, weight.size(0)), context, _BY_VOCABULARY)
        plan.wrap(path, Boundary(AXIS, group, join(path, "forward"), module, context), _BY_VOCABULARY)
        changed.add(module)
    return changed


def _split_experts(
    plan: Plan, among: set[nn.Module], group: Group, context: Context, users: dict[int, set[nn.Module]]
) -> set[nn.Module]:
    changed = set()
    for path, module in plan.find(lambda _, m: m in among and bool(packed_weights(m))).items():
        reasons = (_reason(module, weight, group, users) for weight in packed_weights(module).values())
        if reason := next(filter(None, reasons), None):
            plan.skip(path, reason)
            continue
        for name, layout in expert_layouts(module, group).items():
            split(plan, path, name, layout, context, _EXPERTS)
        if has_method(module, "forward"):
            plan.wrap(path, Boundary(AXIS, group, join(path, "forward"), module, context), _EXPERTS)
        changed.add(module)
    return changed


def _weights(module: nn.Module) -> dict[str, Tensor]:
    """The matrices of a linear layer, of one that is stored transposed, or of torch's attention."""
    if isinstance(module, nn.MultiheadAttention):
        return {name: weight for name, weight in module.named_parameters() if weight.ndim == 2}
    if isinstance(module, nn.Linear):  # to read a parametrized weight is to compute it
        return {"weight": next(module.parameters()) if is_parametrized(module, "weight") else module.weight}
    own = dict(module.named_parameters(recurse=False))
    if own.keys() == {"weight", "bias"} and not obstacle(own["weight"]) and own["weight"].ndim == 2:
        return {"weight": own["weight"]} if own["bias"].shape == own["weight"].shape[1:] else {}
    return {}


def _unsplittable(module: nn.Module, weight: Tensor, group: Group) -> str | None:
    if is_parametrized(module) or not isinstance(weight, nn.Parameter):
        return "its weight is computed, not a parameter"
    if reason := obstacle(weight) or clash(weight, group):
        return reason
    return "it is too narrow" if min(weight.shape[-2:]) < group.size else None


def _reason(module: nn.Module, weight: Tensor, group: Group, users: dict[int, set[nn.Module]]) -> str | None:
    if reason := _unsplittable(module, weight, group):
        return reason
    if len(users[id(weight)]) > 1:
        return "its weight is tied to another module's"
    return "it is too narrow" if min(sides := weight.shape[-2:]) * _NARROW <= max(sides) else None


def _by_heads(attention: nn.MultiheadAttention, name: str, group: Group) -> Layout:
    size = attention.embed_dim * (3 if name == "in_proj_weight" else 1)
    advice = Advice(size, attention.embed_dim, attention.embed_dim, attention.head_dim)
    return Layout.advised(group, int(name.startswith("out_proj")), advice)
