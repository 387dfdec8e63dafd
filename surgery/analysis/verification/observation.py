"""Running a model once, and collecting all that can be compared."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from surgery._device import default_generators
from surgery._rng import RNG
from surgery._tree import Attribute, entries, find
from surgery.analysis.trial import Refusal, Trial, as_module
from surgery.sharding.deferred.tensor import written_out
from surgery.sharding.subclass import ShardedTensor
from surgery.sharding.tensor import full_tensor


@dataclass(frozen=True)
class Mode:
    """How both models are run."""

    gradients: bool
    #: The dtype of the autocast that the caller is in, if any.
    autocast: torch.dtype | None

    @staticmethod
    def here(trial: Trial, gradients: bool) -> "Mode":
        device = trial.device_type
        return Mode(
            gradients, torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        )


@dataclass
class Observation:
    """Values by name."""

    outputs: dict[str, Any]
    gradients: dict[str, Tensor] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)


def perform(trial: Trial, model: Any, mode: Mode) -> Observation:
    """Make the trial's call on ``model``, always with the same RNG state and the same loss."""
    module, leaves = as_module(model), dict[int, Tensor]()

    def tracked(x: Tensor) -> Tensor:
        if not (mode.gradients and (x.is_floating_point() or x.is_complex())):
            return x
        argument = x.requires_grad_().clone()  # a model may write to its input, but not to a leaf
        leaves[id(argument)] = x
        return argument

    with same_rng(trial), torch.inference_mode(False), torch.set_grad_enabled(mode.gradients):
        call = trial.fresh_call(tracked)
        inputs = _named("inputs", call.args) | _named("inputs", call.kwargs)
        with torch.autocast(trial.device_type, mode.autocast, enabled=mode.autocast is not None):
            outputs = _named("output", call(model))
        if mode.gradients:
            with torch.autocast(trial.device_type, enabled=False):
                _backward(outputs)

    sources = dict(module.named_parameters()) | {
        k: leaves[id(x)] for k, x in inputs.items() if id(x) in leaves
    }
    return Observation(
        {name: plain(x) if type(x) in (Tensor, ShardedTensor) else x for name, x in outputs.items()},
        {name: _weights(x.grad) for name, x in sources.items() if mode.gradients and x.grad is not None},
        {name: plain(x) for name, x in module.named_buffers()},
    )


def perform_original(trial: Trial, model: Any, mode: Mode) -> Observation:
    """As ``perform``. What goes wrong here is the fault of the inputs, or would make a comparison empty."""
    try:
        observation = perform(trial, model, mode)
    except Exception as error:
        raise Refusal(f"the original model fails on these inputs: {type(error).__name__}: {error}") from error
    if not any(x.isfinite().any() for x in find(Tensor, observation.outputs)):
        raise Refusal(
            "the original model returns no tensor with a finite value, so there is nothing to compare"
        )
    if mode.gradients and not observation.gradients:
        raise Refusal("the original model's output has no gradient: pass gradients=False")
    return observation


def plain(tensor: Tensor) -> Tensor:
    """The values of any tensor, however it is spread. Every rank that has a part of it must call this."""
    with torch.no_grad():
        return full_tensor(_weights(tensor)).detach()


def _weights(tensor: Any) -> Tensor:
    """The full tensor of a weight or a gradient that is sharded, by a pass or as a DTensor."""
    full: Tensor = tensor.full_tensor() if hasattr(tensor, "placements") else tensor
    return full


def _backward(outputs: dict[str, Any]) -> None:
    """Run backward from a loss with a random weight for each element, so that errors can't cancel."""
    tensors = {name: x for name, x in outputs.items() if isinstance(x, Tensor) and x.requires_grad}
    weights = [
        torch.randn(x.shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(
            x.device, x.dtype
        )
        for seed, (name, x) in enumerate(outputs.items(), 1)
        if name in tensors
    ]
    if tensors:
        torch.autograd.backward(list(tensors.values()), weights)


def _named(name: str, node: Any, around: tuple[int, ...] = ()) -> dict[str, Any]:
    """The tensors, arrays, numbers and strings in ``node``."""
    if isinstance(node, (Tensor, bool, int, float, str)):
        return {name: written_out(node) if isinstance(node, Tensor) else node}
    if type(node).__name__ == "ndarray" and node.dtype.kind in "biufc":
        return {name: torch.from_numpy(node.copy())}
    found: dict[str, Any] = {}
    for key, value in () if id(node) in around else entries(node):
        key = key.name if isinstance(key, Attribute) else key
        found |= _named(
            f"{name}.{key}" if isinstance(key, str) else f"{name}[{key}]", value, (*around, id(node))
        )
    return found


@contextmanager
def same_rng(trial: Trial) -> Iterator[None]:
    """Seed the global generators, and give them their own streams back afterwards."""
    generators = default_generators(tensor.device for tensor in trial.tensors())
    saved = RNG(generators)
    for generator in generators:
        generator.manual_seed(0)
    for source in filter(None, (random, sys.modules.get("numpy.random"))):
        source.seed(0)
    try:
        yield
    finally:
        saved.restore()
