"""The state of dispatch modes that torch keeps for the whole process."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.utils._python_dispatch import BaseTorchDispatchMode, _disable_current_modes


@contextmanager
def keeping_dispatch_flags() -> Iterator[None]:
    """Put back the flags that say whether a mode is on. Threads whose modes overlap can leave them set."""
    with BaseTorchDispatchMode(), _disable_current_modes():
        yield
