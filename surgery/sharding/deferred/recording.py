"""What the handlers of operations have in common: adding a step to a stretch, and ending one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surgery._torch import saved_tensor_hooks, without_dispatch_modes
from surgery._tree import map_operands
from surgery.sharding.deferred.chunks import in_chunks
from surgery.sharding.deferred.leaves import Leaf
from surgery.sharding.deferred.steps import (
    Function,
    Program,
    Step,
    check_unchanged,
    replaying,
    with_present_autocast,
)
from surgery.sharding.deferred.tensor import Deferred
from surgery.sharding.subclass import PartialTensor, ShardedTensor
from surgery.sharding.tensor import settled

#: For each function, what takes it and its arguments.
HANDLERS: dict[Any, Callable[..., Any]] = {}

# A loop over a wide tensor would make a stretch of any length.
_MOST_STEPS = 64
_READABLE = Tensor, nn.Parameter, ShardedTensor, PartialTensor
_TENSOR = object()


def functions_named(*names: str) -> list[Any]:
    owners = torch, Tensor, F
    return [
        getattr(owner, name) for owner in owners for name in names if callable(getattr(owner, name, None))
    ]


def handles(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def without_tensors(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function:
    """The call, as a function of its tensors."""
    return partial(_filled, func, *map_operands(lambda _: _TENSOR, args, kwargs))


def _filled(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *tensors: Tensor) -> Any:
    given = iter(tensors)

    def fill(value: Any) -> Any:
        return next(given) if value is _TENSOR else value

    positional = list(map(fill, args))
    return func(*positional, **{name: fill(value) for name, value in kwargs.items()})


def is_readable(x: Any) -> bool:
    """Whether a stretch can read it later, and notice if it has been written to."""
    if type(x) not in _READABLE or x.layout is not torch.strided:
        return False
    return not (x.is_nested or x.is_inference() or x.is_complex())


def can_join(x: Any, may_be_turned: bool = False) -> bool:
    if not isinstance(x, Deferred) or not x.is_open or (x.step.is_turned and not may_be_turned):
        return False
    step = x.step
    if torch.is_grad_enabled() and not step.with_autograd:
        return False
    return saved_tensor_hooks() in (None, step.hooks) and len(step.stretch()) < _MOST_STEPS


def node_of(x: Tensor, has_rows: bool) -> Step | Leaf:
    return x.step if isinstance(x, Deferred) else Leaf(settled(x), has_rows)


def without_tokens(function: Function, shapes: Sequence[Sequence[int]], tensors: Sequence[Tensor]) -> Any:
    """The result for no tokens, which shows the width and what autocast does. None if the call is invalid."""
    with replaying(), without_dispatch_modes(), torch.no_grad():
        try:
            return function(
                *(torch.empty(s, dtype=x.dtype, device=x.device) for s, x in zip(shapes, tensors))
            )
        except (RuntimeError, TypeError, ValueError, IndexError):
            return None


def recorded(x: Deferred, function: Function, like: Tensor, **fields: Any) -> Deferred:
    return Deferred.of(Step(function, [x.step], like, x.device, x.step.tokens, **fields))


def ended(function: Function, nodes: Sequence[Step | Leaf], like: Tensor) -> Tensor:
    """Run the stretch that leads to ``function``, in chunks."""
    sources = [each for each in nodes if isinstance(each, Step)]
    steps = [step for source in sources for step in source.stretch()]
    check_unchanged(steps)
    function = with_present_autocast(function, sources[0].device.type)
    with replaying():
        program, inputs = Program.of(function, nodes, by_rows=True)
        result = in_chunks(program, sources[0].tokens, like, *inputs)
    for step in steps:
        step.was_chunked = True
        step.gradient.is_bypassed |= result.requires_grad
    return sources[0].late.result(result) if sources[0].late else result
