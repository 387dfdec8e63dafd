"""The settings that the one-device passes put on the kernels inside a call."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from surgery._scopes import setting


@dataclass(frozen=True)
class Budget:
    """Limits on one kernel call."""

    #: For its input and output together. None stands for the device's default.
    bytes: int | None
    #: For either of them.
    elements: int


@dataclass(frozen=True)
class Tuning:
    #: Merge kernel taps that meet the same input throughout, as after a nearest upsample.
    fold_repeats: bool = False
    #: Drop or merge the taps that meet padding, for the outputs at the ends.
    fold_ends: bool = False
    budget: Budget | None = None


_current = ContextVar("tuning", default=Tuning())  # noqa: B039 (it is frozen)

current_tuning = _current.get


def tuned(**changes: Any) -> AbstractContextManager[None]:
    return setting(_current, replace(_current.get(), **changes))
