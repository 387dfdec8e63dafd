"""The layers' steps as nodes of a compiled graph. Importing this loads the compiler."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from surgery.sharding import region, stand_ins
from surgery.sharding.context import Context
from surgery.sharding.entry import shard_evenly, shard_image, shard_on_grid
from surgery.sharding.tracing import traced

torch.compiler.allow_in_graph(stand_ins.pass_writes_on)


# Each takes the ranks of the open region, only so that the graph is not used on others.


@torch.compiler.allow_in_graph
def shard_image_in_graph(
    x: Tensor, axis: str, dim: int, spatial_dims: int, context: int, ranks: Sequence[int]
) -> Any:
    own = Context.by_id[context]
    if own.grid and len(ranks) > 1:
        return traced(shard_on_grid, None, x, own.grid, spatial_dims, own)
    return traced(shard_image, None, x, region.active_group(axis), dim, spatial_dims, own)


@torch.compiler.allow_in_graph
def shard_evenly_in_graph(x: Tensor, axis: str, dim: int, context: int, ranks: Sequence[int]) -> Any:
    Context.by_id[context].entries.note()
    return traced(shard_evenly, None, x, region.active_group(axis), dim, Context.by_id[context])
