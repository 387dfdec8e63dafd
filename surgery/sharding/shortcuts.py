"""Planning a torch function as the operators that it consists of, where autograd has nothing to record.

The way through torch's dispatcher and back into Python costs several times what a planned operator does.
Which operators these functions call follows from the signature, so a run on meta tensors tells.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._meta import Geometry, dense_like
from surgery._torch import (
    PARAMETER_FLAG,
    OpOverload,
    TorchDispatchMode,
    decompose,
    is_composite,
    storage_id,
    without_dispatch_modes,
    written_tensors,
)
from surgery._tree import operands as tensors_in
from surgery.comm.group import Role
from surgery.sharding.execution import Runner, runner_for
from surgery.sharding.operators import operator_plan
from surgery.sharding.plan import (
    Call,
    Fixed,
    Input,
    LazyViewPlan,
    Move,
    Operand,
    OpPlan,
    Scalar,
    Source,
    spellings,
    substituted,
)
from surgery.sharding.spec import Spec
from surgery.sharding.subclass import ShardedTensor, new_tensor

_META = torch.device("meta")


#: Autocast may cast the operands of these.
AUTOCAST = spellings("cat concat stack mean sum amax softmax matmul bmm") | {F.normalize, F.softmax}
FUNCTIONS = AUTOCAST | spellings(
    "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose permute movedim t expand "
    "expand_as narrow select chunk split split_with_sizes unbind __getitem__ __setitem__ "
    "contiguous clone to type_as float half bfloat16 double repeat empty_like zeros_like"
)


class _Value(NamedTuple):
    """Stands for the call's operand or the operators' result with that number."""

    number: int


class _Step(NamedTuple):
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Recorder(TorchDispatchMode):
    """Notes the operators that are called on some meta tensors, and on what follows from them."""

    def __init__(self, values: list[Tensor], device: torch.device) -> None:
        super().__init__()
        self.values, self.device = values, device
        self.steps: list[_Step] = []
        self.last_results: list[Tensor] = []
        self.written: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_composite(func):
            with self:
                return decompose(func, args, kwargs)
        numbers = {id(value): number for number, value in enumerate(self.values)}
        tree = substituted((args, kwargs), lambda _: self.device, torch.device)
        self.steps.append(_Step(func, *substituted(tree, lambda x: _Value(numbers[id(x)]), Tensor)))
        result = func(*args, **kwargs)
        self.last_results = list(tensors_in((result,), {}))
        self.values += self.last_results
        self.written += written_tensors(func, args, kwargs)
        return result


def shortcut(call: Call, tensors: list[Tensor]) -> Runner | None:
    """None if the function does nothing, or anything that its signature does not tell."""
    device, arguments = call.leader.device, [*call.args, *call.kwargs.values()]
    devices = [
        *(x.device for x in call.tensors),
        *(x for x in arguments if isinstance(x, (torch.device, str))),
    ]
    if any(other != device for other in devices):
        return None
    with without_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
        recorder = _Recorder([x.geometry.on_meta() for x in call.tensors], device)
        args, kwargs = substituted((call.args, call.kwargs), lambda x: recorder.values[x.index], Operand)
        args, kwargs = substituted((args, kwargs), lambda _: _META, torch.device)
        try:
            with recorder:
                out = call.func(*args, **kwargs)
        except Exception:  # it needs values, or uses a tensor from elsewhere
            return None
    results, writes = list(tensors_in((out,), {})), bool(recorder.written)
    if not recorder.steps or (not writes and list(map(id, results)) != list(map(id, recorder.last_results))):
        return None
    base, aliased = call.tensors[0], recorder.written or results
    is_aliasing = any(storage_id(x) == storage_id(recorder.values[0]) for x in aliased)
    if is_aliasing and (
        torch.is_grad_enabled() or base is not call.leader or call.leader.group.role is Role.STAGE
    ):
        return None
    if (plan := _composed(call, recorder.steps, tensors, is_aliasing)) is None:
        return None
    if isinstance(plan, OpPlan) and isinstance(plan.output, list):
        plan.output = tuple(plan.output)
    nested = is_aliasing and not writes and call.leader.group.level > 0
    run = runner_for(plan, call.context, nested=nested, differentiable=False)
    return partial(_writing if writes else _viewing, call.func, run) if is_aliasing else run


def _composed(call: Call, steps: Sequence[_Step], tensors: list[Tensor], is_aliasing: bool) -> Any:
    """The last operator's plan, with the others' as its sources. None if data moves between the steps."""
    values, sources = list(tensors), list[Source | None](call.tensors)

    def value_of(value: _Value) -> Tensor:
        return values[value.number]

    for step in steps:
        used: list[_Value] = []
        substituted((step.args, step.kwargs), used.append, _Value)
        own, plan = operator_plan(step.op, *substituted((step.args, step.kwargs), value_of, _Value))
        if own is None or not isinstance(plan, (OpPlan, LazyViewPlan)):
            return None
        if (
            len(steps) == 1
            and len(own.operands) == len(tensors)
            and used == list(map(_Value, range(len(tensors))))
        ):
            return plan
        if not isinstance(plan, OpPlan):
            return None
        numbers = {operand: value.number for operand, value in zip(own.tensors, used)}
        inputs = [_from_sources(item, numbers, sources) for item in plan.inputs]
        if None in inputs or not all(map(_is_simple, outputs := _listed(plan.output))):
            return None
        if isinstance(plan.output, Operand):
            return replace(plan, inputs=inputs, output=None) if step is steps[-1] else None
        plan = replace(plan, inputs=inputs, base=call.leader if plan.base and is_aliasing else plan.base)
        values += [new_tensor(ShardedTensor, spec) for spec in outputs]
        sources += [plan] if isinstance(plan.output, Spec) else [None] * len(plan.output)
    if plan.base and not is_aliasing:  # a view of a temporary is a new tensor
        is_dense = all(
            spec.geometry == Geometry.of(dense_like(spec.geometry)) for spec in _listed(plan.output)
        )
        return replace(plan, base=None) if is_dense else None
    return plan


def _listed(output: Any) -> list[Any]:
    return list(output) if isinstance(output, (list, tuple)) else [output]


def _is_simple(output: Any) -> bool:
    return isinstance(output, Operand) or (
        isinstance(output, Spec) and output.is_sharded and output.lazy is None
    )


def _from_sources(
    item: Input | None, numbers: dict[Operand, int], sources: list[Source | None]
) -> Input | None:
    """An operator's input in terms of the whole call, or None if it can't be. A result serves only once."""
    if item is not None and isinstance(item.source, Scalar):
        return Fixed(float(item.source)).given
    if (
        item is None
        or not isinstance(item.source, Operand)
        or (source := sources[numbers[item.source]]) is None
    ):
        return None
    if isinstance(source, OpPlan):
        if item.move is not Move.SHARD or item.target != source.output.layout:
            return None
        sources[numbers[item.source]] = None
    return item._replace(source=source)


def _is_untracked(base: ShardedTensor) -> bool:
    """Autograd does not learn of what a shortcut does. It must for a weight, and in a training call."""
    if (scope := base.memory.scope) is not None and scope.with_autograd:
        return False
    is_same_kind = base.is_inference() == torch.is_inference_mode_enabled()
    return is_same_kind and not base.requires_grad and PARAMETER_FLAG not in vars(base)


def _viewing(func: Any, run: Runner, operands: list[Any], args: Any, kwargs: Any) -> Any:
    if not _is_untracked(base := operands[0]):
        return func(*args, **kwargs)
    result = run(operands)
    if not base.is_inference():
        base.memory.add_aliases(base, result if type(result) is tuple else (result,))
    return result


def _writing(func: Any, run: Runner, operands: list[Any], args: Any, kwargs: Any) -> None:
    if not _is_untracked(base := operands[0]):
        func(*args, **kwargs)
        return
    base.memory.prepare_write()
    run(operands)
    base.memory.writes += 1
    torch.autograd.graph.increment_version(base)
