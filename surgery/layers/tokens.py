"""Where ``chunk_tokens`` takes effect: a matrix product that widens many tokens gives a deferred tensor."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surgery._torch import backward_id, saved_tensor_hooks
from surgery._torch.compiler import (
    IdleInGraph,
    compiling_the_method,
    has_compiled_part,
    inlined_or_eager,
    is_tracing,
    without_compiler,
)
from surgery._torch.exporting import is_compiling
from surgery._torch.transforms import active_transform
from surgery._tree import find, map_operands, replace
from surgery.rewrite.report import PassReport
from surgery.sharding.deferred import dispatch  # noqa: F401
from surgery.sharding.deferred.operations import PRODUCTS, product
from surgery.sharding.deferred.steps import OFF, Late, Step, leaves_of, thread, without_stretches
from surgery.sharding.deferred.tensor import Deferred, written_out
from surgery.sharding.gradients.origins import reducer_of
from surgery.sharding.subclass import layouts_of

_ON_THE_HOST, _ON_AN_ACCELERATOR = 256, 2048


@dataclass(frozen=True)
class DeferProducts(IdleInGraph):
    """A method wrapper, inside which stretches start, or do not.

    A checkpoint must find the same stretches when it recomputes, which it does outside the outer wrappers.
    So inside one, they start only once another wrapper has been entered.
    """

    wrap_priority: ClassVar[int] = -1  # inside the regions, whose collectives it needs as it ends

    model: nn.Module
    tokens: int | None
    report: PassReport
    is_on: bool = True

    @compiling_the_method()
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_outermost, outer = thread.steps is None, thread.hooks
        if is_outermost and (reason := self._obstacle(method)):
            self.report.last_call = f"nothing ran in chunks: {reason}"
            with without_stretches():
                return method(*args, **kwargs)
        thread.hooks = saved_tensor_hooks() if self.is_on else OFF
        if is_outermost:
            thread.steps = steps = WeakSet[Step]()
            self.report.last_call = None
        try:
            with _Starting(self) if is_outermost else nullcontext():
                result = method(*args, **kwargs)
        finally:
            thread.hooks, thread.steps = outer, None if is_outermost else thread.steps
        return self._handed_out(result, steps) if is_outermost and steps and backward_id() == -1 else result

    def _obstacle(self, method: Callable[..., Any]) -> str | None:
        if without_compiler(method) is not method or has_compiled_part(self.model):
            return "the model is compiled"
        return "inference mode was on" if torch.is_inference_mode_enabled() else active_transform()

    def chunk_length(self, x: Tensor) -> int:
        return self.tokens or (_ON_THE_HOST if x.is_cpu else _ON_AN_ACCELERATOR)

    def _handed_out(self, result: Any, steps: "WeakSet[Step]") -> Any:
        """A deferred result gets all of its narrow inputs, so that one rank may read it alone."""
        for x in list(find(Deferred, result)):
            if _is_wanted_now(x.step):
                written_out(x)
            for leaf in leaves_of(x.step.stretch()):
                leaf.gather()
        for step in steps:
            step.late = Late(reducer_of(self.model))
        return replace(
            Deferred, lambda x: x if x.step.value is None else written_out(x), result, in_place=True
        )


def _is_wanted_now(step: Step) -> bool:
    """Inference with no loss is for the sake of the result. And micro-batches can't be gathered later."""
    layouts = (layout for leaf in leaves_of(step.stretch()) for layout in layouts_of(leaf.tensor))
    return not (step.with_autograd or step.was_chunked) or any(each.group.takes_turns for each in layouts)


class _Starting(TorchFunctionMode):
    def __init__(self, wrapper: DeferProducts) -> None:
        super().__init__()
        self.wrapper = wrapper

    @inlined_or_eager
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if not is_compiling() and func in PRODUCTS and Deferred not in types and _may_start():
            result = product(self.wrapper.chunk_length, func, *args, **kwargs)
        return func(*args, **kwargs) if result is None else result


def _may_start() -> bool:
    if thread.hooks is not saved_tensor_hooks() or torch.is_inference_mode_enabled():
        return False
    return not is_tracing() and not active_transform()


@dataclass(frozen=True)
class WriteOutArguments(IdleInGraph):
    """A method wrapper. Other passes shard no deferred tensor, and an excluded module should meet none."""

    wrap_priority: ClassVar[int] = 1

    @compiling_the_method()
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if thread.steps:
            args, kwargs = map_operands(written_out, args, kwargs)
        return method(*args, **kwargs)
