"""What ``ulysses`` and ``ring`` have in common: where the sequence is sharded, and on which ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from torch import nn

from surgery.comm.group import Group
from surgery.layers.embeddings import ShardTokens, makes_tokens
from surgery.layers.sequence import AXIS, ShardSequence, parameter_names, without_nesting
from surgery.mesh.automatic import shorter_side
from surgery.mesh.mesh import Mesh
from surgery.passes._boundaries import add_boundaries, has_method, watch_entries
from surgery.passes._transformers import attention_modules, blocks, sequence_dim
from surgery.registry import Pass
from surgery.rewrite.paths import join, resolve_method
from surgery.rewrite.plan import Plan
from surgery.sharding.attention.grid import AttentionGrid
from surgery.sharding.context import Context
from surgery.sharding.region import Boundary


@dataclass(frozen=True)
class SequencePass(Pass):
    """Shards the sequence on entering each block, and says how attention then runs.

    The second such pass on a model wraps the first one's wrappers, and takes over with both axes.

    Args:
        entry: Dotted paths of the modules or methods whose input is sharded, in place of those found.
        dim: The sequence dim of that input.
        adjacent: In a hybrid, the axis that gets neighbouring ranks. A ``DeviceMesh`` is used as it is.
    """

    conflicts = ("patch_conv3d", "vae_tile")
    label: ClassVar[str]

    entry: str | Sequence[str] | None = None
    dim: int | None = None
    adjacent: Literal["ulysses", "ring"] | None = field(default=None, kw_only=True)

    def plan(self, plan: Plan) -> None:
        passes = [self, *(other for other in plan.earlier if isinstance(other, SequencePass))]
        if len({other.axes for other in passes}) < len(passes):
            raise ValueError(f"{self.axes[0]} conflicts with itself: it is already applied")
        entry, dim, adjacent, heads = (
            next((value for other in passes if (value := getattr(other, option, None)) is not None), None)
            for option in ("entry", "dim", "adjacent", "heads")
        )
        found = attention_modules(plan.model)
        attention = plan.find(lambda _, module: module in found)
        if entry is None:
            wanted = {*attention.values(), *blocks(plan.model, set(attention.values()))}
            modules = plan.find(lambda _, module: module in wanted and has_method(module, "forward"))
            entries = [join(path, "forward") for path in modules]
        else:
            entries = [entry] if isinstance(entry, str) else list(entry)
        if not entries:
            plan.note("it found no attention; name the module whose input should be sharded with entry=")
            return

        grid = _grid(plan.mesh, {other.axes[0] for other in passes}, adjacent or "ulysses", heads)
        context = Context.of(plan, attention=grid)
        context.for_inputs = Context.of(plan, attention=grid, is_provisional=True)
        owners = set()
        for path in entries:
            owner, name = resolve_method(plan.model, path)
            owners.add(owner)
            along = dim if dim is not None else sequence_dim(owner) if isinstance(owner, nn.Module) else -2
            boundary = Boundary(AXIS, grid.group, path, owner, context)
            wrapper = ShardSequence(along, context, boundary, parameter_names(getattr(owner, name)))
            plan.wrap(path, wrapper, f"shards the sequence along dim {along}")
            if isinstance(owner, nn.TransformerEncoderLayer):
                plan.wrap(path, without_nesting, "pads nested tensors")
        if entry is None and grid.group.size > 1:
            _shard_embeddings(plan, owners, grid)
        for path in attention:
            plan.label(path, self.label)
        add_boundaries(plan, AXIS, grid.group, owners, (), self.exclude, context)
        watch_entries(plan, grid.group, context, owners)
        sides = f"ring={len(grid.rows)} x ulysses={len(grid.rows[0])}"
        plan.note(f"the sequence is sharded {grid.group.size}-way: {sides}")
        if heads is not None:
            plan.note(
                f"each rank attends its heads {heads} at a time, overlapped with the exchanges; "
                "but all at once in a compiled or exported graph, with dropout, or if k and v are one tensor"
            )


def _shard_embeddings(plan: Plan, entries: set[nn.Module], grid: AttentionGrid) -> None:
    """A gather of what these layers give is not counted: without them, it would have been whole anyway."""
    context = Context(
        plan.model, None, attention=grid, is_provisional=True, replicated=plan.report.replicated
    )
    inside = {module for entry in entries for module in entry.modules()}
    skipped = dict(plan.report.skipped)
    for path, layer in plan.find(lambda _, module: module not in inside and makes_tokens(module)).items():
        plan.wrap(
            join(path, "forward"), ShardTokens(layer, context), "shards its input if that has many tokens"
        )
    plan.report.skipped = skipped  # leaving these out does not narrow the pass


def _grid(mesh: Mesh, axes: set[str], adjacent: str, heads: int | None) -> AttentionGrid:
    order = [axis for axis in ("ring", "ulysses") if axis in axes]
    group, parts = mesh.group(*order), mesh.partition(*order)
    if "ring" not in axes or "ulysses" not in axes:
        length = group.size if "ring" in axes else 1
    elif mesh.automatic:  # as square as can be, with ulysses the longer side
        length = shorter_side(group.size)
    else:
        length = mesh.sizes.get("ring", 1)
    width = group.size // length

    def rows_of(part: Sequence[int]) -> list[Sequence[int]]:
        if mesh.given_groups or adjacent == "ulysses":
            ranks = part if mesh.given_groups else sorted(part)
            return [ranks[row * width : (row + 1) * width] for row in range(length)]
        return [sorted(part)[row::length] for row in range(length)]

    ring = group if width == 1 else Group.from_partition([c for part in parts for c in zip(*rows_of(part))])
    mine = next(part for part in parts if group.ranks[0] in part)
    rows = tuple(tuple(map(group.ranks.index, row)) for row in rows_of(mine))
    return AttentionGrid(group, rows, ring, heads)
