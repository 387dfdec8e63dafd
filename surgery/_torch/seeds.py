"""The seed that torch keeps for an accelerator that it has not started yet."""

import inspect
from typing import Any

import torch


def pending_seed() -> tuple[Any, int]:
    """A mark that is another object after each call of ``manual_seed``, and that call's seed.

    ``torch.manual_seed`` leaves one for CUDA on any machine, so it tells of other accelerators too.
    """
    for callback, _ in filter(None, reversed(torch.cuda._lazy_seed_tracker.get_calls())):
        return callback, int(inspect.getclosurevars(callback).nonlocals.get("seed", torch.initial_seed()))
    return None, torch.initial_seed()
