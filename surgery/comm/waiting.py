"""Saying what waited, when other ranks don't answer."""

from collections.abc import Sequence

import torch
from torch.distributed import DistBackendError

from surgery._names import rank_list
from surgery._stack import running_module, running_operation
from surgery._torch import backward_id
from surgery.comm.world import position


class PeerLost(DistBackendError):
    """The backend has closed its connections, so the job can't go on."""


class waiting_for:
    """Goes round a call to the backend, whose own errors name only a socket. It may be entered repeatedly."""

    __slots__ = ("ranks", "what")

    def __init__(self, ranks: Sequence[int], what: str) -> None:
        self.ranks, self.what = ranks, what

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None or isinstance(error, (torch.OutOfMemoryError, torch.AcceleratorError)):
            return
        if isinstance(error, RuntimeError):
            raise peer_lost(self.ranks, self.what, error) from error


def peer_lost(ranks: Sequence[int], what: str, cause: BaseException) -> PeerLost:
    """The error for having waited in vain for ``ranks``, with the place in the model."""
    me, operation, module = position()[0], running_operation(), running_module()
    where = [
        *([f"for {operation}"] if operation else []),
        *([f"in {module}"] if module else []),
        *(["in the backward pass"] if backward_id() != -1 else []),
    ]
    return PeerLost(
        f"rank {me} gave up on {rank_list([rank for rank in ranks if rank != me])} "
        f"in {' '.join([what, *where])}. A rank has raised, has died, or has not got there within the "
        f"timeout, which surgery.init(timeout=) sets. ({cause})"
    )
