"""Saying what waited, when other ranks don't answer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.distributed import DistBackendError

from surgery._names import rank_list
from surgery._stack import running_module, running_operation
from surgery._torch import backward_id
from surgery.comm.world import position


class PeerLost(DistBackendError):
    """The backend has closed its connections, so the job can't go on."""


@contextmanager
def waiting_for(ranks: Sequence[int], what: str) -> Iterator[None]:
    """Goes round a call to the backend, whose own errors name only a socket."""
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except RuntimeError as error:
        me, operation, module = position()[0], running_operation(), running_module()
        where = [
            *([f"for {operation}"] if operation else []),
            *([f"in {module}"] if module else []),
            *(["in the backward pass"] if backward_id() != -1 else []),
        ]
        raise PeerLost(
            f"rank {me} gave up on {rank_list([rank for rank in ranks if rank != me])} "
            f"in {' '.join([what, *where])}. A rank has raised, has died, or has not got there within the "
            f"timeout, which surgery.init(timeout=) sets. ({error})"
        ) from error
