"""The variance and the mean over dims that include the sharded one, in float32 at least.

Each rank's own moments are merged, which does not lose precision as sums of squares would.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from surgery._meta import Geometry
from surgery.local.constant import Constant
from surgery.local.idle import nonempty
from surgery.sharding.layout import Layout
from surgery.sharding.plan import Call, Input, OpPlan, Sharded
from surgery.sharding.spec import Spec


@dataclass(frozen=True)
class Moments:
    #: Every rank's variances and means, as one tensor of the shape (ranks, 2, ...).
    gathered: Input
    #: The share of the elements that each rank has. None if they are equal.
    shares: Constant | None

    @staticmethod
    def of(
        call: Call, x: Sharded, shape: Sequence[int], var_mean: Callable[[Tensor], Sequence[Tensor]]
    ) -> "Moments":
        """``var_mean`` gives a local shard's biased variance and its mean, with the elements of ``shape``."""
        layout, ranks = x.layout, x.group.size
        geometry = Geometry.dense((ranks, 2, *shape), torch.promote_types(x.dtype, torch.float32))
        spec = Spec.of(geometry, x.device, Layout.even(x.group, 0, ranks), call.context)

        def own(local: Tensor) -> Tensor:
            return torch.stack(tuple(var_mean(nonempty(local, layout.dim)))).view(1, 2, *shape)

        shares = Constant([length / layout.size for length in layout.lengths])
        return Moments(
            OpPlan(own, [x.local], spec).replicate(x.group), shares if len(set(layout.lengths)) > 1 else None
        )

    def merged(self, gathered: Tensor, pool_last_dim: bool = False) -> tuple[Tensor, Tensor]:
        """The variance and the mean. If they are also over the last dim, that is kept."""
        dims = [0, -1] if pool_last_dim else [0]
        variances, means = gathered.unbind(1)
        if self.shares is None:
            between, mean = torch.var_mean(means, dims, correction=0, keepdim=True)
            return (variances.mean(dims, keepdim=True) + between)[0], mean[0]
        shares = self.shares.on(means.device, means.dtype).view(-1, *[1] * (means.ndim - 1))
        shares = shares / means.size(-1) if pool_last_dim else shares
        mean = (shares * means).sum(dims, keepdim=True)
        return (shares * (variances + (means - mean).square())).sum(dims, keepdim=True)[0], mean[0]
