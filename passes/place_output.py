"""``place_output``: keep every rank from holding the whole result."""

from dataclasses import dataclass
from typing import Literal

from surgery.comm.group import Group
from surgery.layers.conv import AXIS as WIDTH
from surgery.layers.conv import PatchConv
from surgery.layers.outputs import KeepShards
from surgery.mesh.mesh import SPATIAL, spanned
from surgery.passes._boundaries import has_method
from surgery.registry import Pass, register_pass
from surgery.rewrite.edits import wrapper_of
from surgery.rewrite.paths import resolve_method
from surgery.rewrite.plan import Plan
from surgery.sharding.context import Context
from surgery.tiling.placement import Placement
from surgery.tiling.runner import TileRunner
from surgery.tiling.schedule import AXIS as TILE

_DESCRIPTIONS = {"all": "on every rank", "first": "on the first rank only", "sharded": "in one shard a rank"}


@register_pass("place_output")
@dataclass(frozen=True)
class PlaceOutputPass(Pass):
    """Says where the tensors that one method returns are left.

    Args:
        on: ``"first"`` leaves them on the first rank, and gives the others meta tensors of the same shape,
            which raise when their values are asked for.
            ``"sharded"`` gives each rank an even shard along ``dim``. ``"all"`` replicates them.
            ``"distributed"`` leaves them as sharded tensors of the global shape. Only that has a gradient.
        host: Leave them in host memory.
        dim: The dim that ``"sharded"`` splits.
        method: Its dotted path. Default: ``decode`` if the model has one, else ``forward``.
    """

    after = ("patch_conv3d", "vae_tile")

    on: Literal["first", "sharded", "all", "distributed"] = "first"
    host: bool = False
    dim: int = -1
    method: str | None = None

    def __post_init__(self) -> None:
        if self.on == "distributed" and (self.host or self.dim != -1):
            raise ValueError("on='distributed' leaves the shards where they are, so it takes no host or dim")

    @property
    def conflicts(self) -> tuple[str, ...]:  # type: ignore[override]
        if self.on == "distributed":
            return "vae_tile", "cfg_parallel"
        return "ring", "ulysses", "tensor_parallel", "data_parallel", "cfg_parallel"

    def plan(self, plan: Plan) -> None:
        path = self.method or ("decode" if has_method(plan.model, "decode") else "forward")
        owner, name = resolve_method(plan.model, path)
        if wrapper_of(getattr(owner, name), Placement) or wrapper_of(getattr(owner, name), KeepShards):
            raise ValueError(f"place_output conflicts with itself: the result of {path!r} is already placed")
        if not plan.find(lambda path, _: not path):
            return
        if self.on in ("sharded", "distributed") and plan.mesh.apart:
            raise ValueError("place_output can't leave a result sharded on ranks that are set apart")
        if self.on == "distributed":
            wrapper = KeepShards(owner, plan.model, Context(plan.model, gathers=None))
            plan.wrap(path, wrapper, "leaves its result as sharded tensors")
            return
        axes = [axis for axis in (TILE, WIDTH) if any(axis in other.axes for other in plan.earlier)]
        if WIDTH not in axes and any(isinstance(module, PatchConv) for module in plan.model.modules()):
            raise ValueError("apply place_output to the module that patch_conv3d was applied to")
        group = plan.mesh.group(*spanned(axes)) if axes else Group.alone()
        width = plan.mesh.group(*SPATIAL) if WIDTH in axes else Group.alone()
        runner = wrapper_of(getattr(owner, name), TileRunner)
        placement = Placement(self.on, self.host, self.dim, path, owner, plan.model, group, width, runner)
        where = _DESCRIPTIONS[self.on] + ", in host memory" * self.host
        plan.wrap(path, placement, f"leaves its result {where}")
