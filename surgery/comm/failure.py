"""Turning one rank's error into every rank's."""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch

from surgery.comm.group import Group
from surgery.comm.host import gather_text

# Another rank's error is raised as the first of these that it is an instance of.
_KINDS = (FileNotFoundError, OSError, TypeError, ValueError, torch.OutOfMemoryError, RuntimeError)
_PATIENCE_SECONDS = 10


class Declined(RuntimeError):
    """The work can't be done in this way, and the caller has another. Any real error goes before it."""


class Failure(NamedTuple):
    """An error, as other ranks hear of it."""

    kind: int | None
    name: str
    message: str
    declined: bool

    @staticmethod
    def of(error: Exception) -> "Failure":
        kind = next((index for index, kind in enumerate(_KINDS) if isinstance(error, kind)), None)
        return Failure(kind, type(error).__name__, str(error), isinstance(error, Declined))

    def error(self, rank: int, during: str = "") -> Exception:
        """``during`` names the rank's part of a model's call."""
        kind = RuntimeError if self.kind is None else _KINDS[self.kind]
        if during:
            return kind(f"in {during}, rank {rank} raised {self.name}: {self.message}")
        return kind(f"on rank {rank}: {f'{self.name}: ' * (self.kind is None)}{self.message}")


@contextmanager
def failing_together(group: Group) -> Iterator[None]:
    """If the block raises on any rank of ``group``, raise on all of them."""
    if group.size == 1:
        yield
        return
    try:
        yield
    except Exception as error:
        raise_together(error, group)
    raise_together(None, group)


def raise_together(
    error: Exception | None,
    group: Group,
    during: str = "",
    *,
    summary: str = "",
    declined: type[Declined] = Declined,
) -> list[str]:
    """Raise on all ranks if any has an ``error``, and else return each one's ``summary``.

    If they only declined, all raise ``declined`` with the first one's reason.
    """
    if error is not None and not isinstance(error, Declined):
        _tell(error, group)
        raise error
    heard = list(map(json.loads, gather_text(json.dumps(Failure.of(error) if error else summary), group)))
    failures = [(rank, Failure(*each)) for rank, each in zip(group.ranks, heard) if isinstance(each, list)]
    for rank, failure in sorted(failures, key=lambda pair: pair[1].declined):
        raise (declined(failure.message) if failure.declined else failure.error(rank, during)) from error
    return heard


def _tell(error: Exception, group: Group) -> None:
    # The others may be waiting for this rank inside the block. Then show the cause before they time out.
    log = logging.getLogger("surgery").error
    reminder = threading.Timer(
        _PATIENCE_SECONDS, log, ["waiting to tell the other ranks:"], {"exc_info": error}
    )
    reminder.start()
    try:
        with suppress(RuntimeError):  # a lost connection must not hide the error itself
            gather_text(json.dumps(Failure.of(error)), group)
    finally:
        reminder.cancel()
