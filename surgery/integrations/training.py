"""``prepare``: the training loops of transformers and accelerate, on a model that has passes."""

import sys
from typing import TypeVar

from torch import nn

T = TypeVar("T")


def prepare(runner: T, model: nn.Module | None = None) -> T:
    """Make a ``Trainer`` or an ``Accelerator`` work by replica in place of by rank, and return it.

    The run then equals that of one process with the same global batch. Every rank calls this, after
    ``apply_passes``. A setup that can't be kept exact, such as DeepSpeed, raises on all of them.

    Args:
        runner: A transformers ``Trainer``, or an accelerate ``Accelerator`` that has prepared nothing yet.
        model: For an ``Accelerator``, the model with the passes. Default: the first that it prepares.
    """
    if _is_instance(runner, "transformers.trainer", "Trainer"):
        from surgery.integrations.trainer import adopt_trainer

        if model is not None:
            raise TypeError("a Trainer has its model already, so prepare takes no other")
        adopt_trainer(runner)
    elif _is_instance(runner, "accelerate.accelerator", "Accelerator"):
        from surgery.integrations.accelerator import adopt_accelerator

        adopt_accelerator(runner, model)
    else:
        raise TypeError(f"prepare takes a Trainer or an Accelerator, not a {type(runner).__name__}")
    return runner


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
