"""Making a rank's copy of the model, and what a server has to know of it."""

import inspect
import sys
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn

from surgery._code import is_users
from surgery._digest import bytes_of, digest
from surgery._torch import without_any_torch_function
from surgery._torch.bulk import modules_in, slots_of, write_counts
from surgery.api import apply_passes
from surgery.integrations.pipelines import is_offloaded
from surgery.layers.quantised import SplitQuantised
from surgery.recipe import Recipe
from surgery.rewrite import paths
from surgery.rewrite.history import all_steps
from surgery.sharding.subclass import DistributedTensor

#: Along these, the ranks run different parts of one call.
_TAKING_TURNS = {"cfg", "tile", "pipeline"}
#: The bytes of each weight that go into the digest. Their stride is odd, to meet every byte of a value.
_SAMPLES = 64


@dataclass(frozen=True)
class Blueprint:
    """The arguments of ``parallelize`` that say what each rank is to hold."""

    source: Any
    passes: Any
    mesh: Any
    #: Whether the caller's tensors are on the host only because it has no device.
    from_host: bool

    def build(self, device: torch.device) -> Any:
        """The passes come first, so that weights which they split are never whole on the device."""
        model = self.source() if is_builder(self.source) else self.source
        check_model(model, "the builder's result" if model is not self.source else "the model")
        if isinstance(self.passes, Recipe):
            self.passes.apply(model)
        else:
            apply_passes(model, self.passes, mesh=self.mesh() if is_builder(self.mesh) else self.mesh)
        for path, step in all_steps(model):
            if getattr(step.applied, "on", None) == "sharded":
                raise ValueError(
                    f"{step.report.name} leaves each rank a shard of the result of {path or 'the model'}, "
                    "and only the first rank's would reach the caller: use on='first'"
                )
        parts = parts_of(model)
        if device.type != "cpu" and home_of(model).type == "cpu" and not any(map(is_offloaded, parts)):
            for part in [model] if hasattr(model, "to") else parts:
                part.to(device)
        return model


def is_builder(source: Any) -> bool:
    return inspect.isroutine(source) or isinstance(source, (type, partial))


def check_model(model: Any, what: str) -> None:
    if not parts_of(model):
        raise TypeError(
            f"{what} is a {type(model).__name__}, which holds no nn.Module. Give a module, an object that "
            "holds some, or a function that builds either"
        )
    if all_steps(model):
        raise ValueError(f"{what} is rewritten already. Give the original, and its passes as passes=")


def parts_of(model: Any) -> list[nn.Module]:
    return list(paths.modules_in(model).values())


def home_of(model: Any) -> torch.device:
    """The first accelerator that holds any of its weights, or else the host."""
    devices = (weight.device for weight in _weights(model))
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def libraries_of(model: Any) -> frozenset[str]:
    """The installed packages that its classes come from."""
    classes = {cls for part in (model, *parts_of(model)) for cls in type(part).__mro__}
    names = {cls.__module__.partition(".")[0] for cls in classes if not is_users(cls)}
    return frozenset({"torch", "numpy", *names} - {"surgery", *sys.stdlib_module_names})


def has_split_weights(owner: Any) -> bool:
    """Whether this rank lacks any values of the modules in ``owner``."""
    edits = (edit for _, step in all_steps(owner) for edit in step.edits)
    return any(isinstance(x, (DistributedTensor, SplitQuantised)) for x in (*_weights(owner), *edits))


def takes_turns(model: Any) -> bool:
    return any(
        step.mesh.apart
        or any(step.mesh.sizes.get(axis, 1) > 1 for axis in _TAKING_TURNS & {*step.applied.axes})
        for _, step in all_steps(model)
    )


def weights_digest(model: Any) -> int:
    """Of a few bytes of each whole parameter. An offloaded one may have none."""
    parts = filterfalse(is_offloaded, parts_of(model))
    weights = [
        x
        for x in slots_of(modules_in(list(parts))).tensors
        if type(x) is nn.Parameter and x.layout is torch.strided
    ]
    with without_any_torch_function():
        flat = (
            x.detach().contiguous().view(-1).view(torch.uint8)
            for x in weights
            if not (x.is_meta or x.is_quantized)
        )
        return digest(b"".join(bytes_of(x[:: len(x) // _SAMPLES | 1]) for x in flat))


class WeightCounts:
    """Tells whether parameters or buffers have been written to since."""

    def __init__(self, model: Any) -> None:
        with without_any_torch_function():
            self._weights = list(filterfalse(Tensor.is_inference, _weights(model)))
            self._counts = write_counts(self._weights)

    def have_changed(self) -> bool:
        with without_any_torch_function():
            return write_counts(self._weights) != self._counts


def _weights(model: Any) -> list[Tensor]:
    return slots_of(modules_in(parts_of(model))).tensors
