"""The training step that a plan simulates."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surgery._names import unknown
from surgery._tree import find
from surgery.analysis.call import ModelCall
from surgery.pipeline.call import PipelineSchedule
from surgery.pipeline.runner import pipeline_step
from surgery.rewrite.paths import modules_in

OptimizerFactory = Callable[[list[nn.Parameter]], Optimizer]
LossFunction = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Training:
    """Forward, loss, backward and the optimizer's step. A ``schedule`` goes through ``pipeline_step``."""

    name: str
    make_optimizer: OptimizerFactory
    loss_fn: LossFunction
    target: Any
    schedule: PipelineSchedule | None

    @staticmethod
    def of(train: Any, loss_fn: Any, target: Any, schedule: Any, call: ModelCall) -> "Training | None":
        """From the arguments of ``plan``. None if they ask for inference."""
        if train is False or train is None:
            for name, value in ("loss_fn", loss_fn), ("target", target), ("schedule", schedule):
                if value is not None:
                    raise ValueError(f"{name} is for a training step: pass train=True too")
            return None
        if loss_fn is None and target is not None:
            raise ValueError("target is the second argument of loss_fn, so give that too")
        if loss_fn is not None and not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of the output and the target, not {loss_fn!r}")
        if schedule is not None:
            _check_schedule(schedule, call)
        # The first optimizer of a process imports the compiler, which is better done outside a simulation.
        torch.optim.SGD([torch.empty(0, device="cpu")])
        return Training(*_optimizer(train), loss_fn or _default_loss, target, schedule)

    def optimizer_for(self, model: Any) -> Optimizer | None:
        """None if all weights are frozen. A model in evaluation mode is switched to training."""
        weights: dict[int, nn.Parameter] = {}
        for module in modules_in(model).values():
            trained = {id(weight): weight for weight in module.parameters() if weight.requires_grad}
            if not module.training and (trained or module is model):
                module.train()
            weights |= trained
        if not weights:
            return None
        if not isinstance(optimizer := self.make_optimizer(list(weights.values())), Optimizer):
            raise TypeError(f"train must make an optimizer from a list of parameters, not {optimizer!r}")
        return optimizer

    def compute_gradients(self, model: Any, call: ModelCall, target: Any) -> None:
        """As in a training loop, the output is dropped and autocast ends before the backward pass."""
        if self.schedule is not None:
            pipeline_step(model, call.kwargs or call.args, target, self.loss_fn, schedule=self.schedule)
            torch.clear_autocast_cache()
            return
        loss = self.loss_fn(call(model), target)
        torch.clear_autocast_cache()
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"one of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise TypeError(f"loss_fn must return a tensor with one element, not {found}")
        if not loss.requires_grad:
            raise ValueError("the loss depends on no weight or input that requires a gradient")
        with torch.autocast("cpu", enabled=False):
            loss.backward()


def _default_loss(output: Any, _: Any) -> Tensor:
    """The output's own ``loss``, or else the mean of its first tensor that has a gradient."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if (first := next((x for x in find(Tensor, (own, output)) if x.requires_grad), None)) is None:
        raise ValueError("the output depends on no weight or input that requires a gradient")
    return first.mean() if first.ndim else first


def _check_schedule(schedule: Any, call: ModelCall) -> None:
    if schedule not in get_args(PipelineSchedule):
        raise unknown("schedule", schedule, get_args(PipelineSchedule))
    if call.method != "forward" or (call.args and call.kwargs):
        raise ValueError(
            "a schedule is for pipeline_step, which calls forward with all inputs by position or all by name"
        )


def _optimizer(train: Any) -> tuple[str, OptimizerFactory]:
    if train is True or isinstance(train, str):
        members = vars(torch.optim).items()
        known = {name.lower(): cls for name, cls in members if Optimizer in getattr(cls, "__mro__", ())[1:]}
        if (cls := known.get("adamw" if train is True else train.lower())) is None:
            raise unknown("optimizer", train, known)
        return cls.__name__, partial(_as_on_an_accelerator, cls)
    if not callable(train):
        raise TypeError(
            "train must be True, an optimizer's name, or a function that makes one from a list of "
            f"parameters, such as partial(torch.optim.SGD, momentum=0.9), not a {type(train).__name__}"
        )
    named = train.func if isinstance(train, partial) else train
    return named.__name__ if isinstance(named, type) else "an optimizer", train


def _as_on_an_accelerator(cls: Callable[..., Optimizer], weights: list[nn.Parameter]) -> Optimizer:
    """There torch updates plain weights all at once, which takes temporaries as large as they are."""
    is_batched = "foreach" in inspect.signature(cls).parameters and {*map(type, weights)} == {nn.Parameter}
    return cls(weights, foreach=True) if is_batched else cls(weights)
