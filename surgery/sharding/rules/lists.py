"""The operators on lists of tensors that optimizers use."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from surgery._torch import OpOverload, written_tensors
from surgery.comm.collectives import all_reduce
from surgery.comm.group import Group
from surgery.sharding.plan import Call, Input, Operand, OpPlan, Sharded
from surgery.sharding.rules.common import largest

aten = torch.ops.aten

_PREFIXES = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")
_NOT_POINTWISE = ("_foreach_max", "_foreach_powsum", "_foreach_mm")


@lru_cache(maxsize=4096)
def takes_lists(op: OpOverload) -> bool:
    name = op.__name__.split(".")[0]
    return name.startswith(_PREFIXES) and name not in _NOT_POINTWISE


def on_lists(call: Call, *args: Any, **_: Any) -> OpPlan | None:
    """One call on the local shards, unless a written tensor would have to move. ``call.out`` is None."""
    if call.func is aten._foreach_norm.Scalar:
        return call.as_given(_norms)
    rows = list(zip(*(arg for arg in args if isinstance(arg, list) and arg and isinstance(arg[0], Operand))))
    leaders, written = [largest(row) for row in rows], set(written_tensors(call.func, call.args, call.kwargs))
    if not any(leaders) or not all(
        _fits(row, leader, written) for row, leader in zip(rows, leaders) if leader
    ):
        return None
    layouts = {x: leader.layout for row, leader in zip(rows, leaders) if leader for x in row if x.ndim}

    def moved(x: Operand) -> Input:
        return x.shard(layouts[x]) if x in layouts else x.given

    plan = call.on(moved, None if written else [leader and leader.spec.dense for leader in leaders])
    if call.func is aten._amp_foreach_non_finite_check_and_unscale_.default:
        groups = list(dict.fromkeys(leader.group for leader in leaders if leader))
        plan.kernel = call.bound(partial(_unscale, groups))
    return plan


def _fits(row: tuple[Operand, ...], leader: Sharded, written: set[Operand]) -> bool:
    stays = (isinstance(x, Sharded) and x.layout == leader.layout for x in row if x in written)
    return all(stays) and all(x.shape == leader.shape for x in row if x.ndim)


def _norms(tensors: list[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(x, ord, dtype=dtype) for x in tensors]


def _unscale(
    groups: list[Group], shards: list[Tensor], found_infinity: Tensor, inverse_scale: Tensor
) -> None:
    aten._amp_foreach_non_finite_check_and_unscale_(shards, found_infinity, inverse_scale)
    for group in groups:
        found_infinity.copy_(all_reduce(found_infinity, group) > 0)
