"""The tables from operations to their rules, and what a rule is given."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from surgery._meta import infer
from surgery._torch import OpOverload, named_arguments
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout
from surgery.sharding.tensor import ShardedTensor, wrap

#: Takes a ``Call`` and the operation's own arguments. Returns the result, or None to decline.
#: It must decide from shapes and layouts alone, so that every rank decides alike.
Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

#: Rules for torch functions. They run above autograd, and must be made of differentiable steps.
FUNCTIONS: dict[Any, Rule] = {}
#: Rules for aten operators. They run below autograd, in the backward pass too.
OPERATORS: dict[Any, Rule] = {}
#: Functions that are simply called in place of others. Their own operations meet the rules.
SUBSTITUTES: dict[Any, Callable[..., Any]] = {}


def rule(*operations: Any) -> Callable[[R], R]:
    """Register the rule for some torch functions or aten overloads."""

    def register(function: R) -> R:
        for operation in operations:
            table = OPERATORS if isinstance(operation, OpOverload) else FUNCTIONS
            if _name(table.get(operation, function)) != _name(function):  # a notebook cell may run twice
                raise ValueError(f"{operation} already has the rule {table[operation].__qualname__}")
            table[operation] = function
        return function

    return register


def _name(function: Rule) -> tuple[str, str]:
    return function.__module__, function.__qualname__


@dataclass
class Call:
    """One valid call of ``func`` with a sharded operand. ``out`` is its result as meta tensors."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Any
    context: Context

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """An operator's arguments by name."""
        return named_arguments(self.func, self.args, self.kwargs)

    def wrap(
        self, local: Tensor, layout: Layout, memory_format: torch.memory_format | None = None
    ) -> ShardedTensor:
        """The result from its pieces. ``memory_format`` corrects a meta kernel that ignores it."""
        return wrap(local, layout, self.like(memory_format), self.context)

    def like(self, memory_format: torch.memory_format | None = None) -> Tensor:
        if memory_format is None:
            return self.out
        like: Tensor = infer(torch.empty_like, (self.out,), {"memory_format": memory_format})
        return like
