"""The layers' steps as nodes of a compiled graph. Importing this loads the compiler."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surgery.layers import conv, sequence
from surgery.sharding import region
from surgery.sharding.context import Context
from surgery.sharding.pieces import cut_evenly
from surgery.sharding.tracing import fixed

torch.compiler.allow_in_graph(region.pass_writes_on)


# Each takes the ranks of the open region, only so that the graph is not used on others.


@torch.compiler.allow_in_graph
def cut_for_convolution(x: Tensor, dim: int, spatial_dims: int, context: int, ranks: Sequence[int]) -> Tensor:
    (x, dim), _ = fixed((x, dim), {})
    return conv.Sharding(dim, None, Context.by_id[context]).apply(x, spatial_dims)


@torch.compiler.allow_in_graph
def cut_sequence(x: Tensor, dim: int, context: int, ranks: Sequence[int]) -> Tensor:
    (x, dim), _ = fixed((x, dim), {})
    group = region.active_group(sequence.AXIS)
    assert group is not None
    return cut_evenly(x, group, dim, Context.by_id[context])
