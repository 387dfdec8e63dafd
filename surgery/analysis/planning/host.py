"""Counting the calls that a rank's host makes, which take as long however small the shards are."""

import inspect
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from surgery._torch import TorchDispatchMode, innermost_dispatch_mode, opened
from surgery._tree import find
from surgery.pipeline.leaves import edges_below
from surgery.sharding.subclass import DistributedTensor

# Python modules by the start of their names. These only hand a call on,
_GO_BETWEENS = ("torch.", "surgery._torch.")
# and these, though in torch or in this package, hold or run models.
_MODELS = ("torch.nn.modules.", "torch.fx.", "torch.optim.", "surgery.demo")
_BACKWARD = {func: opened(func) for func in (Tensor.backward, torch.autograd.backward)}


class CallCounter(TorchFunctionMode):
    """Counts ``torch_calls``, the model's own calls that give or write a tensor, and ``sharded_calls``.

    What the passes call is left out, and so is a dry run, which has a dispatch mode inside the ``meter``.
    So the counts are the same whether or not the passes have cached their work.
    """

    def __init__(self, meter: TorchDispatchMode, counts: Counter[str]) -> None:
        super().__init__()
        self.meter, self.counts = meter, counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        computes = isinstance(first, Tensor) or func is Tensor.__setitem__
        if computes and innermost_dispatch_mode() is self.meter and _is_from_model(inspect.currentframe()):
            self.counts["torch_calls"] += 1
            self.counts["sharded_calls"] += any(issubclass(cls, DistributedTensor) for cls in types)
        return result


class StepCounter(CallCounter):
    """Also counts a call for each autograd node, and stays on for what the backward pass recomputes.

    Args:
        at_backward: Called as each backward pass begins.
    """

    def __init__(
        self, meter: TorchDispatchMode, counts: Counter[str], at_backward: Callable[[], None]
    ) -> None:
        super().__init__(meter, counts)
        self._at_backward = at_backward

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _BACKWARD:
            return super().__torch_function__(func, types, args, kwargs)
        if func is torch.autograd.backward:
            self.counts["torch_calls"] += _count_nodes(args[0])
            self._at_backward()
        with self:
            return _BACKWARD[func](*args, **(kwargs or {}))


def _count_nodes(roots: Any) -> int:
    first = {root.grad_fn for root in find(Tensor, roots)}
    return len({*first, *(node for node, _ in edges_below(first))} - {None})


def _is_from_model(frame: FrameType | None) -> bool:
    while frame is not None:
        source = frame.f_globals.get("__name__", "")
        if source.startswith(_MODELS):
            return True
        if frame.f_code.co_name != "__torch_function__" and not source.startswith(_GO_BETWEENS):
            return not source.startswith("surgery.")
        frame = frame.f_back
    return False
