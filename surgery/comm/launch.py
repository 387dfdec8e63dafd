"""Starting ranks on this machine."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch

from surgery.comm.world import init, leave

T = TypeVar("T")


class RankError(RuntimeError):
    """A rank raised, died or did not answer."""


class RankPool:
    """Processes that stay warm between jobs. Each job gets a fresh process group.

    Args:
        size: The number of processes.
        device: The device type for the ranks, by default the best one present.
        threads: Compute threads for each rank.
        timeout: Seconds that a collective waits for its peers.
    """

    def __init__(self, size: int, *, device: str | None = None, threads: int = 1, timeout: float = 600):
        self.size = size
        self._settings = device, threads, timeout
        self._workers: list[tuple[Any, Connection]] = []

    def run(self, function: Callable[..., T], *args: Any, world_size: int | None = None) -> list[T]:
        """Call an importable ``function`` on the first ``world_size`` ranks, and return their results."""
        world_size = self.size if world_size is None else world_size
        if not 1 <= world_size <= self.size:
            raise ValueError(f"this pool runs 1 to {self.size} ranks, not {world_size}")
        job = pickle.dumps((function, args))
        try:
            self._start()
            pipes = [pipe for _, pipe in self._workers[:world_size]]
            with tempfile.TemporaryDirectory() as folder:
                for pipe in pipes:
                    pipe.send((world_size, f"file://{Path(folder, 'store')}", job))
                return _collect(pipes)
        except BaseException:
            self.close()  # the other ranks may be stuck in a collective
            raise

    def close(self) -> None:
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        self._workers.clear()

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # a fork hangs once OpenMP or CUDA has started
        for rank in range(len(self._workers), self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, theirs, *self._settings), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))


def _collect(pipes: list[Connection]) -> list[Any]:
    results: dict[int, Any] = {}
    failures: dict[int, str] = {}
    deadline = None
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results | failures]:
        ready = wait(waiting, None if deadline is None else max(0, deadline - time.monotonic()))
        if not ready:
            break
        for rank, pipe in enumerate(pipes):
            if pipe in ready:
                try:
                    succeeded, value = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    succeeded, value = False, "the process died"
                (results if succeeded else failures)[rank] = value
        if failures and deadline is None:
            deadline = time.monotonic() + 1  # the first failure to arrive is not always the cause
    if failures:
        raise RankError("\n".join(f"rank {rank}: {text}" for rank, text in failures.items()))
    return [results[rank] for rank in range(len(pipes))]


def _serve(rank: int, pipe: Connection, device: str | None, threads: int, timeout: float) -> None:
    torch.set_num_threads(threads)
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    while True:
        try:
            world_size, address, job = pipe.recv()
        except (EOFError, KeyboardInterrupt):
            return
        try:
            leave()  # only now, when every rank has finished the last job
            os.environ.update(
                RANK=str(rank),
                LOCAL_RANK=str(rank),
                WORLD_SIZE=str(world_size),
                LOCAL_WORLD_SIZE=str(world_size),
            )
            init(init_method=address, device=device, timeout=timeout)
            function, args = pickle.loads(job)
            answer = pickle.dumps((True, function(*args)))
        except BaseException:
            answer = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(answer)
