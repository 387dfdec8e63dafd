"""Weights that are fully sharded, as in FSDP: stored in shards and gathered where they are used.

Such a weight stays sharded for whatever involves only its like, as an optimizer's step does.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from surgery._meta import infer
from surgery._torch import OpOverload, backward_id, base_of, without_torch_function, write_count
from surgery._torch.bulk import modules_in, parameters_of
from surgery._torch.compiler import is_tracing, unnoticed_write
from surgery._tree import find, map_operands, operands
from surgery.comm.functional import is_in_graph
from surgery.comm.group import Role
from surgery.comm.lockstep import meet
from surgery.comm.redistribute import tracks_grad
from surgery.sharding.blocks import Gathers
from surgery.sharding.execution import Runner
from surgery.sharding.foreign import writes_first_argument
from surgery.sharding.gradients.origins import begin_backward, origin_of
from surgery.sharding.plan import RULES, with_rules
from surgery.sharding.region import active_group
from surgery.sharding.subclass import ShardedTensor
from surgery.sharding.tensor import from_shard, full_tensor, local_shard, replica_mean

#: The name of the region in which they are used.
WEIGHTS = "weights"

_TRANSPOSES = frozenset(getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH"))
_ABOUT_THE_TENSOR = "__get__", "__set__", "__delete__", "register_", "retain_grad"


def is_fully_sharded(value: Any) -> bool:
    return isinstance(value, ShardedTensor) and value.group.role is Role.WEIGHTS


def needs_gathered_weights(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call has a fully sharded operand, and one of another kind that is more than a number."""
    tensors = list(operands(args, kwargs))
    return any(map(is_fully_sharded, tensors)) and any(t.ndim and not is_fully_sharded(t) for t in tensors)


def may_write_fully_sharded(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Torch's functions on lists of weights have names that start with one underscore."""
    if args and isinstance(args[0], list) and getattr(func, "__name__", "").startswith("_"):
        return True
    return is_fully_sharded(kwargs.get("out")) or (
        writes_first_argument(func) and is_fully_sharded(next(operands(args, kwargs)))
    )


def is_shared_by_replicas(value: Any) -> bool:
    return is_fully_sharded(value) and value.group.replicas is not None


def for_replicas(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], on_shards: Runner) -> Runner:
    """For an operation on a weight that is shared by replicas, and on nothing that is more than a number.

    Each replica may have another number, make another operation, or give the result another gradient. So the
    weight is gathered, except outside the model and outside autograd, where an optimizer works.
    """
    name = getattr(func, "__name__", "")
    if may_write_fully_sharded(func, args, kwargs) or (
        name.startswith(_ABOUT_THE_TENSOR) and func not in _TRANSPOSES
    ):
        return on_shards
    result = infer(func, args, kwargs)
    if result is not None and not any(True for _ in find(Tensor, result)):  # a question about the tensor
        return on_shards
    reads_values = not (name == "detach" or name.startswith("new_") or name.endswith("_like"))
    is_tracked = reads_values and result is not None and tracks_grad(*operands(args, kwargs))

    def run(tensors: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_in_model = active_group(WEIGHTS) is not None and (backward_id() == -1 or torch.is_grad_enabled())
        if is_tracked or is_in_model:
            return with_rules(call_with_gathered_weights, func, args, kwargs)
        return on_shards(tensors, args, kwargs)

    return run


def call_with_gathered_weights(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, is_new: bool = False
) -> Any:
    """Gather the weights and call. If the result ``is_new``, the copies are freed until the backward pass."""
    weights = {
        id(t): t for t in operands(args, kwargs) if isinstance(t, ShardedTensor) and is_fully_sharded(t)
    }
    # A function with a rule returns no view. What a checkpoint recomputes is needed at once.
    is_new = is_new or (func in RULES and not isinstance(func, OpOverload))
    copies = {key: _copy_of(weight, shared=not is_new) for key, weight in weights.items()}
    args, kwargs = map_operands(lambda tensor: copies.get(id(tensor), tensor), args, kwargs)
    result = func(*args, **kwargs)
    if is_new and isinstance(result, Tensor) and result.grad_fn and backward_id() == -1:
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


def in_step(weight: ShardedTensor) -> ShardedTensor:
    """Before a gather that is not on the agenda, make sure that all replicas are about to make it."""
    if (replicas := weight.group.replicas) is not None and not is_in_graph():
        context = weight.context
        known = list(map(id, parameters_of(modules_in([context.model] if context.model is not None else []))))
        name = f"parameter {known.index(id(weight))}" if id(weight) in known else "a weight"
        meet(
            replicas.ranks, f"gathering {name}, of shape {tuple(weight.shape)}, in {context.running_module()}"
        )
    return weight


def _gathers_with(weight: ShardedTensor) -> Gathers | None:
    """Those of the running pass, once they hold the block of ``weight``."""
    blocks = weight.spec.context.blocks
    gathers: Gathers | None = None if blocks is None or is_in_graph() else blocks.running
    return gathers if gathers is not None and gathers.fetch(weight) else None


def _copy_of(weight: ShardedTensor, shared: bool) -> Tensor:
    if (gathers := _gathers_with(weight)) is None:
        return full_tensor(in_step(weight))
    with without_torch_function():
        if shared and id(weight) in gathers.kept:
            copy, _ = gathers.kept[id(weight)]
        else:
            with torch.no_grad():
                like = weight.spec.dense.geometry
                copy = gathers.unpack(weight, weight.local.new_empty_strided(like.shape, like.stride))
            if shared:
                gathers.kept[id(weight)] = copy, write_count(copy)
        return _Whole.apply(weight, [copy], gathers.places[id(weight)]) if tracks_grad(weight) else copy


def _gather_again(weight: ShardedTensor, copy: Tensor, _: Any) -> None:
    """In a graph. The backward pass then reads nothing of the first copy, and the compiler frees it."""
    with torch.no_grad():
        unnoticed_write(copy, full_tensor(weight))


def _refill(weight: ShardedTensor, writes: int | None, saved: Any, size: int, geometry: Any, _: Any) -> None:
    """All ranks take part, whether or not they saved the copy."""
    begin_backward(weight.context.model)  # this may be its first node
    with torch.no_grad(), without_torch_function():
        if write_count(weight) != writes:
            raise weight.context.error("a weight that the backward pass needs has been modified in place")
        values = None if (gathers := _gathers_with(weight)) else full_tensor(in_step(weight))
        if (storage := saved()) is not None:
            storage.resize_(size)
            target = weight.local.new_empty(0).set_(storage, *geometry)
            gathers.unpack(weight, target) if gathers else target.copy_(cast(Tensor, values))


class _Whole(torch.autograd.Function):
    """Links a copy that is whole already to its weight. It comes in a list, so that it is no input."""

    @staticmethod
    def forward(ctx: Any, weight: ShardedTensor, copy: list[Tensor], place: tuple[int, int]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.origin, ctx.spec, ctx.gathered_from = origin_of(weight), weight.spec.dense, weight.group.ranks
        ctx.place = place
        return copy[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        layout, shard = ctx.spec.layout, None
        later = ctx.origin and ctx.origin.collector(layout.group)
        if grad is not None and later and later.expects(ctx.origin.weight):
            later.add(ctx.origin.weight, grad, 1)
        elif grad is not None:
            grad = replica_mean(grad, layout.group, "weight {1} of block {0}".format(*ctx.place))
            local = full_tensor(local_shard(grad, layout)).clone()  # a view would keep the whole gradient
            shard = from_shard(local, ctx.spec)
        return shard, None, None
