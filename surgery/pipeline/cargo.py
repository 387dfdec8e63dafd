"""Tensors on their way to the next stage. A sharded one travels as this rank's piece."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from surgery._meta import Geometry, dense_like
from surgery.sharding.layout import Layout
from surgery.sharding.region import Region
from surgery.sharding.tensor import DistributedTensor, ShardedTensor, peeled, piece, wrap


class Cut(NamedTuple):
    """A layout in the terms that two stages share. ``region`` names its group."""

    region: str
    dim: int
    bounds: tuple[int, ...]
    outer: int
    like: Geometry


class Cargo(NamedTuple):
    local: Tensor
    cuts: tuple[Cut, ...]
    requires_grad: bool

    @staticmethod
    def of(tensor: Tensor, regions: Mapping[str, Region]) -> "Cargo":
        """A cut that belongs to none of ``regions`` is gathered."""
        cuts = []
        while isinstance(tensor, DistributedTensor):
            if not isinstance(tensor := tensor.settled(), ShardedTensor):
                continue
            cut, like = tensor.cut, Geometry.of(dense_like(tensor))
            names = (name for name, (group, context) in regions.items() if context and group == cut.group)
            if (name := next(names, None)) is None:
                tensor = peeled(tensor)
            else:
                cuts.append(Cut(name, cut.dim, cut.bounds, cut.outer, like))
                tensor = piece(tensor, cut)
        return Cargo(tensor, tuple(cuts), tensor.requires_grad)

    def tensor(self, regions: Mapping[str, Region]) -> Tensor:
        """The tensor, in this stage's groups. Its gradient arrives in ``local.grad``."""
        tensor = self.local.requires_grad_().clone() if self.requires_grad else self.local
        for name, dim, bounds, outer, like in reversed(self.cuts):
            group, context = regions[name]
            assert context is not None
            tensor = wrap(tensor, Layout(group, dim, bounds, outer), like.on_meta(), context)
        return tensor
