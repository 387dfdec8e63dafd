"""Running a function from a notebook or a script on several ranks."""

import pickle
import warnings
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch

from surgery._device import device_count
from surgery._torch import OpOverload
from surgery.launch.pickling import dumps, loads
from surgery.launch.pool import INHERITED, RankPool, check_count, open_pool, threads_for
from surgery.registry.names import register_pass, registered
from surgery.sharding.plan import RULES, Rule, set_rule

T = TypeVar("T")


def run(function: Callable[..., T], *args: Any, world_size: int | None = None) -> list[T]:
    """Call ``function(*args)`` on real ranks on this machine, and return each rank's result.

    The function may be a closure, and may use the variables, classes and passes of a notebook. Each rank
    gets copies of them, and starts from this process's random state, autograd mode and default dtype.

    Args:
        world_size: The number of ranks. Default: that of the open ``RankPool``, else one for each
            accelerator, and at least 2. Unless an open pool has that many, they start and end with the call.

    Raises:
        RankError: A rank raised or died. It has the traceback.
    """
    pool = open_pool()
    if world_size is None:
        world_size = pool.size if pool else max(2, device_count())
    check_count("world_size", world_size)
    if pool and world_size <= pool.size:
        return pool.run(function, *args, world_size=world_size)
    with RankPool(world_size, threads=threads_for(world_size)) as pool:
        return pool.run(function, *args)


def _registrations() -> Callable[[], None]:
    """What is defined in a cell reaches the ranks without running its decorators again."""
    calls: dict[str, Callable[[], object]] = {
        f"the pass {name!r}": partial(register_pass, name, entry, overwrite=True)
        for name, entry in registered().items()
    }
    for operation, function in RULES.items():
        if not getattr(function, "__module__", "surgery.").startswith("surgery."):
            key = str(operation) if isinstance(operation, OpOverload) else operation
            calls[f"the rule for {operation}"] = partial(_set_rule, key, function)
    pickled = {}
    for what, call in calls.items():
        try:
            pickled[what], _ = dumps(call)
        except (TypeError, pickle.PicklingError) as error:  # the job may have no use for it
            warnings.warn(f"{what} can't be sent to the ranks: {error}", stacklevel=2)
    return partial(_repeat, pickled)


def _repeat(registrations: dict[str, bytes]) -> None:
    for what, call in registrations.items():
        try:
            register, _ = loads(call)
            register()
        except (ImportError, AttributeError) as error:
            warnings.warn(f"{what} can't be loaded on the ranks: {error}", stacklevel=2)


def _set_rule(operation: Any, function: Rule) -> None:
    """An operator comes by name, because it can't be pickled."""
    set_rule(attrgetter(operation)(torch.ops) if isinstance(operation, str) else operation, function)


INHERITED.append(_registrations)
