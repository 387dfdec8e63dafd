"""A model, passes and a call, to be tried on copies and on real ranks."""

import copy
import math
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from surgery import _tree
from surgery._device import use_full_precision
from surgery.analysis.call import ModelCall
from surgery.analysis.running import run
from surgery.api import Passes, apply_passes
from surgery.comm.world import is_joined, join_if_launched, position
from surgery.launch.pool import RankError
from surgery.mesh.mesh import INFER, MeshLike
from surgery.registry.compose import resolve
from surgery.rewrite.edits import Wrap
from surgery.rewrite.history import all_steps

T = TypeVar("T")


class Refusal(ValueError):
    """The passes or the inputs don't suit the model, so there is nothing to try."""


@dataclass(frozen=True)
class Trial:
    """``model`` and the inputs in ``call`` are the user's, and are only ever copied."""

    model: Any
    passes: Passes | Mapping[str, Passes]
    call: ModelCall
    mesh: MeshLike | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        for items in self.passes.values() if isinstance(self.passes, Mapping) else [self.passes]:
            resolve(items)  # a typo need not wait for the ranks to start
        self.call.target(self.model)
        if all_steps(self.model):
            raise Refusal(
                "the model is rewritten already, and the original is needed: call surgery.undo(model)"
            )
        if any(tensor.is_meta for tensor in self.tensors()):
            raise Refusal("the model or its inputs are on the meta device, and have no values to compare")

    def tensors(self) -> list[Tensor]:
        module = as_module(self.model)
        return [
            *module.parameters(),
            *module.buffers(),
            *_tree.find(Tensor, (self.call.args, self.call.kwargs)),
        ]

    @property
    def device_type(self) -> str:
        return next((tensor.device.type for tensor in self.tensors() if not tensor.is_cpu), "cpu")

    def original(self) -> Any:
        # deepcopy refuses a computed tensor, such as the weight that weight_norm leaves on a module
        kept = chain.from_iterable(vars(module).values() for module in as_module(self.model).modules())
        memo = {id(x): x.detach().clone() for x in kept if isinstance(x, Tensor) and not x.is_leaf}
        try:
            return copy.deepcopy(self.model, memo)
        except TypeError as error:
            raise Refusal(f"the model can't be copied: {error}") from error

    def rewrite(self, model: T) -> T:
        try:
            return apply_passes(model, self.passes, mesh=self.mesh, strict=self.strict)
        except (ValueError, TypeError) as error:
            raise Refusal(str(error)) from error

    def rewritten(self) -> Any:
        return self.rewrite(self.original())

    def fresh_call(self, change: Callable[[Tensor], Tensor] = lambda x: x) -> ModelCall:
        """The call on copies of the inputs, which a model may write to."""
        inputs = copy.deepcopy(_tree.replace(Tensor, Tensor.detach, (self.call.args, self.call.kwargs)))
        return ModelCall(self.call.method, *_tree.replace(Tensor, change, inputs))

    def on_ranks(self, function: Callable[["Trial"], T], world_size: int | None) -> list[T]:
        """Each rank's ``function(trial)``. Inside a job, its ranks are used and the result is this rank's."""
        join_if_launched()
        if is_joined() and world_size not in (None, position()[1]):
            raise Refusal(f"world_size is {world_size!r}, but this process is one of {position()[1]} ranks")
        if world_size is None and isinstance(self.mesh, Mapping) and INFER not in self.mesh.values():
            sizes = self.mesh.values()
            world_size = math.prod(sizes) if all(type(n) is int and n > 0 for n in sizes) else 1
        if is_joined() or world_size == 1:
            with torch.inference_mode(False):  # copies made in it could have no gradients
                return [function(self)]
        answers = run(_on_rank, function, self, world_size=world_size)
        for rank, (result, refusal) in enumerate(answers):
            if refusal:
                raise Refusal(result) from RankError({rank: refusal})
        return [result for result, _ in answers]


def as_module(model: Any) -> nn.Module:
    """The model, or the modules that a pipeline holds."""
    if isinstance(model, nn.Module):
        return model
    members = getattr(model, "__dict__", {}).items()
    return nn.ModuleDict({name: value for name, value in members if isinstance(value, nn.Module)})


def watch(model: Any, watcher: Callable[..., Any]) -> None:
    """From now on, each module's ``forward`` runs as ``watcher(path, forward, *args, **kwargs)``.

    Hooks would not do: they switch fused paths off, and a pass may fire them where no call is made.
    """
    for path, module in as_module(model).named_modules():
        if not isinstance(module, ScriptModule):
            Wrap(module, "forward", partial(watcher, path)).apply()


def _on_rank(function: Callable[[Trial], Any], trial: Trial) -> tuple[Any, str | None]:
    use_full_precision()
    try:
        return function(trial), None
    except Refusal as error:
        return str(error), traceback.format_exc()
