"""The settings that the one-device passes put on the kernels inside a call."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from surgery._scopes import setting


@dataclass(frozen=True)
class Budget:
    """Limits on one kernel call."""

    #: For its input and output together. None stands for the device's default.
    bytes: int | None
    #: For either of them.
    elements: int


@dataclass(frozen=True, eq=False)
class Tuning:
    """Equal settings are one object, which is quick to hash."""

    #: Merge kernel taps that meet the same input throughout, as after a nearest upsample.
    fold_repeats: bool = False
    #: Drop or merge the taps that meet padding, for the outputs at the ends.
    fold_ends: bool = False
    budget: Budget | None = None
    #: The name of the algorithm for convolutions, or ``"auto"``. Their results are then held as they lie.
    algorithm: str | None = None


_interned = lru_cache(maxsize=256)(Tuning)
_current = ContextVar("tuning", default=_interned(False, False, None, None))  # noqa: B039 (it is frozen)

current_tuning = _current.get


def tuned(**changes: Any) -> AbstractContextManager[None]:
    return setting(_current, _interned(*(vars(_current.get()) | changes).values()))
