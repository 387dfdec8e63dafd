"""All that there is to a distributed tensor, apart from its values."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery._meta import Geometry, dense_like, dense_strides, stride_order
from surgery._torch import wrapper_arguments
from surgery.local.lazy import LazyView
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout, Partial


class Inner(NamedTuple):
    """A way in which a local shard is sharded again."""

    layout: Layout
    context: Context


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
        spec: Spec | None = context.specs.get(key)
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

    def agreed_inner(self, moved: Collection[int] = ()) -> tuple[Inner, ...]:
        """How every rank shards its local shard for a collective that changes the dims ``moved``."""
        for layout, context in self.inner:
            dims = [d for d, size in enumerate(self.geometry.shape) if size == layout.size and d not in moved]
            if dims:
                return (Inner(layout.at(layout.dim if layout.dim in dims else dims[0]), context),)
        return ()
