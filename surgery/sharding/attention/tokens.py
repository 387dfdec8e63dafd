"""Any attention kernel on sharded tokens, between the two all-to-alls of Ulysses."""

from collections.abc import Callable, Sequence

from torch import Tensor

from surgery._meta import Geometry
from surgery.comm.group import Group
from surgery.sharding.attention.reshard import Reshard, Tokens, attention_like
from surgery.sharding.attention.ulysses import attend_by_heads
from surgery.sharding.layout import Layout
from surgery.sharding.subclass import ShardedTensor
from surgery.sharding.tensor import full_tensor, local_shard, wrap


def leader_of(tensors: Sequence[Tensor]) -> ShardedTensor | None:
    """The first of those that are sharded at the outermost level."""
    sharded = (x for x in tensors if isinstance(x, ShardedTensor))
    return max(sharded, key=lambda x: x.group.level, default=None)


def attend_on_tokens(
    kernel: Callable[..., Tensor], leader: ShardedTensor, tensors: Sequence[Tensor]
) -> Tensor:
    """Call ``kernel(heads, query, key, value)`` on all tokens of this rank's even share of the heads.

    Or call it in rounds, for a few heads each. Those in which this rank has none come last, and run on zeros.
    The tensors' last dims are heads, tokens and features. The result is sharded along its tokens.
    """
    group, geometries = leader.group, list(map(Geometry.of, tensors))
    layouts = [_along_tokens(tensors[index], group) for index in (0, 1, 1)]
    tokens = [Tokens(geometry, layout.spans, layout.outer) for geometry, layout in zip(geometries, layouts)]
    context = leader.context
    most_heads = context.attention and context.attention.heads
    reshard = Reshard.of((tuple(range(group.size)),), group.rank, most_heads, *tokens, False, False)
    shards = map(full_tensor, map(local_shard, tensors, layouts))
    local = attend_by_heads(reshard, group, kernel, *shards)
    return wrap(local, layouts[0], attention_like(geometries[0], local.size(-1)), context)


def _along_tokens(x: Tensor, group: Group) -> Layout:
    """Its own layout if that is along its tokens, which have a period for each sample of a packed batch."""
    dim = len(x.shape) - 2
    if isinstance(x, ShardedTensor) and (x.group, x.spec.layout.dim) == (group, dim):
        return x.spec.layout
    return Layout.even(group, dim, x.shape[dim])
