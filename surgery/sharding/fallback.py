"""What stands in for a rule: gather the operands, make the call as one device would, and count it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._meta import dense_like, infer
from surgery._torch import OpOverload, named_arguments, write_count, written_tensors
from surgery._tree import map_operands, map_result, operands
from surgery.sharding.context import Context
from surgery.sharding.replica import Replica
from surgery.sharding.signature import precedence
from surgery.sharding.subclass import DistributedTensor, ShardedTensor
from surgery.sharding.tensor import full_tensor


def context_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Context:
    specs = (x.spec for x in operands(args, kwargs) if isinstance(x, DistributedTensor))
    return max(specs, key=precedence).context


def gather_function(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], valid: bool = True) -> Any:
    """An invalid call is made before it is counted, so that even ``strict`` shows torch's own error."""
    context = context_of(args, kwargs)
    if valid:
        context.record(func.__name__)
    pairs, plain_args, plain_kwargs = _gather_operands(args, kwargs)
    counts = {key: write_count(copy) for key, (_, copy) in pairs.items()}
    result = func(*plain_args, **plain_kwargs)
    statistics = {*map(id, args[1:3])} if func in (F.batch_norm, F.instance_norm) else ()
    for key, (tensor, copy) in pairs.items():
        if key in statistics:  # as torch's kernels do, since earlier calls may have saved them
            tensor.data.copy_(copy.detach())
        elif write_count(copy) != counts[key]:
            tensor.detach().copy_(copy.detach())
    if not valid:
        context.record(func.__name__)
    return result


def gather_operator(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    if op.is_view:
        return _gather_view(op, *args, **kwargs)
    pairs, plain_args, plain_kwargs = _gather_operands(args, kwargs)
    result = op(*plain_args, **plain_kwargs)
    context = context_of(args, kwargs)
    context.record(str(op))
    originals = {}
    for tensor in [*written_tensors(op, args, kwargs), *_running_statistics(op, args, kwargs)]:
        if isinstance(tensor, ShardedTensor):
            _, copy = pairs[id(tensor)]
            if copy.shape != tensor.shape:
                raise context.error(f"{op} can't resize a sharded tensor")
            tensor.local.copy_(tensor.spec.layout.take(copy))
            originals[id(copy)] = tensor
    return map_result(lambda x: originals.get(id(x), x), result)


def _gather_operands(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[int, tuple[Tensor, Tensor]], tuple[Any, ...], dict[str, Any]]:
    """Each distributed operand and its full tensor, by the operand's id; then the arguments with those."""
    distributed = {id(x): x for x in operands(args, kwargs) if isinstance(x, DistributedTensor)}
    pairs: dict[int, tuple[Tensor, Tensor]] = {key: (x, full_tensor(x)) for key, x in distributed.items()}
    return pairs, *map_operands(lambda x: pairs[id(x)][1] if id(x) in pairs else x, args, kwargs)


def _running_statistics(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The schemas of batch norm's operators don't say that these are written to."""
    arguments = named_arguments(op, args, kwargs)
    is_updating = arguments.get("training", "momentum" in arguments)
    return [arguments[name] for name in ("running_mean", "running_var") if is_updating and name in arguments]


def _gather_view(op: OpOverload, base: ShardedTensor, /, *args: Any, **kwargs: Any) -> Any:
    if op is torch.ops.aten.as_strided.default and (
        base.storage_offset() or base.stride() != dense_like(base).stride()
    ):
        raise base.context.error("as_strided reaches outside this view of a sharded tensor: clone() it first")
    base.context.record(str(op))
    replica = Replica(base, full_tensor(base))
    return replica.view(op(replica.copy, *args, **kwargs), infer(op, (base, *args), kwargs))
