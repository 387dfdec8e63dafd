"""``patch_conv3d``: shard a convolutional model along its width."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from surgery.layers.buffers import ShardBuffers, filling_methods
from surgery.layers.conv import AXIS, Sharding, obstacle, patched_class, run_sharded, spatial_dim
from surgery.passes._boundaries import CONVOLUTIONS, add_boundaries
from surgery.registry import Pass, register_pass
from surgery.rewrite.matching import select
from surgery.rewrite.paths import join
from surgery.rewrite.plan import Plan
from surgery.sharding.context import Context


@register_pass("patch_conv3d")
@dataclass(frozen=True)
class PatchConv3dPass(Pass):
    """Makes each 3D, 2D and transposed convolution shard its input, which then stays sharded.

    Args:
        dim: ``"width"``, ``"height"`` or ``"depth"``.
        methods: Dotted paths of methods, beside ``forward``, ``encode`` and ``decode``, inside which
            activations stay sharded. Any other method works too, but gathers after each submodule.
    """

    axes = (AXIS,)

    dim: str | int = "width"
    methods: Sequence[str] = ()

    def __post_init__(self) -> None:
        spatial_dim(self.dim)

    def plan(self, plan: Plan) -> None:
        dim, group = spatial_dim(self.dim), plan.mesh.group(AXIS)
        sharding = Sharding(dim, group, Context(plan.model, plan.report.gathers, plan.strict, defers=True))
        patched = set()
        for path, conv in plan.find(CONVOLUTIONS).items():
            if dim == -3 and isinstance(conv, (nn.Conv2d, nn.ConvTranspose2d)):
                plan.skip(path, "it has no depth")
            elif reason := obstacle(conv):
                plan.skip(path, reason)
            else:
                plan.retype(path, patched_class(type_before_parametrizations(conv)), sharding=sharding)
                patched.add(conv)
                if "forward" in vars(conv):  # an offload hook, say, which goes past the new class
                    plan.wrap(join(path, "forward"), partial(run_sharded, conv), "shards its input")
        if not patched:
            plan.note("it looks for nn.Conv3d, nn.Conv2d and their transposed forms")
            return

        for path, module in select(plan.model, lambda _, m: not patched.isdisjoint(m.modules())).items():
            for name in filling_methods(module):
                plan.wrap(
                    join(path, name), ShardBuffers(module, sharding), "shards the tensors that it fills"
                )
        add_boundaries(plan, AXIS, group, patched, self.methods, self.exclude, sharding.context)
        plan.note(f"activations are sharded {group.size}-way along dim {self.dim!r}")
