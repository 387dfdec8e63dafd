"""Convolutions that shard their input."""

import copy
import copyreg
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, wraps
from inspect import getattr_static
from typing import Any

from torch import Tensor, nn

from surgery._names import unknown
from surgery._torch import HOOK_ATTRIBUTES, MEMBER_ATTRIBUTES
from surgery._torch.compiler import compiling_the_method, only_inlined
from surgery._torch.transforms import is_torch_exporting, refuse_torch_export
from surgery.comm.group import Group
from surgery.sharding.context import Context
from surgery.sharding.entry import Grid, shard_image, shard_on_grid
from surgery.sharding.region import Boundary, active_group, open_regions

AXIS = "width"

_DIMS = {"depth": -3, "height": -2, "width": -1}


def spatial_dim(dim: str | int) -> int:
    """-3, -2 or -1 from a name, or from an index into (batch, channels, depth, height, width)."""
    if isinstance(dim, str):
        if dim not in _DIMS:
            raise unknown("dim", dim, _DIMS)
        return _DIMS[dim]
    if type(dim) is not int or dim not in (-3, -2, -1, 2, 3, 4):
        raise ValueError(f"dim must be 'depth', 'height' or 'width' (2, 3, 4 or -3, -2, -1), not {dim!r}")
    return dim - 5 if dim > 0 else dim


@dataclass(frozen=True)
class Sharding:
    """How a convolution shards its input. Without a group it uses all ranks.

    If several dims are sharded, ``grid`` divides the group between them.
    """

    dim: int
    group: Group | None = None
    context: Context = field(default_factory=partial(Context, defers=True))
    grid: Grid = ()


class PatchConv(nn.Module):
    """Goes before a convolution's class: shards the input, then runs that class's own ``forward``."""

    sharding: Sharding
    kernel_size: tuple[int, ...]

    @only_inlined
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, PatchConv):  # another library's wrapper kept this method past `undo`
            return type(self).forward(self, *args, **kwargs)
        return run_sharded(self, super().forward, *args, **kwargs)

    def extra_repr(self) -> str:
        dims = dict(self.sharding.grid) or [self.sharding.dim]
        names = " x ".join(name for name, dim in _DIMS.items() if dim in dims)
        return f"{super().extra_repr()}, dim={names!r}"


class PatchConv3d(PatchConv, nn.Conv3d):
    """An ``nn.Conv3d`` whose work is split over ranks along the width, or another spatial dim.

    Call it on every rank with the whole input; it returns the whole output. Inside a model that
    ``patch_conv3d`` rewrote, the output stays sharded instead.

    It takes the arguments of ``nn.Conv3d``, and two more.

    Args:
        dim: ``"width"``, ``"height"`` or ``"depth"``.
        group: A process group or a one-axis ``DeviceMesh``. Default: all ranks.
    """

    def __init__(self, *args: Any, dim: str | int = "width", group: Any = None, **kwargs: Any) -> None:
        sharding = Sharding(spatial_dim(dim), None if group is None else Group.of(group))
        super().__init__(*args, **kwargs)
        self.sharding = sharding

    @staticmethod
    def from_conv(conv: nn.Conv3d, *, dim: str | int = "width", group: Any = None) -> "PatchConv3d":
        """A sharded twin of ``conv`` with the same parameter objects, hooks, mode and ``forward``."""
        if not isinstance(conv, nn.Conv3d):
            raise TypeError(f"from_conv takes an nn.Conv3d, not a {type(conv).__name__}")
        if reason := obstacle(conv):
            raise ValueError(f"this convolution can't be sharded: {reason}")
        if "forward" in vars(conv):
            raise ValueError(
                "this convolution's forward is wrapped: use apply_passes(conv, ['patch_conv3d'])"
            )
        twin: PatchConv3d = object.__new__(patched_class(type(conv)))
        tables = {*HOOK_ATTRIBUTES, *MEMBER_ATTRIBUTES}
        vars(twin).update({k: copy.copy(v) if k in tables else v for k, v in vars(conv).items()})
        twin.sharding = Sharding(spatial_dim(dim), None if group is None else Group.of(group))
        return twin


def _run_traced(conv: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from surgery.layers.in_graph import shard_image_in_graph

    if is_torch_exporting():
        if conv.sharding.group is not None and conv.sharding.group.size > 1:
            refuse_torch_export(type(conv).__name__)
        return forward(*args, **kwargs)
    if AXIS not in open_regions():
        return NotImplemented
    sharding, ranks = conv.sharding, open_regions()[AXIS].group.ranks
    options = AXIS, sharding.dim, len(conv.kernel_size), id(sharding.context), ranks
    return _with_first_tensor(lambda x: shard_image_in_graph(x, *options), forward, args, kwargs)


@compiling_the_method(_run_traced)
def run_sharded(conv: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``forward`` with its first tensor argument sharded as ``conv`` wants it."""
    sharding = conv.sharding
    if AXIS not in open_regions():
        group = active_group(AXIS) or sharding.group or Group.world()
        boundary = Boundary(AXIS, group, type(conv).__name__, conv)
        return boundary(partial(run_sharded, conv, forward), *args, **kwargs)
    group, options = open_regions()[AXIS].group, (len(conv.kernel_size), sharding.context)
    if sharding.grid and group.size > 1:
        return _with_first_tensor(lambda x: shard_on_grid(x, sharding.grid, *options), forward, args, kwargs)
    return _with_first_tensor(lambda x: shard_image(x, group, sharding.dim, *options), forward, args, kwargs)


def _with_first_tensor(
    shard: Callable[[Tensor], Tensor],
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if args and isinstance(args[0], Tensor):
        args = (shard(args[0]), *args[1:])
    elif names := [name for name, value in kwargs.items() if isinstance(value, Tensor)]:
        kwargs[names[0]] = shard(kwargs[names[0]])
    return forward(*args, **kwargs)


def obstacle(conv: nn.Module) -> str | None:
    """Why ``conv`` can't become a ``PatchConv``, if there is a reason."""
    if isinstance(conv, PatchConv):
        return "it is sharded already"
    if isinstance(conv, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy; run the model once first"
    return None


_patched_classes: dict[type, Any] = {nn.Conv3d: PatchConv3d}


def patched_class(original: type) -> Any:
    """The sharded form of a convolution class. It remains a subclass, so ``isinstance`` still holds."""
    if original in _patched_classes:
        return _patched_classes[original]

    @wraps(getattr_static(original, "__init__"))
    def as_original(self: Any, *args: Any, **kwargs: Any) -> None:
        self.__class__ = original  # an adapter that is built as `type(conv)(...)` is an ordinary layer
        self.__init__(*args, **kwargs)

    members = {"__init__": as_original, "__module__": __name__}
    base = PatchConv3d if issubclass(original, nn.Conv3d) else PatchConv
    _patched_classes[original] = type(f"Patch{original.__name__}", (base, original), members)
    copyreg.pickle(_patched_classes[original], copyreg.dispatch_table[PatchConv3d])
    return _patched_classes[original]
