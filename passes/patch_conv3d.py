"""``patch_conv3d``: shard a convolutional model along its width, or along several spatial dims."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch.nn.utils.parametrize import type_before_parametrizations

from surgery.comm.group import Group
from surgery.layers.buffers import ShardBuffers, filling_methods
from surgery.layers.conv import AXIS, Sharding, obstacle, patched_class, run_sharded, spatial_dim
from surgery.mesh.mesh import SPATIAL
from surgery.passes._boundaries import CONVOLUTIONS, add_boundaries
from surgery.registry import Pass, register_pass
from surgery.rewrite.matching import select
from surgery.rewrite.paths import join
from surgery.rewrite.plan import Plan
from surgery.sharding.context import Context


@register_pass("patch_conv3d")
@dataclass(frozen=True)
class PatchConv3dPass(Pass):
    """Makes each convolution and transposed convolution shard its input, which then stays sharded.

    The mesh axes ``depth``, ``height`` and ``width`` each shard their own dim.

    Args:
        dim: The dim that the axis ``width`` shards: ``"width"``, ``"height"`` or ``"depth"``.
        methods: Dotted paths of methods, beside ``forward``, ``encode`` and ``decode``, inside which
            activations stay sharded. Any other method works too, but gathers after each submodule.
    """

    axes = (AXIS,)

    dim: str | int = "width"
    methods: Sequence[str] = ()

    def __post_init__(self) -> None:
        spatial_dim(self.dim)

    def plan(self, plan: Plan) -> None:
        sharding, group = self._sharding(plan)
        dims = list(dict(sharding.grid) or [sharding.dim])
        patched = set()
        for path, conv in plan.find(CONVOLUTIONS).items():
            if -max(dims) > len(conv.kernel_size):  # type: ignore[arg-type]
                plan.skip(path, f"it has no {SPATIAL[max(dims)]}")
            elif reason := obstacle(conv):
                plan.skip(path, reason)
            else:
                plan.retype(path, patched_class(type_before_parametrizations(conv)), sharding=sharding)
                patched.add(conv)
                if "forward" in vars(conv):  # an offload hook, say, which goes past the new class
                    plan.wrap(join(path, "forward"), partial(run_sharded, conv), "shards its input")
        if not patched:
            plan.note("it looks for nn.Conv3d, nn.Conv2d, nn.Conv1d and their transposed forms")
            return

        for path, module in select(plan.model, lambda _, m: not patched.isdisjoint(m.modules())).items():
            for name in filling_methods(module):
                plan.wrap(
                    join(path, name), ShardBuffers(module, sharding), "shards the tensors that it fills"
                )
        add_boundaries(plan, AXIS, group, patched, self.methods, self.exclude, sharding.context)
        sides = " x ".join(repr(SPATIAL[dim]) for dim in dims)
        plan.note(f"activations are sharded {group.size}-way along dim {sides}")

    def _sharding(self, plan: Plan) -> tuple[Sharding, Group]:
        """With the group of all its ranks, at the outermost of its levels."""
        axes = plan.mesh.spatial_groups()
        grid = {spatial_dim(self.dim if axis == AXIS else axis): group for axis, group in axes.items()}
        if len(grid) < len(axes):
            raise ValueError(
                f"dim={self.dim!r} puts the axis 'width' on a dim that has an axis of its own in {plan.mesh}"
            )
        group = replace(plan.mesh.group(*SPATIAL), level=max(len(grid) - 1, 0))
        context = Context.of(plan, defers=True, grid=tuple(grid.items()) * (len(grid) > 1))
        dim = max(grid, default=spatial_dim(self.dim))
        return Sharding(dim, group, context, context.grid), group
