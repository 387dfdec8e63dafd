"""All that there is to a distributed tensor, apart from its values."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery._meta import Geometry, dense_like, dense_strides, stride_order
from surgery._symbols import simplified
from surgery._torch import wrapper_arguments
from surgery._torch.symbols import put_in_graph
from surgery.comm.group import Role
from surgery.local.lazy import LazyView
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout, Partial

_MOST_INNER = 3


class Inner(NamedTuple):
    """A way in which a local shard is sharded again. ``inner`` is that of its spec."""

    layout: Layout
    context: Context
    inner: tuple["Inner", ...] = ()


def latest(inner: Iterable[Inner]) -> tuple[Inner, ...]:
    """The first few for each level."""
    counts, kept = Counter[int](), []
    for each in inner:
        if counts[each.layout.group.level] < _MOST_INNER and each not in kept:
            counts[each.layout.group.level] += 1
            kept.append(each)
    return tuple(kept)


def nesting(inner: Iterable[Inner]) -> tuple[Inner, ...]:
    """One for each level, from the outermost in, each with those beneath it."""
    ordered = sorted(inner, key=lambda each: -each.layout.group.level)
    return tuple(each._replace(inner=tuple(ordered[at + 1 :])) for at, each in enumerate(ordered))


@dataclass(frozen=True, eq=False)
class Spec:
    """Equal specs are one object, made by ``Spec.of``, so a plan is found by identity.

    A spec has the placement on one mesh axis. For several, such as height and width, the local shard is a
    distributed tensor itself, with a spec for a group of a lower level.

    Attributes:
        geometry: That of the one-device tensor.
        inner: How the tensors that it was computed from were sharded at lower levels. Local shards of
            different sizes may have been sharded again in different ways, but these are the same on every
            rank. So a collective first brings each shard to one of them, and no rank has to ask another.
        stepped: Whether a view steps along the sharded dim. Its shards can have gaps that the whole has not.
        lazy: The local shard, if it has not been written out.
    """

    geometry: Geometry
    device: torch.device
    placement: Layout | Partial
    context: Context
    inner: tuple[Inner, ...] = ()
    stepped: bool = False
    lazy: LazyView | None = None

    @staticmethod
    def of(
        geometry: Geometry,
        device: torch.device,
        placement: Layout | Partial,
        context: Context,
        inner: tuple[Inner, ...] = (),
        stepped: bool = False,
        lazy: LazyView | None = None,
    ) -> "Spec":
        if isinstance(placement, Layout) and placement.group.size == 1:
            # On one rank all layouts are the same. Along the first dim, rules use torch's own kernels.
            placement = Layout(placement.group, 0, (0, geometry.shape[0]))
        values = geometry, device, placement, context, inner, stepped, lazy
        key = *values, placement.group.handle, getattr(placement, "advice", None)  # equality leaves these out
        try:
            spec: Spec | None = context.specs.get(key)
        except TypeError:  # a size is a symbol of the compiler
            return OpenSpec(Geometry(*simplified(tuple(geometry))), *values[1:])
        if spec is None:
            spec = context.specs[key] = Spec(*values)
        return spec

    def replace(self, **changes: Any) -> "Spec":
        return Spec.of(**{field.name: getattr(self, field.name) for field in fields(self)} | changes)

    def __deepcopy__(self, memo: Any) -> "Spec":
        return self

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.placement, Layout)

    @cached_property
    def layout(self) -> Layout:
        assert isinstance(self.placement, Layout)
        return self.placement

    @cached_property
    def meta(self) -> Tensor:
        return self.geometry.on_meta()

    @cached_property
    def wrapper_arguments(self) -> tuple[Any, ...]:
        return wrapper_arguments(self.meta, self.geometry.dtype, self.device)

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The dims of a dense copy, from the outermost in memory."""
        return tuple(stride_order(dense_like(self.geometry)))

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        shape = self.geometry.shape
        return self.layout.local_shape(shape) if self.is_sharded else tuple(shape)

    @cached_property
    def local_stride(self) -> tuple[int, ...]:
        """That of a new local shard: dense in the same order, so that it allows the same views."""
        return dense_strides(self.local_shape, self.order)

    @cached_property
    def is_contiguous(self) -> bool:
        return self.meta.is_contiguous()

    @cached_property
    def dense(self) -> "Spec":
        """That of a copy or a gradient."""
        return self.replace(geometry=Geometry.of(dense_like(self.geometry)), stepped=False, lazy=None)

    @cached_property
    def written_out(self) -> "Spec":
        return self.replace(lazy=None)

    @cached_property
    def held(self) -> "Spec":
        """With a local shard that may lie in any order in memory."""
        return self.replace(lazy=LazyView.of(self.local_shape))

    @cached_property
    def is_held(self) -> bool:
        return self.lazy is not None and self.lazy == LazyView.of(self.local_shape)

    def to(self, dtype: torch.dtype, device: torch.device) -> "Spec":
        """For a result whose kernel gave another dtype than the meta kernel did, as under autocast."""
        if (dtype, device) not in self._casts:
            self._casts[dtype, device] = self.replace(
                geometry=self.geometry._replace(dtype=dtype), device=device
            )
        return self._casts[dtype, device]

    @cached_property
    def _casts(self) -> dict[tuple[torch.dtype, torch.device], "Spec"]:
        return {}

    @cached_property
    def outlines(self) -> dict[Any, Any]:
        """Kept here for the compiler's guards."""
        return {}

    def agreed_inner(self, moved: Collection[int] = ()) -> tuple[Inner, ...]:
        """How every rank shards its local shard for a collective that changes the dims ``moved``."""
        found: list[Inner] = []
        for layout, context, _ in self.inner:
            taken, group = {*moved, *(each.layout.dim for each in found)}, layout.group
            dims = [d for d, size in enumerate(self.geometry.shape) if size == layout.size and d not in taken]
            if dims and all(group.nests_with(each.layout.group) for each in found):
                found.append(Inner(layout.at(layout.dim if layout.dim in dims else dims[0]), context))
        return nesting(found)

    def inner_for(self, result: Geometry, is_view: bool = False) -> tuple[Inner, ...]:
        """``inner``, for a result. On a spatial grid each halo needs it, so it follows the dims closely."""
        if not self.inner or not self.is_sharded or self.layout.group.role is not Role.POSITIONS:
            return self.inner
        followed, (shape, stride, _, _) = [], self.geometry
        for layout, context, _ in self.agreed_inner([self.layout.dim]):
            dim, sides = layout.dim, list(zip(result.shape, result.stride))
            if is_view and (shape[dim], stride[dim]) in sides:
                followed.append(Inner(layout.at(sides.index((shape[dim], stride[dim]))), context))
            elif len(sides) == len(shape) and result.shape[dim] not in (1, shape[dim]):
                followed.append(Inner(Layout.even(layout.group, dim, result.shape[dim]), context))
        return latest([*followed, *self.inner])


class OpenSpec(Spec):
    """One with symbols for sizes. They belong to one trace, so no plan for it is kept."""

    __hash__ = None  # type: ignore[assignment]

    @cached_property
    def wrapper_arguments(self) -> tuple[Any, ...]:
        """The compiler counts the symbols among them, so none may be a number in disguise."""
        shape, stride, offset, dtype = self.geometry
        put_in_graph([*shape, *stride])
        return shape, stride, offset, None, dtype, torch.strided, self.device
