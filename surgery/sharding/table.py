"""Eager rules, which decide and compute on real tensors in one step, on every call.

They are simpler to write than the pure rules of ``plan``, and cost more Python.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from surgery._torch import OpOverload, named_arguments, written_tensors
from surgery._tree import map_operands, operands
from surgery.sharding import plan
from surgery.sharding.context import Context
from surgery.sharding.fallback import gather_function, gather_operator
from surgery.sharding.layout import Layout
from surgery.sharding.subclass import ShardedTensor
from surgery.sharding.tensor import distribute, wrap

R = TypeVar("R", bound=Callable[..., Any])


def rule(*operations: Any) -> Callable[[R], R]:
    """Register an eager rule for some torch functions or aten overloads.

    It takes an ``EagerCall`` and the operation's own arguments, and returns the result, or None to decline.
    """

    def register(function: R) -> R:
        @wraps(function)
        def planner(call: plan.Call, *_: Any, **__: Any) -> plan.OpPlan:
            return call.as_given(partial(_run, function, call))

        plan.rule(*operations)(planner)
        return function

    return register


@dataclass
class EagerCall:
    """One valid call with a sharded operand."""

    planned: plan.Call
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def func(self) -> Any:
        return self.planned.func

    @property
    def out(self) -> Any:
        """The result as meta tensors."""
        return self.planned.out

    @property
    def context(self) -> Context:
        return self.planned.context

    @property
    def arguments(self) -> dict[str, Any]:
        """An operator's arguments by name."""
        return named_arguments(self.func, self.args, self.kwargs)

    def wrap(
        self, local: Tensor, layout: Layout, memory_format: torch.memory_format | None = None
    ) -> ShardedTensor:
        """The result from its local shards. ``memory_format`` corrects a meta kernel that ignores it."""
        return wrap(local, layout, self.planned.in_format(memory_format), self.context)


def _run(function: Callable[..., Any], call: plan.Call, /, *args: Any, **kwargs: Any) -> Any:
    """An eager rule sees no layout of several segments: it gets a copy, unless it needs the tensor itself."""
    func, is_operator = call.func, isinstance(call.func, OpOverload)
    aliases = is_operator and (func.is_view or written_tensors(func, args, kwargs))
    if not (aliases and any(map(_has_segments, operands(args, kwargs)))):
        args, kwargs = map_operands(_in_one_segment, args, kwargs)
        if (result := function(EagerCall(call, args, kwargs), *args, **kwargs)) is not None:
            return result
    return gather_operator(func, *args, **kwargs) if is_operator else gather_function(func, args, kwargs)


def _has_segments(x: Any) -> bool:
    return isinstance(x, ShardedTensor) and x.spec.layout.segments > 1


def _in_one_segment(x: Any) -> Tensor:
    return distribute(x, x.spec.layout.in_one_segment(), x.context) if _has_segments(x) else x
