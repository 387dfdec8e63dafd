"""Weights that are fully sharded, as in FSDP: stored in shards and gathered for each use.

Such a weight stays sharded for whatever involves only its like, as an optimizer's step does.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surgery._torch import OpOverload, backward_id, base_of, write_count
from surgery._torch.compiler import is_tracing, unnoticed_write
from surgery._tree import map_operands, operands
from surgery.comm.group import Role
from surgery.sharding.plan import RULES
from surgery.sharding.subclass import ShardedTensor
from surgery.sharding.tensor import full_tensor


def is_fully_sharded(value: Any) -> bool:
    return isinstance(value, ShardedTensor) and value.group.role is Role.WEIGHTS


def needs_gathered_weights(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call has a fully sharded operand, and one of another kind that is more than a number."""
    tensors = list(operands(args, kwargs))
    return any(map(is_fully_sharded, tensors)) and any(t.ndim and not is_fully_sharded(t) for t in tensors)


def call_with_gathered_weights(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Gather the weights and call. Where that is safe, the copies are freed until the backward pass."""
    weights = {
        id(t): t for t in operands(args, kwargs) if isinstance(t, ShardedTensor) and is_fully_sharded(t)
    }
    copies = {key: full_tensor(weight) for key, weight in weights.items()}
    args, kwargs = map_operands(lambda tensor: copies.get(id(tensor), tensor), args, kwargs)
    result = func(*args, **kwargs)
    # These functions return no views of their operands. What a checkpoint recomputes is needed at once.
    has_rule = func in RULES and not isinstance(func, OpOverload)
    if has_rule and isinstance(result, Tensor) and result.grad_fn and backward_id() == -1:
        for key, copy in copies.items():
            if is_tracing():
                base_of(result).grad_fn.register_prehook(partial(_gather_again, weights[key], copy))
                continue
            storage, weight = copy.untyped_storage(), weights[key]
            geometry = copy.storage_offset(), copy.shape, copy.stride()
            refill = partial(
                _refill, weight, write_count(weight), weakref.ref(storage), storage.nbytes(), geometry
            )
            base_of(result).grad_fn.register_prehook(refill)  # a write would drop a view's node
            storage.resize_(0)
    return result


def _gather_again(weight: ShardedTensor, copy: Tensor, _: Any) -> None:
    """In a graph. The backward pass then reads nothing of the first copy, and the compiler frees it."""
    with torch.no_grad():
        unnoticed_write(copy, full_tensor(weight))


def _refill(weight: ShardedTensor, writes: int | None, saved: Any, size: int, geometry: Any, _: Any) -> None:
    if write_count(weight) != writes:
        raise weight.context.error("a weight that the backward pass needs has been modified in place")
    with torch.no_grad():
        values = full_tensor(weight)  # all ranks take part, whether or not they saved the copy
        if (storage := saved()) is not None:
            storage.resize_(size)
            values.new_empty(0).set_(storage, *geometry).copy_(values)
