"""The tensor that stands for a step's result."""

from typing import Any

import torch
from torch import Tensor

from surgery._torch import make_wrapper, without_any_torch_function, write_count
from surgery._torch.compiler import uncompiled
from surgery._tree import map_operands
from surgery.sharding.deferred.chunks import gradients
from surgery.sharding.deferred.steps import Program, Step, replaying, write_out
from surgery.sharding.subclass import Link, Proxy

_UNSEEN_WRITE = (
    "autograd can't follow a write to this tensor, which chunk_tokens had put off computing, and which an "
    "autograd.Function has taken. clone() it first, or name its layer in the exclude= of chunk_tokens"
)
_UNSEEN_GRADIENT = (
    "a hook or retain_grad() is waiting for the gradient of a tensor that chunk_tokens had put off, and "
    "would miss what comes through an autograd.Function. Give that a clone(), or name the tensor's layer "
    "in the exclude= of chunk_tokens"
)


class Deferred(Proxy):
    """``operations`` gives it its behaviour above autograd. Once written out, it stands for the result.

    It has an autograd node of its own, for code that takes it without telling the class, as an
    ``autograd.Function`` does.
    """

    step: Step

    @staticmethod
    def of(step: Step) -> "Deferred":
        program, inputs = Program.of(step.function, step.operands)
        tensor: Deferred = _Recomputed.apply(program, step, *inputs)
        with without_any_torch_function():
            step.history = tensor.grad_fn
        return tensor

    @property
    def is_open(self) -> bool:
        """Whether an operation on it may join its stretch."""
        with without_any_torch_function():
            return self.step.value is None and self.grad_fn is self.step.history and not self.step.is_watched

    def note_taken(self) -> None:
        """Autograd has linked something to its own node, which leads past the steps to the leaves."""
        step = self.step
        with without_any_torch_function():
            has_node = self.requires_grad
        if not has_node and step.value is not None and step.value.requires_grad:
            raise RuntimeError(_UNSEEN_WRITE)
        for gradient in step.upstream if has_node else ():
            if gradient.is_wanted:
                raise RuntimeError(_UNSEEN_GRADIENT)
            gradient.is_bypassed = True

    def sample(self) -> Tensor:
        """The result for one token of zeros, which shows how the weights split its features."""
        with replaying(), torch.no_grad():
            program, inputs = Program.of(lambda x: x, [self.step], by_rows=True)
            pairs = zip(inputs, program.has_rows)
            zeros = [torch.zeros(1, x.size(-1), dtype=x.dtype, device=x.device) if y else x for x, y in pairs]
            sample: Tensor = program(*zeros)
        return sample

    def __repr__(self) -> str:  # type: ignore[override]
        """Never computes, so one rank may print alone."""
        if self.step.value is not None:
            return repr(self.step.value)
        return f"Deferred(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what has gone past the torch functions. Autograd can record nothing from here."""
        args, kwargs = map_operands(_values, args, kwargs or {})
        return func(*args, **kwargs)


def _values(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Deferred):
        return tensor
    tensor.note_taken()
    if tensor.step.value is None:
        write_out(tensor.step, with_autograd=False)
    value: Tensor = tensor.step.value
    return value


def written_out(tensor: Tensor) -> Tensor:
    """Any tensor as one that is not deferred."""
    if not isinstance(tensor, Deferred):
        return tensor
    if (step := tensor.step).value is None:
        write_out(step)
    with without_any_torch_function():
        node = tensor.grad_fn
    if node is not step.history:
        with replaying(), torch.inference_mode(False), torch.enable_grad():
            step.value, step.history = Link.apply(tensor, [step.value]), node
    elif node is not None and write_count(step.value) != step.writes:
        node.is_outdated = True  # type: ignore[attr-defined]
    value: Tensor = step.value
    return value


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, step: Step, *inputs: Tensor) -> Deferred:
        ctx.program, ctx.is_outdated = program, False
        ctx.save_for_backward(*inputs)
        tensor = make_wrapper(Deferred, step.like, step.like.dtype, step.device)
        tensor.step = step
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_outdated:
            raise RuntimeError(_UNSEEN_WRITE)
        inputs = ctx.saved_tensors
        ctx.program.check_weights()
        return None, None, *gradients(ctx.program, inputs, ctx.needs_input_grad[2:], grad)
