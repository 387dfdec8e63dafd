"""An exception on its way to another process."""

import traceback
from contextlib import suppress
from types import FunctionType
from typing import Any, NamedTuple

import torch

from surgery.comm.failure import Failure
from surgery.comm.waiting import PeerLost

#: The attribute that marks a copy of the caller's exception, with the number of the call that raised it.
FROM_CALLER = "_surgery_raised_in"


class Raised(NamedTuple):
    """``packet`` has the exception's ``parts``, if they can be pickled."""

    packet: Any
    failure: Failure
    traceback: str
    #: It tells only that another rank has failed.
    is_echo: bool
    #: The rank can't go on.
    is_fatal: bool
    #: The call itself has returned, but its result can't be sent.
    is_late: bool = False

    @staticmethod
    def of(error: BaseException, packet: Any) -> "Raised":
        frames = error.__traceback__
        while frames and frames.tb_next and _is_plumbing(frames.tb_frame):
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        plain = error if isinstance(error, Exception) else RuntimeError(repr(error))
        is_echo = isinstance(error, PeerLost)
        is_fatal = isinstance(error, (torch.AcceleratorError, *PeerLost.__bases__))
        return Raised(packet, Failure.of(plain), text, is_echo, is_fatal)


def _is_plumbing(frame: Any) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("surgery.serving.")


def parts(error: Exception) -> tuple[Any, ...]:
    """Pickle would call the class with ``args``, which garbles an error that builds its own message."""
    cls = type(error)
    if isinstance(cls.__init__, FunctionType) and cls.__reduce__ is BaseException.__reduce__:
        return cls, error.args, vars(error)
    return (error,)


def assembled(found: tuple[Any, ...]) -> Exception:
    error: Exception = found[0]
    with suppress(ValueError):
        cls, args, attributes = found
        error = cls.__new__(cls)
        error.args = args
        vars(error).update(attributes)
    return error
