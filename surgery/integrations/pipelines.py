"""What a server has to know of diffusers' and accelerate's hooks."""

from collections.abc import Iterable

from torch import nn


def is_offloaded(part: nn.Module) -> bool:
    """Whether hooks move its weights to a device as they are needed."""
    for module in part.modules():
        hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", ())
        if "_hf_hook" in vars(module) or any("offloading" in name for name in hooks):
            return True
    return False


def reset_step_caches(parts: Iterable[nn.Module]) -> None:
    """A pipeline does this as its call returns. After one that has raised, the next would reuse its steps."""
    for part in parts:
        if reset := getattr(part, "_reset_stateful_cache", None):
            reset()
