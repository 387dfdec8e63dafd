"""Attention kernels other than torch's own."""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, wraps
from typing import Any

from torch import Tensor

from surgery._meta import Geometry
from surgery._torch import OpOverload, named_arguments
from surgery._torch.compiler import uncompiled
from surgery._tree import map_operands, operands
from surgery.sharding.attention.reshard import Reshard, Tokens, attention_like, token_layout
from surgery.sharding.attention.ulysses import attend_by_heads
from surgery.sharding.plan import SUBSTITUTES
from surgery.sharding.subclass import DistributedTensor, ShardedTensor
from surgery.sharding.tensor import full_tensor, local_shard, replicated, settled, wrap


def register_attention(
    kernel: Callable[..., Any],
    *,
    sequence_dim: int,
    heads_dim: int,
    on_heads: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Let an attention kernel run on sharded tokens: each rank calls it on all tokens of some heads.

    Use the function that this returns wherever the model uses ``kernel``. For an operator under
    ``torch.ops``, registering is enough.

    Args:
        kernel: Takes query, key and value first, by position or by name. Returns a tensor laid out like
            the query, or a tuple that starts with one; on sharded tokens the rest of the tuple is None.
        sequence_dim: The dim of the tokens in these tensors.
        heads_dim: The dim of the heads.
        on_heads: Needed if another argument depends on the heads. It is called in place of the kernel
            as ``on_heads(heads, query, key, value, ...)``, where the slice ``heads`` says which they are.
    """
    if sequence_dim == heads_dim:
        raise ValueError(f"sequence_dim and heads_dim are both {heads_dim}")

    def to_last(tensor: Tensor) -> Tensor:
        return tensor.movedim((heads_dim, sequence_dim), (-3, -2))

    def from_last(tensor: Tensor) -> Tensor:
        return tensor.movedim((-3, -2), (heads_dim, sequence_dim))

    @wraps(kernel, updated=())
    def attend(*args: Any, **kwargs: Any) -> Any:
        spread = next((t for t in operands(args, kwargs) if isinstance(t, DistributedTensor)), None)
        return kernel(*args, **kwargs) if spread is None else attend_sharded(spread, args, kwargs)

    @uncompiled
    def attend_sharded(spread: DistributedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names = _first_parameters(kernel)[len(args) :] if len(args) < 3 else []
        args = (*args, *map(kwargs.get, names))
        kwargs = {name: value for name, value in kwargs.items() if name not in names}
        if len(args) < 3 or not all(isinstance(tensor, Tensor) for tensor in args[:3]):
            raise spread.context.error(f"{attend.__name__} needs query, key and value as its first arguments")
        tensors = [to_last(settled(x)) for x in args[:3]]
        if (leader := leader_of(tensors)) is None:
            args, kwargs = map_operands(full_tensor, args, kwargs)
            return kernel(*args, **kwargs)
        rest, options = map_operands(partial(replicated, group=leader.group), args[3:], kwargs)
        result = None

        def run(heads: slice, *tensors: Tensor) -> Tensor:
            nonlocal result
            function = kernel if on_heads is None else partial(on_heads, heads)
            result = function(*map(from_last, tensors), *rest, **options)
            return to_last(result if isinstance(result, Tensor) else result[0])

        out = from_last(attend_on_tokens(run, leader, tensors))
        return (out, *[None] * (len(result) - 1)) if isinstance(result, (tuple, list)) else out

    SUBSTITUTES[kernel] = attend
    return attend


def leader_of(tensors: Sequence[Tensor]) -> ShardedTensor | None:
    """The first of those that are sharded at the outermost level."""
    sharded = (x for x in tensors if isinstance(x, ShardedTensor))
    return max(sharded, key=lambda x: x.group.level, default=None)


def attend_on_tokens(
    kernel: Callable[..., Tensor], leader: ShardedTensor, tensors: Sequence[Tensor]
) -> Tensor:
    """Call ``kernel(heads, query, key, value)`` on all tokens of this rank's even share of the heads.

    The tensors' last dims are heads, tokens and features. The result is sharded along its tokens.
    """
    group, geometries = leader.group, list(map(Geometry.of, tensors))
    own = [x.spec.layout if isinstance(x, ShardedTensor) else None for x in tensors]
    layouts = [token_layout(own[index], tensors[index].shape, group) for index in (0, 1, 1)]
    tokens = [Tokens(geometry, layout.spans) for geometry, layout in zip(geometries, layouts)]
    reshard = Reshard.of((tuple(range(group.size)),), group.rank, *tokens, False, False)
    start, stop = reshard.share.heads
    heads = slice(start, stop) if start < stop else slice(0, 1)  # an idle rank runs one head of zeros
    shards = map(full_tensor, map(local_shard, tensors, layouts))
    local = attend_by_heads(reshard, group, partial(kernel, heads), *shards)
    return wrap(local, layouts[0], attention_like(geometries[0], local.size(-1)), leader.context)


@lru_cache(maxsize=64)
def _first_parameters(kernel: Callable[..., Any]) -> list[str]:
    """The names of query, key and value. There are none if the kernel has no signature."""
    if isinstance(op := getattr(kernel, "default", kernel), OpOverload):
        return list(named_arguments(op, (), {}))[:3]
    try:
        return list(inspect.signature(kernel).parameters)[:3]
    except ValueError:
        return []
