"""New tensors made after a sharded one, random ones included.

Noise is drawn whole and then cut, so that it and the generator's state are those of one device.
"""

from typing import Any

import torch
from torch import Tensor

from surgery._meta import blank, dense_like
from surgery.sharding.layout import Layout
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import ShardedTensor, wrap

aten = torch.ops.aten


@rule(aten.new_empty.default, aten.new_zeros.default, aten.new_ones.default, aten.new_full.default)
def new(call: Call, x: ShardedTensor, size: list[int], *args: Any, **kwargs: Any) -> Tensor:
    """One with as many dims as ``x`` is cut along the same one, ready for pieces to be written to it."""
    layout, group = x.cut, x.cut.group
    length = size[layout.dim] if len(size) == x.ndim else 1
    if length != layout.size and length >= group.size > 1 and not group.level:
        layout = Layout.even(group, layout.dim, length)
    if length != layout.size or length == 1:
        return call.func(x.to_local(), size, *args, **kwargs)
    return call.wrap(call.func(x.local, layout.local_shape(size), *args, **kwargs), layout)


@rule(aten.new_empty_strided.default)
def new_strided(call: Call, x: ShardedTensor, size: list[int], stride: list[int], **kwargs: Any) -> Tensor:
    if tuple(size) != x.shape or dense_like(call.out).stride() != call.out.stride():
        return call.func(x.to_local(), size, stride, **kwargs)
    return call.wrap(x.local.new_empty(x.local.shape, **kwargs), x.cut)


@rule(aten.rand_like.default, aten.randn_like.default, aten.randint_like.default, aten.randint_like.low_dtype)
def random_like(call: Call, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    return _own_piece(call.func(blank(call.out, x.device, x.dtype), *args, **kwargs), x)


@rule(aten.bernoulli_.float, aten.normal_.default, aten.uniform_.default, aten.exponential_.default)
def fill_random(call: Call, x: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    noise = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    x.local.copy_(x.cut.take(call.func(noise, *args, **kwargs)))
    return x


@rule(aten.native_dropout.default)
def dropout(call: Call, x: ShardedTensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    scales, mask = call.func(blank(x, x.device).fill_(1), p, train)
    return x * scales, _own_piece(mask, x)


def _own_piece(noise: Tensor, x: ShardedTensor) -> Tensor:
    return wrap(x.cut.take(noise).clone(), x.cut, dense_like(noise), x.context)
