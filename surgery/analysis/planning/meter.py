"""Running a model's operations on shapes, and counting their arithmetic and memory."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surgery._meta import Geometry, infer
from surgery._torch import (
    OpOverload,
    TorchDispatchMode,
    decompose,
    is_composite,
    returns_an_argument,
    running_node_number,
    storage_id,
    written_tensors,
)
from surgery._torch.exporting import FUNCTIONAL_COLLECTIVES
from surgery._torch.modes import has_cpu_kernel
from surgery._tree import map_operands, map_result, operands
from surgery.analysis.planning.kernels import as_allocated, expert_flops, flops, workspace
from surgery.analysis.planning.memory import Ledger, is_small

aten = torch.ops.aten

_PLAIN = frozenset({Tensor, nn.Parameter})
_UNDECLARED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}
_DIRECT_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
_VALUE_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Meter(TorchDispatchMode):
    """Gives fake results, from the meta kernels. Only small results of real operands are computed.

    Tensor subclasses go first, so it sees what one rank does with its local shards.
    """

    def __init__(self, ledger: Ledger, counts: Counter[str], is_training: bool = False) -> None:
        super().__init__()
        self.ledger, self.counts, self.is_training = ledger, counts, is_training
        #: The ids of storages. Each leaves the set when an operation first takes it.
        self.unread: set[int] = set()
        #: The numbers of the autograd nodes that have computed with a tensor subclass.
        self.sharded_nodes: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _PLAIN.issuperset(types):
            if (node := running_node_number()) >= 0:
                self.sharded_nodes.add(node)
            return NotImplemented
        kwargs = kwargs or {}
        if self.unread:
            self.unread.difference_update(map(storage_id, operands(args, kwargs)))
        if not self.ledger.original_weights.isdisjoint(map(id, args)):
            raise RuntimeError("it reaches the original model, as through a global, and not only its copy")
        if self.is_training and torch.is_grad_enabled() and func is not aten.detach.default:
            self._refuse_outside_gradients(operands(args, kwargs))
        if is_composite(func) and not has_cpu_kernel(func):
            with self:
                return decompose(func, args, kwargs)
        if func is aten.lift_fresh.default and args[0].is_cpu:  # from torch.tensor
            return self.ledger.admit(args[0].clone())
        if _touches_no_values(func):
            return func(*args, **kwargs)
        tensors = list(operands(args, kwargs))
        device = kwargs.get("device")
        if device.type == "meta" if device else any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        if func.namespace == "c10d":
            raise RuntimeError("it communicates over a process group of its own")
        if func.namespace == FUNCTIONAL_COLLECTIVES:
            is_wait = func.overloadpacket.__name__ == "wait_tensor"
            return args[0] if is_wait else map_result(self.ledger.fake, infer(func, args, kwargs))
        result = self._run(func, args, kwargs, tensors)
        self.counts["flops"] += flops(func, args, kwargs, result) + expert_flops(func, args)
        self.ledger.note_peak(workspace(func, args, result))
        return result

    def _refuse_outside_gradients(self, tensors: Iterable[Tensor]) -> None:
        """The backward pass would leave fake gradients on the user's own tensors."""
        if any(x.requires_grad and not x.is_meta and self.ledger.is_outside(x) for x in tensors):
            raise RuntimeError(
                "it uses a tensor that requires a gradient and is kept outside the model and its inputs, "
                "such as a weight of the loss or of a teacher: freeze that, or make it a part of the model"
            )

    def _run(self, op: OpOverload, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        like, written = infer(op, args, kwargs), written_tensors(op, args, kwargs)
        if not any(map(self.ledger.is_fake, tensors)) and all(map(is_small, operands((like,), {}))):
            for tensor in written:
                self.ledger.writable(tensor)
            return map_result(self.ledger.admit, op(*args, **kwargs))

        if like is None and not _VALUE_TAGS.isdisjoint(op.tags):
            raise self.ledger.lacking(tensors, op)
        if like is None:  # it has no result, or else this raises with the cause
            meta_args, meta_kwargs = map_operands(lambda tensor: Geometry.of(tensor).on_meta(), args, kwargs)
            op(*meta_args, **meta_kwargs)
        for tensor in written:
            self.ledger.forget(tensor)
        if not returns_an_argument(op):
            return map_result(self.ledger.fake, as_allocated(op, args, like) if self.is_training else like)
        if isinstance(like, Tensor) and like.shape != written[0].shape:
            raise RuntimeError(f"{op} resizes its output")
        return written[0] if isinstance(like, Tensor) else tuple(written)


class ReadGuard(TorchFunctionMode):
    """Refuses the ways to a fake tensor's values that pass by dispatch, and would find zeros.

    Under it torch's transformer layers leave their fused paths, whose arithmetic could not be counted.
    """

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DIRECT_READS and type(args[0]) in _PLAIN and self.ledger.is_fake(args[0]):
            raise self.ledger.lacking(args[:1], func.__name__)
        if func is Tensor.__deepcopy__:  # it would copy the storage itself
            return args[0].clone()
        return func(*args, **(kwargs or {}))


@cache
def _touches_no_values(op: OpOverload) -> bool:
    is_view = op.is_view or op.overloadpacket in _UNDECLARED_VIEWS or torch.Tag.inplace_view in op.tags
    return is_view or op.namespace == "profiler"
