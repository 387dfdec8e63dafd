"""Operators that take functions, such as ``cond`` and ``flex_attention``.

Called eagerly, they have the compiler capture their functions, and the tensors that those close over become
arguments. The graph then runs as it is, and calls the operator on the real tensors.
"""

import sys
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.utils._pytree import tree_flatten, tree_unflatten

from surgery._torch import constant_in_graph

__all__ = ["tree_flatten", "tree_unflatten"]


def is_capturing() -> bool:
    """Whether this thread is inside such an eager call."""
    state = getattr(sys.modules.get("torch._higher_order_ops.utils"), "_hop_compile_tls", None)
    return state is not None and state.__dict__.get("in_hop_compile", False)


def is_opaque(func: Any) -> bool:
    """Whether it is such an operator, and does more than call its function, as a checkpoint does."""
    return isinstance(func, HigherOrderOperator) and type(func).__module__ != "torch._higher_order_ops.wrap"


@constant_in_graph
def is_in_branch() -> bool:
    """For code that the compiler is reading: whether it is inside a function of an opaque operator."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return any(
        is_opaque(tracer.source_target) for tracer in InstructionTranslator.current_tx().output.tracers
    )


class Capturable(Tensor):
    """A subclass that can pass for a plain tensor of its shape during a capture. See ``Flatten``."""

    @cached_property
    def blank(self) -> Tensor:
        return torch.empty((), dtype=self.dtype, device=self.device)

    def _is_view(self) -> bool:
        """The compiler would replay a view on a fake of the subclass."""
        return not is_capturing() and super()._is_view()
