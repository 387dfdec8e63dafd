"""Tensors on their way to the next stage. A sharded one travels as this rank's shard."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from surgery._meta import Geometry, dense_like
from surgery.sharding.foreign import with_class_of
from surgery.sharding.layout import Layout
from surgery.sharding.region import Region
from surgery.sharding.subclass import DistributedTensor, ForeignView, ShardedTensor
from surgery.sharding.tensor import local_shard, settled, unshard, wrap


class NamedLayout(NamedTuple):
    """A layout in the terms that two stages share. ``region`` names its group."""

    region: str
    dim: int
    bounds: tuple[int, ...]
    outer: int
    like: Geometry


class StageActivation(NamedTuple):
    local: Tensor
    layouts: tuple[NamedLayout, ...]
    requires_grad: bool
    #: An empty tensor with the class and the attributes that another library has given a sharded one.
    sample: Tensor | None

    @staticmethod
    def of(tensor: Tensor, regions: Mapping[str, Region]) -> "StageActivation":
        """A layout that belongs to none of ``regions`` is gathered."""
        layouts = []
        is_classed = isinstance(tensor, ForeignView)
        sample = with_class_of(tensor, torch.empty(0, device="cpu")) if is_classed else None
        while isinstance(tensor, DistributedTensor):
            if not isinstance(tensor := settled(tensor), ShardedTensor):
                continue
            layout, like = tensor.spec.layout, Geometry.of(dense_like(tensor))
            names = (name for name, (group, context) in regions.items() if context and group == layout.group)
            if (name := next(names, None)) is None:
                tensor = unshard(tensor)
            else:
                layouts.append(NamedLayout(name, layout.dim, layout.bounds, layout.outer, like))
                tensor = local_shard(tensor, layout)
        return StageActivation(tensor, tuple(layouts), tensor.requires_grad, sample)

    def tensor(self, regions: Mapping[str, Region]) -> Tensor:
        """The tensor, in this stage's groups. Its gradient arrives in ``local.grad``."""
        tensor = self.local.requires_grad_().clone() if self.requires_grad else self.local
        for name, dim, bounds, outer, like in reversed(self.layouts):
            group, context = regions[name]
            assert context is not None
            tensor = wrap(tensor, Layout(group, dim, bounds, outer), like.on_meta(), context)
        return tensor if self.sample is None else with_class_of(self.sample, tensor)
