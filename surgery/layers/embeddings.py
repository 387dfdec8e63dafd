"""Sharding the tokens in the layers that come before a transformer's first block."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from surgery._torch import without_torch_function
from surgery._torch.compiler import IdleInGraph, compiling_the_method
from surgery._torch.transforms import active_transform
from surgery.layers.sequence import AXIS
from surgery.sharding.context import Context
from surgery.sharding.entry import shard_evenly
from surgery.sharding.foreign import groups_beneath
from surgery.sharding.region import active_group
from surgery.sharding.stand_ins import call_with_stand_ins
from surgery.sharding.subclass import DistributedTensor, Proxy

# A smaller result, such as that of a prompt, saves less memory than its collectives cost time.
LEAST_TOKENS, LEAST_ELEMENTS = 1024, 1 << 17

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


def makes_tokens(module: nn.Module) -> bool:
    """Whether it is a projection, a table or a patch embedding, whose result has a row for each token."""
    if isinstance(module, _CONVOLUTIONS):
        return module.kernel_size == module.stride
    if isinstance(module, nn.Embedding):
        return module.max_norm is None and not module.sparse and not module.scale_grad_by_freq
    return isinstance(module, nn.Linear)


@dataclass(frozen=True)
class ShardTokens(IdleInGraph):
    """Wraps the ``forward`` of such a ``layer``, and shards a large input. In a graph it does nothing."""

    layer: Any
    context: Context

    @compiling_the_method()
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        x, group = args[0] if args else None, active_group(AXIS)
        if group is None or group.size == 1 or not isinstance(x, Tensor) or isinstance(x, Proxy):
            return method(*args, **kwargs)
        with without_torch_function():
            dim = None if x.is_nested or x.is_sparse or active_transform() else self._token_dim(x)
        if dim is None or (isinstance(x, DistributedTensor) and group in groups_beneath(x)):
            return method(*args, **kwargs)
        if (stand_in := shard_evenly(x, group, dim, self.context)) is x:
            return method(*args, **kwargs)
        return call_with_stand_ins(method, args, kwargs, [(x, stand_in)], self.layer)

    def _token_dim(self, x: Tensor) -> int | None:
        """That with the most tokens, if the result is large."""
        layer, sizes = self.layer, dict(enumerate(x.shape))
        if isinstance(layer, _CONVOLUTIONS):
            first, features = x.ndim - len(layer.stride), layer.out_channels
            sizes = {dim: sizes.get(dim, 0) // step for dim, step in enumerate(layer.stride, first)}
        elif isinstance(layer, nn.Embedding):
            features = layer.embedding_dim
        else:
            features, _ = layer.out_features, sizes.pop(x.ndim - 1, None)
        tokens = math.prod(sizes.values())
        is_large = sizes and tokens >= LEAST_TOKENS and tokens * features >= LEAST_ELEMENTS
        return max(sizes, key=sizes.__getitem__) if is_large else None
