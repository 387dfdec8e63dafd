"""Parameters and buffers that stay split between calls. Each keeps its identity and its whole shape.

Their gradients and their optimizer state are sharded as they are.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from surgery._stack import callers
from surgery._torch import PARAMETER_FLAG, become
from surgery._torch.checkpointing import on_loading_optimizer_state
from surgery._torch.compiler import uncompiled
from surgery._torch.subclasses import is_foreign
from surgery.sharding.context import Context
from surgery.sharding.entry import at_level
from surgery.sharding.foreign import replace_inside
from surgery.sharding.layout import Layout
from surgery.sharding.plan import SUBSTITUTES
from surgery.sharding.subclass import ForeignView, ShardedTensor, layouts_of
from surgery.sharding.tensor import distribute, from_shard, full_tensor, map_local, unshard

_ENGINE_ATTRIBUTES = ("local", "spec", "memory", "has_crossed", PARAMETER_FLAG)


@dataclass(eq=False)
class Split:
    """An edit that leaves each rank its part of a weight of ``module``. Taking it back is collective.

    ``path`` is for messages. The weight is looked up each time, since ``Module.to`` replaces buffers.
    """

    module: nn.Module
    name: str
    path: str
    layout: Layout
    context: Context

    def apply(self) -> None:
        _watch_optimizers()
        self._change(lambda x: distribute(x, self.layout, self.context) if x.numel() else x)

    def revert(self) -> None:
        group = self.layout.group
        self._change(lambda x: unshard(x) if isinstance(x, ShardedTensor) and x.group == group else x)

    def _change(self, function: Callable[[Tensor], Tensor]) -> None:
        def changed(x: Tensor) -> Tensor:
            """Another library may have put its own tensor in place of a split weight, as quantising does."""
            if not is_foreign(type(x)):
                return at_level(function, x, self.layout.group)
            replace_inside(changed, x)
            return x

        if isinstance(weight := getattr(self.module, self.name), ForeignView):
            raise RuntimeError(
                f"{self.path} was made a {type(weight).__name__} after it had been split, and can't be "
                "joined in place. Give the module a parameter made from its as_subclass(torch.Tensor) first."
            )
        with torch.inference_mode(False), torch.no_grad():
            grad = None if weight.grad is None else changed(weight.grad)
            if is_foreign(type(weight)):
                changed(weight).grad = grad
                return
            new = changed(weight.detach())
        try:
            _replace(weight, new, grad)
        except RuntimeError as error:
            raise RuntimeError(
                f"{self.path} can't be split or joined while something else refers to its memory, "
                "such as a view or an output that was computed with autograd on. Delete that first."
            ) from error


def obstacle(weight: Tensor) -> str | None:
    """Why ``weight`` can't be split, if there is a reason."""
    if nn.parameter.is_lazy(weight):
        return "it is lazy; run the model once first"
    if type(weight) not in (Tensor, nn.Parameter, ShardedTensor) or weight.layout is not torch.strided:
        return f"its weight is a {type(weight).__name__}, not a plain dense tensor"
    return None


def holding(part: Tensor, like: Tensor) -> Tensor:
    """The tensor with the layouts of ``like`` of which this rank holds ``part``."""
    if not isinstance(like, ShardedTensor):
        return part
    return from_shard(holding(part, like.local), like.spec.dense)


def install(weight: Tensor, part: Tensor) -> None:
    """Make a plain or split weight hold ``part`` on this rank, whatever its device and dtype."""
    with torch.inference_mode(False), torch.no_grad():
        new = holding(part, weight).detach()
    _replace(weight, new, None)


def relayout(weight: ShardedTensor, layout: Layout) -> None:
    """Change the layout of a weight and of its gradient, in place."""
    with torch.inference_mode(False), torch.no_grad():
        for tensor in weight, weight.grad:
            if isinstance(tensor, ShardedTensor):
                moved = distribute(tensor, layout, weight.context)
                tensor.local, tensor.spec = moved.local, moved.spec


def shard_like(tensor: Tensor, weight: Tensor) -> Tensor:
    """``tensor`` with the layouts of ``weight``, as its gradient should have."""
    weight = weight.viewed if isinstance(weight, ForeignView) else weight
    if not isinstance(weight, ShardedTensor):
        return full_tensor(tensor)
    if layouts_of(tensor) == layouts_of(weight):
        return tensor
    outermost = distribute(tensor, weight.spec.layout, weight.context)
    return map_local(lambda local: shard_like(local, weight.local), outermost)


@cache
def _watch_optimizers() -> None:
    """From the first split on, for every optimizer of the process: the user builds them without us."""
    on_loading_optimizer_state(_loaded_state)
    register_optimizer_step_pre_hook(_fit_state)


def _loaded_state(value: Tensor, weight: Tensor) -> Tensor:
    """Only a shard of a plain tensor goes to the device. A sharded one is exchanged from there."""
    return _fitted_state(value.to(weight.device) if isinstance(value, ShardedTensor) else value, weight)


@uncompiled
def _fit_state(optimizer: Optimizer, *_: Any) -> None:
    """Before each step, as ``undo`` or the model's first calls may have changed the layouts of weights."""
    for weight, state in optimizer.state.items():
        if isinstance(weight, Tensor) and isinstance(state, dict):
            for name, value in state.items():
                if isinstance(value, Tensor):
                    state[name] = _fitted_state(value, weight)


def _fitted_state(value: Tensor, weight: Tensor) -> Tensor:
    """State of the weight's shape gets its layouts. Any other, such as a count of steps, stays as it is."""
    if not isinstance(weight, ShardedTensor):
        is_joined = isinstance(value, ShardedTensor) and type(weight) in (Tensor, nn.Parameter)
        return full_tensor(value) if is_joined else value
    if _has_layouts_of(value, weight) or value.shape != weight.shape or is_foreign(type(value)):
        return value
    with torch.inference_mode(False), torch.no_grad():
        return shard_like(value, weight)


def _has_layouts_of(tensor: Tensor, weight: Tensor) -> bool:
    """A quick test, which may miss."""
    while isinstance(weight, ShardedTensor):
        if not isinstance(tensor, ShardedTensor) or tensor.spec is not weight.spec:
            return False
        tensor, weight = tensor.local, weight.local
    return not isinstance(tensor, ShardedTensor)


def _chunk(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """FSDP chunks a weight and then has each rank read another chunk, which would leave them all waiting."""
    is_weight = isinstance(input, ShardedTensor) and input.is_weight
    if is_weight and any(source.startswith("torch.distributed.fsdp") for _, source in callers()):
        raise RuntimeError(
            "FSDP can't shard a weight that a pass has split already: use shard_weights instead"
        )
    return input.chunk(*args, **kwargs)


SUBSTITUTES[torch.chunk] = _chunk


def _replace(weight: Tensor, new: Tensor, grad: Tensor | None) -> None:
    if isinstance(weight, nn.Parameter):
        new = nn.Parameter(new, weight.requires_grad)
    own = {name: value for name, value in vars(weight).items() if name not in _ENGINE_ATTRIBUTES}
    become(weight, new)
    vars(weight).update(own)
    if grad is not None:
        weight.grad = grad
