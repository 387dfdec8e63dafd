"""Turning a plan into a function that only moves the operands, calls the kernel and wraps the result."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from surgery._torch.compiler import forbids_graph_breaks, is_tracing
from surgery.comm.group import Role
from surgery.local.lazy import Reader
from surgery.local.sweep import Sweep
from surgery.sharding.context import Context
from surgery.sharding.layout import Partial
from surgery.sharding.memory import LazyShard, Memory
from surgery.sharding.plan import (
    Fixed,
    HeldPlan,
    Input,
    LazyViewPlan,
    Move,
    Operand,
    OpPlan,
    ReplicaPlan,
    Sharded,
    substituted,
    with_rules,
)
from surgery.sharding.replica import Replica
from surgery.sharding.spec import Spec
from surgery.sharding.subclass import ShardedTensor, attach, new_tensor
from surgery.sharding.tensor import (
    all_reduced,
    from_shard,
    full_tensor,
    in_order,
    local_shard,
    pending_sum,
    replicated,
    rerouted,
)

# A longer sweep is run, since each of its steps is repeated for every result that is read.
_MOST_STEPS = 8

#: Takes a call's operands, and then its arguments, which most have no use for.
Runner = Callable[..., Any]
#: Makes a result from what the kernel gave, and the operands.
_Finisher = Callable[[Any, Sequence[Any]], Any]


def runner_for(
    plan: OpPlan | LazyViewPlan | ReplicaPlan, context: Context, *, nested: bool, differentiable: bool
) -> Runner:
    """The function that carries out ``plan``.

    Args:
        nested: Whether the kernel's torch functions are to meet the rules, for shards that are sharded again.
        differentiable: Whether autograd is to record the plan's steps.
    """
    builder = _Builder(context, nested, differentiable)
    if isinstance(plan, LazyViewPlan):
        return partial(_lazy_view, plan.base.index, plan.view, plan.output)
    if isinstance(plan, ReplicaPlan):
        copy = builder.runner(OpPlan(lambda copy: copy, [plan.copy]))
        return partial(_replica_view, plan.base.index, copy, plan.view, plan.like, plan.derived)
    if isinstance(plan, HeldPlan) and plan.swept_dims is not None:
        others = builder.runner(OpPlan(lambda *others: others, plan.inputs[1:]))
        return partial(_swept, plan, plan.inputs[0].source.index, others)  # type: ignore[union-attr]
    return builder.runner(plan, may_pend=not is_tracing())


class _Builder:
    def __init__(self, context: Context, nested: bool, differentiable: bool) -> None:
        self.context, self.nested, self.differentiable = context, nested, differentiable

    def runner(self, plan: OpPlan, may_pend: bool = False, finish: Any = None) -> Runner:
        kernel = partial(with_rules, plan.kernel) if self.nested else plan.kernel
        finish = finish or self._finisher(plan, plan.output, may_pend)
        steps = [self._step(item) for item in plan.inputs]
        if any(index is None for index, _ in steps):
            return lambda operands, *_: finish(
                kernel(*[get(operands if at is None else operands[at]) for at, get in steps]), operands
            )
        if len(steps) == 1:
            ((at, get),) = steps
            return lambda operands, *_: finish(kernel(get(operands[at])), operands)
        if len(steps) == 2:
            (a, get_a), (b, get_b) = steps
            return lambda operands, *_: finish(kernel(get_a(operands[a]), get_b(operands[b])), operands)
        return lambda operands, *_: finish(kernel(*[get(operands[at]) for at, get in steps]), operands)

    def _step(self, item: Input | None) -> tuple[Any, Callable[[Any], Any]]:
        """An operand's index and what to apply to it. Or None, and what to apply to all the operands."""
        if item is None:
            return 0, _nothing
        source, convert = item.source, self._conversion(item)
        if isinstance(source, Fixed):
            return 0, lambda _: source.value
        if not isinstance(source, OpPlan):
            return source.index, convert  # type: ignore[attr-defined]
        spec = source.output
        if item.move is Move.SHARD and not self.differentiable and item.target == spec.placement:
            # The shard goes from one kernel to the next without being wrapped.
            finish = (
                (lambda local, _: local) if source.base else partial(_ordered, spec.local_stride, spec.order)
            )
            return None, self.runner(source, finish=finish)
        run = self.runner(source)
        return None, lambda operands: convert(run(operands))

    def _conversion(self, item: Input) -> Callable[[Any], Any]:
        source, move, target = item
        untracked = isinstance(source, Operand) and not source.tracked
        if move is Move.SHARD:
            if untracked and isinstance(source, Sharded) and source.layout == target:
                return attrgetter("local")
            is_plain = untracked and _is_plain_for(source, target.group)
            return target.taker() if is_plain else partial(local_shard, layout=target)
        if move is Move.REPLICATE:
            is_plain = untracked and _is_plain_for(source, target)
            return _same if is_plain else partial(replicated, group=target, context=self.context)
        if move is Move.FETCH:
            return partial(rerouted, route=target)
        if move is Move.PARTS:
            return attrgetter("parts")
        if move is Move.HELD:
            return lambda x: x.parts[0]
        return full_tensor if move is Move.GATHER else _same

    def _finisher(self, plan: OpPlan, output: Any, may_pend: bool) -> _Finisher:
        if output is None:
            return lambda result, _: result
        if isinstance(output, Operand):
            written = output.index
            return lambda _, operands: operands[written]
        if isinstance(output, (list, tuple)):
            kind, each = type(output), [self._finisher(plan, item, False) for item in output]
            return lambda results, operands: kind([finish(x, operands) for finish, x in zip(each, results)])
        if isinstance(output.placement, Partial):
            group, inner = output.placement.group, output.agreed_inner()
            if may_pend and group.role is Role.FEATURES and group.size > 1:
                return lambda term, _: pending_sum(term, output)
            return lambda term, _: all_reduced(term, group, inner, consume=True)
        if isinstance(plan, HeldPlan):
            return lambda local, _: _held(output, (local,), local.dtype)
        if output.lazy is not None:
            sources = [item.source.index for item in plan.inputs if item]  # type: ignore[attr-defined]
            return partial(_lazy, output, output.lazy.writer(output.order), sources)
        if plan.base is not None:
            base = plan.base.index
            return lambda local, operands: attach(local, output, operands[base].memory)
        if self.differentiable or output.geometry.dtype.is_complex:
            return lambda local, _: from_shard(local, output)
        return _new_shard(output)


