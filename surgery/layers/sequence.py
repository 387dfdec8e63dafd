"""Where a sequence gets sharded."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surgery._torch import uncompiled
from surgery.sharding.context import Context
from surgery.sharding.pieces import cut_evenly
from surgery.sharding.region import Boundary, active_group, call_with_stand_ins
from surgery.sharding.tensor import Proxy, whole

#: The region's name. Its group spans the mesh axes ``ring`` and ``ulysses``.
AXIS = "sequence"


@dataclass(frozen=True)
class ShardSequence:
    """A method wrapper that shards the method's hidden states along ``dim``, unless they are already.

    They are the first floating-point argument with two dims or more, in the order of ``parameters``.
    """

    dim: int
    context: Context
    boundary: Boundary
    parameters: tuple[str, ...]

    @uncompiled
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (group := active_group(AXIS)) is None:
            return self.boundary(partial(self, method), *args, **kwargs)
        if group.size == 1:
            return method(*args, **kwargs)
        candidates = [*args, *(kwargs.get(name) for name in self.parameters), *kwargs.values()]
        x = next(
            (v for v in candidates if isinstance(v, Tensor) and v.is_floating_point() and v.ndim > 1), None
        )
        if x is None or isinstance(x, Proxy) or x.is_nested:
            return method(*args, **kwargs)
        if not -x.ndim <= self.dim < x.ndim:
            raise self.context.error(
                f"the sequence dim is {self.dim}, but the input has shape {tuple(x.shape)}"
            )
        if (stand_in := cut_evenly(x, group, self.dim % x.ndim, self.context)) is x:
            return method(*args, **kwargs)
        return call_with_stand_ins(method, args, kwargs, [(x, stand_in)])


def parameter_names(method: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)


def without_nesting(method: Callable[..., Any], src: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Wraps an encoder layer, which the encoder's fast path feeds nested tensors that can't be cut."""
    if not src.is_nested or (group := active_group(AXIS)) is None or group.size == 1:
        return method(src, *args, **kwargs)
    lengths, padded = [len(row) for row in src.unbind()], src.to_padded_tensor(0.0)
    padding = (
        torch.arange(padded.size(1), device=src.device) >= torch.tensor(lengths, device=src.device)[:, None]
    )
    out = whole(method(padded, src_key_padding_mask=padding))
    return torch.nested.as_nested_tensor([row[:length] for row, length in zip(out, lengths)])
