"""Turning one rank's error into every rank's."""

import json
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple, cast

from surgery.comm.group import Group
from surgery.comm.host import gather_text
from surgery.comm.simulation import simulation

_PATIENCE_SECONDS = 10
_NEVER_REPEATED = (Exception, StopIteration, StopAsyncIteration)


class Declined(RuntimeError):
    """The work can't be done in this way, and the caller has another. Any real error goes before it."""


class Failure(NamedTuple):
    """An error, as other ranks hear of it."""

    #: The module and the name of its class, and of the bases, as far as a message is all that they need.
    kinds: list[tuple[str, str]]
    name: str
    message: str
    declined: bool

    @staticmethod
    def of(error: Exception) -> "Failure":
        kinds = [(cls.__module__, cls.__name__) for cls in type(error).__mro__ if _takes_a_message(cls)]
        return Failure(kinds, type(error).__name__, str(error), isinstance(error, Declined))

    def error(self, rank: int, during: str = "") -> Exception:
        """``during`` names the rank's part of a model's call."""
        found = (getattr(sys.modules.get(module), name, None) for module, name in self.kinds)
        kind: type[Exception] = next((cls for cls in found if cls and _takes_a_message(cls)), RuntimeError)
        if not issubclass(kind, (OSError, TypeError, ValueError, RuntimeError)):
            kind = _also_a_runtime_error(cast(type, kind))
        if during:
            return kind(f"in {during}, rank {rank} raised {self.name}: {self.message}")
        return kind(f"on rank {rank}: {f'{self.name}: ' * (kind.__name__ != self.name)}{self.message}")


@cache
def _also_a_runtime_error(kind: type) -> type[Exception]:
    """That is what a caller may catch for an error of another rank, whatever its class."""
    return type(kind.__name__, (kind, RuntimeError), {"__module__": kind.__module__})


def _takes_a_message(cls: Any) -> bool:
    """Whether other ranks can raise it too, so that one ``except`` catches the error on all of them."""
    if not isinstance(cls, type) or not issubclass(cls, Exception) or cls in _NEVER_REPEATED:
        return False
    is_built_in = not isinstance(cls.__init__, FunctionType) and not isinstance(cls.__str__, FunctionType)
    is_special = issubclass(cls, UnicodeError) or hasattr(cls, "subgroup")
    return is_built_in and not is_special and not cls.__module__.startswith("surgery.")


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
    heard = gather_json(Failure.of(error) if error else summary, group)
    failures = [(rank, Failure(*each)) for rank, each in zip(group.ranks, heard) if isinstance(each, list)]
    for rank, failure in sorted(failures, key=lambda pair: pair[1].declined):
        raise (declined(failure.message) if failure.declined else failure.error(rank, during)) from error
    return heard


def gather_json(value: Any, group: Group) -> list[Any]:
    """Each rank's ``value``, as JSON keeps it. Simulated ranks that are played together hear each other."""
    text, peers = json.dumps(value), (job := simulation()) and job.peers_among(group.ranks)
    return list(map(json.loads, peers.gather(text, group.ranks) if peers else gather_text(text, group)))


def _tell(error: Exception, group: Group) -> None:
    # The others may be waiting for this rank inside the block. Then show the cause before they time out.
    log = logging.getLogger("surgery").error
    reminder = threading.Timer(
        _PATIENCE_SECONDS, log, ["waiting to tell the other ranks:"], {"exc_info": error}
    )
    reminder.start()
    try:
        with suppress(RuntimeError):  # a lost connection must not hide the error itself
            gather_json(Failure.of(error), group)
    finally:
        reminder.cancel()