def _new_shard(spec: Spec) -> _Finisher:
    """``from_shard``, with a short way for a kernel that gave just what was planned."""
    shape, stride, dtype, is_contiguous = (
        spec.local_shape,
        spec.local_stride,
        spec.geometry.dtype,
        spec.is_contiguous,
    )

    def finish(local: Tensor, _: Any) -> Tensor:
        is_ordered = local.is_contiguous() if is_contiguous else local.stride() == stride
        if is_ordered and local.shape == shape:
            return attach(local, spec if local.dtype is dtype else spec.to(local.dtype, spec.device))
        return from_shard(local, spec)

    return finish


def _ordered(stride: tuple[int, ...], order: tuple[int, ...], local: Tensor, _: Any) -> Tensor:
    return local if local.stride() == stride else in_order(local, order)


def _is_plain_for(source: Any, group: Any) -> bool:
    """Whether the rules for ``group`` take it for a plain tensor, whatever its local shard is."""
    if isinstance(source, Sharded):
        return not source.group.level and group.encloses(source.group)
    return source.spec is None


def _same(value: Any) -> Any:
    return value


def _nothing(_: Any) -> None:
    return None


def _lazy(spec: Spec, write: Reader, sources: list[int], parts: Sequence[Tensor], operands: Any) -> Tensor:
    """A write to a source writes the result out. A part that would keep a larger tensor alive is copied."""
    memories: list[Memory] = []
    for x in map(operands.__getitem__, sources):
        memories += _memories_of(x)
    if any(memory.borrowed for memory in memories):
        parts = [part.clone() for part in parts]
    else:
        parts = [
            part if 2 * part.nbytes > part.untyped_storage().nbytes() else part.clone() for part in parts
        ]
    if parts[0].dtype is not spec.geometry.dtype:
        spec = spec.to(parts[0].dtype, spec.device)
    tensor = new_tensor(ShardedTensor, spec)
    tensor.lazy_shard = LazyShard(parts, [tensor.memory, *memories], write)
    return tensor


def _memories_of(x: ShardedTensor) -> Sequence[Memory]:
    """Those that its parts may lie in."""
    return tuple(dict.fromkeys((x.memory, *x.lazy_shard.sources))) if x.lazy_shard else (x.memory,)


def _held(spec: Spec, parts: Sequence[Tensor] | Sweep, dtype: torch.dtype, *sources: Memory) -> Tensor:
    """It owns its part, which so may be written to, and need not be copied if it is in order."""
    tensor = new_tensor(ShardedTensor, spec if dtype is spec.geometry.dtype else spec.to(dtype, spec.device))
    tensor.lazy_shard = LazyShard(parts, sources, lambda parts: in_order(parts[0], spec.order))
    return tensor


def _swept(plan: Any, index: int, others: Runner, operands: Any, *_: Any) -> Tensor:
    """The other operands are small, and are copied because a write to a plain tensor is not seen."""
    x, kernel = operands[index], plan.kernel
    rest = substituted(others(operands), Tensor.clone, Tensor)
    sweep = x.lazy_shard and x.lazy_shard.given
    if not isinstance(sweep, Sweep) or len(sweep.steps) >= _MOST_STEPS:
        sweep = Sweep(x.parts[0], (), plan.swept_dims)
    sweep = sweep.then(lambda block: kernel(block, *rest), plan.swept_dims)
    return _held(plan.output, sweep, x.dtype, *_memories_of(x))


def _lazy_view(index: int, view: Callable[[Tensor], Tensor], spec: Spec, operands: Any, *_: Any) -> Tensor:
    base = operands[index]
    tensor, parts = new_tensor(ShardedTensor, spec, base.memory), list(map(view, base.parts))
    tensor.lazy_shard = LazyShard(parts, _memories_of(base), lambda _: view(base.local))
    return tensor


def _replica_view(
    index: int, copy: Runner, view: Callable[[Tensor], Any], like: Any, derived: bool, operands: Any, *_: Any
) -> Any:
    base, copied = operands[index], copy(operands)
    if is_tracing() and forbids_graph_breaks() and type(copied) is ShardedTensor and not base.memory.frozen:
        base.memory.is_copied = copied.memory.is_copied = True
        return view(copied)
    return Replica(base, copied, derived=derived).view(view(copied), like)
