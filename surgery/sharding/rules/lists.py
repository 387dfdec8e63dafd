"""The operators on lists of tensors that optimizers use."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from surgery._meta import dense_like
from surgery._torch import OpOverload, named_arguments, written_tensors
from surgery.sharding.pieces import largest
from surgery.sharding.tensor import ShardedTensor, piece, reduced, wrap

aten = torch.ops.aten

_PREFIXES = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")
_NOT_POINTWISE = ("_foreach_max", "_foreach_powsum", "_foreach_mm")


@cache
def takes_lists(op: OpOverload) -> bool:
    name = op.__name__.split(".")[0]
    return name.startswith(_PREFIXES) and name not in _NOT_POINTWISE


def on_lists(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One call on the pieces. ``NotImplemented`` if a tensor that is written to would have to move."""
    if op is aten._foreach_norm.Scalar:
        order, dtype = (named_arguments(op, args, kwargs)[name] for name in ("ord", "dtype"))
        return [torch.linalg.vector_norm(x, order, dtype=dtype) for x in args[0]]
    lists = {
        i: arg for i, arg in enumerate(args) if isinstance(arg, list) and arg and isinstance(arg[0], Tensor)
    }
    rows = list(zip(*lists.values()))
    leaders = [largest(row) for row in rows]
    written = set(map(id, written_tensors(op, args, kwargs)))
    if all(leader is None for leader in leaders) or not all(map(_fits, rows, leaders, [written] * len(rows))):
        return NotImplemented

    def pieces(tensors: list[Tensor]) -> list[Tensor]:
        return [
            x if leader is None or not x.ndim else piece(x, leader.cut) for x, leader in zip(tensors, leaders)
        ]

    results = op(*(pieces(arg) if i in lists else arg for i, arg in enumerate(args)), **kwargs)
    if op is aten._amp_foreach_non_finite_check_and_unscale_.default:
        for group in dict.fromkeys(leader.cut.group for leader in leaders if leader is not None):
            args[1].copy_(reduced(args[1], group) > 0)  # whether any rank found an infinity
    if results is None:
        return None
    return [
        x if to is None else wrap(x, to.cut, dense_like(to), to.context) for x, to in zip(results, leaders)
    ]


def _fits(row: tuple[Tensor, ...], leader: ShardedTensor | None, written: set[int]) -> bool:
    if leader is None:
        return True
    stays = (isinstance(x, ShardedTensor) and x.cut == leader.cut for x in row if id(x) in written)
    return all(stays) and all(x.shape == leader.shape for x in row if x.ndim)
