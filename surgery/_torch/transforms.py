"""The transforms of torch's that can't follow a rewritten model."""

import torch
from torch.autograd import forward_ad


def active_transform() -> str | None:
    """The one that this code is running under, if any."""
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform, such as vmap, grad or jvp"
    if forward_ad._current_level >= 0:
        return "forward-mode AD"
    return "torch.jit.trace" if torch.jit.is_tracing() else None


def refuse_transforms(name: str) -> None:
    if transform := active_transform():
        raise RuntimeError(
            f"{name} has been rewritten by surgery, and can't run under {transform}. "
            "Call it outside the transform, or call surgery.undo(model) first."
        )


def is_torch_exporting() -> bool:
    """``torch.compiler.is_exporting()``, which some releases also answer with yes under ``torch.compile``."""
    return torch.compiler._is_exporting_flag


def refuse_torch_export(what: str) -> None:
    """For something that is spread over several ranks."""
    if is_torch_exporting():
        raise RuntimeError(
            f"{what} is spread over several ranks, which torch.export can't follow. "
            "surgery.export(model, inputs) gives each rank's graph."
        )
