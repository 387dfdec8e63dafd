"""New tensors made after a sharded one, random ones included.

Random numbers are drawn whole and then sharded, so that they and the RNG state are those of one device.
"""

from typing import Any

import torch
from torch import Tensor

from surgery._meta import blank, dense_like
from surgery.comm.group import Role
from surgery.sharding.layout import WEIGHT_ROLES, Layout
from surgery.sharding.plan import Call, Operand, OpPlan, Sharded, any_size, rule
from surgery.sharding.rules.pointwise import pointwise

aten = torch.ops.aten


@rule(aten.new_empty.default, aten.new_zeros.default, aten.new_ones.default, aten.new_full.default)
@any_size
def new(call: Call, x: Sharded, size: list[int], *args: Any, **kwargs: Any) -> OpPlan:
    """One with as many dims as ``x`` is sharded along the same one, ready for shards to be written to it."""
    layout, group, func = x.layout, x.group, call.func
    if len(size) != x.ndim:
        return _plain(call, x)
    length, is_spatial = size[layout.dim], group.role is Role.POSITIONS and group.size > 1
    if length != layout.size and length >= group.size and is_spatial:
        layout = Layout.even(group, layout.dim, length)
    is_twin = group.role in WEIGHT_ROLES and tuple(size) == x.shape
    if length != layout.size or (length == 1 and not is_spatial and not is_twin):
        return _plain(call, x)
    shape = layout.local_shape(size)
    return OpPlan(lambda local: func(local, shape, *args, **kwargs), [x.local], call.sharded(layout))


@rule(aten.new_empty_strided.default)
@any_size
def new_strided(call: Call, x: Sharded, size: list[int], stride: list[int], **kwargs: Any) -> OpPlan:
    if tuple(size) != x.shape or dense_like(call.out).stride() != call.out.stride():
        return _plain(call, x)
    return OpPlan(lambda local: local.new_empty(local.shape, **kwargs), [x.local], call.sharded(x.layout))


def _plain(call: Call, x: Sharded) -> OpPlan:
    make = call.bound(call.func)
    return OpPlan(lambda: make(torch.empty(0, dtype=x.dtype, device=x.device)), [])


@rule(aten.rand_like.default, aten.randn_like.default, aten.randint_like.default, aten.randint_like.low_dtype)
@any_size
def random_like(call: Call, x: Sharded, *_: Any, **__: Any) -> OpPlan:
    draw, like, take = call.bound(call.func), call.out, x.layout.taker()
    return OpPlan(lambda: take(draw(blank(like, x.device, x.dtype))).clone(), [], call.sharded(x.layout))


@rule(aten.bernoulli_.float, aten.normal_.default, aten.uniform_.default, aten.exponential_.default)
@any_size
def fill_random(call: Call, x: Sharded, *_: Any, **__: Any) -> OpPlan:
    draw, take = call.bound(call.func), x.layout.taker()

    def kernel(local: Tensor) -> None:
        local.copy_(
            take(draw(torch.empty_strided(x.shape, x.geometry.stride, dtype=x.dtype, device=x.device)))
        )

    return OpPlan(kernel, [x.local], x)


@rule(aten.native_dropout.default)
@any_size
def dropout(call: Call, x: Sharded, p: float, train: bool | None) -> OpPlan:
    """An NPU's mask is packed into bits, and stays whole."""
    take, like = x.layout.taker(), x.meta

    def kernel(local: Tensor) -> tuple[Tensor, Tensor]:
        scales, mask = aten.native_dropout(blank(like, x.device).fill_(1), p, train)
        return local * take(scales), mask

    return OpPlan(kernel, [x.local], (call.sharded(x.layout, call.out[0]), None))


@rule(aten.native_dropout_backward.default)
@any_size
def dropout_backward(call: Call, grad: Operand, mask: Operand, scale: float) -> OpPlan | None:
    if mask.dtype == torch.bool or not isinstance(grad, Sharded):
        return pointwise(call)
    take, like = grad.layout.taker(), grad.meta

    def kernel(local: Tensor, mask: Tensor, scale: float) -> Tensor:
        ones = torch.ones(like.shape, dtype=like.dtype, device=grad.device)
        return local * take(aten.native_dropout_backward(ones, mask, scale))

    return OpPlan(kernel, [grad.local, mask.full(), call.operands[2].given], call.sharded(grad.layout))
