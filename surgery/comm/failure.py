"""Turning one rank's error into every rank's."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from surgery.comm.group import Group
from surgery.comm.host import gather_text

# Another rank's error is raised as the first of these that it is an instance of.
_KINDS = (FileNotFoundError, OSError, TypeError, ValueError, RuntimeError)
_PATIENCE_SECONDS = 10


@contextmanager
def failing_together(group: Group) -> Iterator[None]:
    """If the block raises on any rank of ``group``, raise on all of them."""
    if group.size == 1:
        yield
        return
    try:
        yield
    except Exception as error:
        _tell(error, group)
        raise
    for rank, text in zip(group.ranks, gather_text("", group)):
        if text:
            kind, _, message = text.partition(" ")
            raise _KINDS[int(kind)](f"on rank {rank}: {message}")


def _tell(error: Exception, group: Group) -> None:
    kind = next((kind for kind in _KINDS if isinstance(error, kind)), None)
    message = str(error) if kind else f"{type(error).__name__}: {error}"
    # The others may be waiting for this rank inside the block. Then show the cause before they time out.
    log = logging.getLogger("surgery").error
    reminder = threading.Timer(
        _PATIENCE_SECONDS, log, ["waiting to tell the other ranks:"], {"exc_info": error}
    )
    reminder.start()
    try:
        with suppress(RuntimeError):  # a lost connection must not hide the error itself
            gather_text(f"{_KINDS.index(kind or RuntimeError)} {message}", group)
    finally:
        reminder.cancel()
