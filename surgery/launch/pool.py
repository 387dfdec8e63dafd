"""Starting ranks on this machine."""

import linecache
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from surgery._names import by_ranks
from surgery.comm.world import as_timeout
from surgery.launch.channel import Message, SocketChannel
from surgery.launch.pickling import dumps, loads
from surgery.launch.worker import JobConfig, adopt

T = TypeVar("T")

#: Each is called as a job is sent, and gives a function that sets the same state up on the ranks.
INHERITED: list[Callable[[], Callable[[], None]]] = []

# A fork hangs once OpenMP or CUDA has started, and multiprocessing's spawn runs the user's script again.
_BOOTSTRAP = """
import gc, sys
sys.path[:] = sys.argv[3:]
gc.disable()  # a quarter of the time to import torch goes on collections that find nothing
from surgery.launch.worker import serve
gc.freeze()
gc.enable()
serve()
"""
# The first failure to arrive is not always the cause, so the other ranks get this long to fail too.
_GRACE_SECONDS = 1
# Of processes or of threads, on one machine.
_MOST = 1024

_open_pools: list["RankPool"] = []


class RankError(RuntimeError):
    """A rank raised, died or did not answer. ``failures`` has each such rank's traceback."""

    def __init__(self, failures: Mapping[int, str]) -> None:
        super().__init__(failures)
        self.failures = dict(failures)

    def __str__(self) -> str:
        return "\n".join(by_ranks(self.failures.items()))


class Worker(NamedTuple):
    process: "subprocess.Popen[bytes]"
    channel: SocketChannel

    def receive(self) -> Message:
        """The next message, or a ``fatal`` one that says how the process has died."""
        try:
            return self.channel.receive()
        except ConnectionError:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_GRACE_SECONDS)
        status = self.process.returncode or 0
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Message(
            "fatal", f"the process died ({cause}){'; out of memory?' * (status == -signal.SIGKILL)}"
        )


class RankPool:
    """Processes that stay warm between jobs. They start on first use. Each job gets a fresh process group.

    ``surgery.run`` and ``surgery.verify`` use the pool inside ``with``, or from ``open()`` to ``close()``.

    Args:
        size: The number of processes.
        device: The device type for the ranks, by default the best one present.
        threads: Compute threads for each rank.
        timeout: Seconds that a collective waits for its peers.
    """

    def __init__(self, size: int, *, device: str | None = None, threads: int = 1, timeout: float = 600):
        check_count("size", size)
        check_count("threads", threads)
        as_timeout(timeout)
        self.size = size
        self._devices, self._settings = [device] * size, (threads, timeout)
        self._workers: list[Worker] = []
        self._in_block = False
        weakref.finalize(self, _stop, self._workers, os.getpid())

    def run(self, function: Callable[..., T], *args: Any, world_size: int | None = None) -> list[T]:
        """Call ``function(*args)`` on the first ``world_size`` ranks, and return their results."""
        world_size = self.size if world_size is None else world_size
        check_count("world_size", world_size)
        if world_size > self.size:
            raise ValueError(f"this pool runs 1 to {self.size} ranks, not {world_size}")
        task, classes = _pickled(function, args)
        answers: dict[int, Message] = {}
        with tempfile.TemporaryDirectory() as folder:
            try:
                answers = _collect(self._begin(task, self._devices[:world_size], folder))
            finally:
                if len(answers) < world_size or any(answer.kind == "fatal" for answer in answers.values()):
                    _stop(self._workers, os.getpid())  # the others may be stuck in a collective
        if failures := {rank: answer.content for rank, answer in answers.items() if answer.kind != "result"}:
            raise RankError(failures)
        return [loads(answers[rank].content, resolve=classes.__getitem__)[0] for rank in range(world_size)]

    def open(self) -> "RankPool":
        """Serve ``surgery.run`` and ``surgery.verify`` until ``close()``.

        It closes the pool that an earlier call opened, so a notebook's cell can be run again.
        """
        for pool in [pool for pool in _open_pools if not pool._in_block and pool is not self]:
            pool.close()
        _open_pools.append(self)
        return self

    def close(self) -> None:
        """End the processes."""
        _open_pools[:] = [pool for pool in _open_pools if pool is not self]
        _stop(self._workers, os.getpid())

    def __enter__(self) -> "RankPool":
        self._in_block = True
        _open_pools.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._in_block = False
        self.close()

    def __repr__(self) -> str:
        return f"RankPool({self.size}), with {len(self._workers)} running"

    def __reduce__(self) -> Any:
        raise TypeError("a RankPool belongs to the process that made it")

    def _begin(
        self, task: bytearray, devices: Sequence[str | None], folder: str, files: Sequence[int] = ()
    ) -> list[Worker]:
        """Give ``task`` to a rank on each device. They meet in ``folder``, and new ones inherit ``files``."""
        workers, address = self._started(len(devices), files), f"file://{Path(folder, 'store')}"
        for worker, device in zip(workers, devices):
            job = JobConfig(len(devices), address, device, *self._settings, os.getcwd(), sys.path)
            with suppress(ConnectionError):  # its death is reported with the answers
                worker.channel.send(Message("job", job, [task]))
        return workers

    def _started(self, count: int, files: Sequence[int]) -> list[Worker]:
        if any(worker.process.poll() is not None for worker in self._workers):
            _stop(self._workers, os.getpid())
        for rank in range(len(self._workers), count):
            ours, theirs = SocketChannel.pair()
            with closing(theirs):
                process = subprocess.Popen(
                    [sys.executable, "-c", _BOOTSTRAP, str(rank), str(theirs.fileno()), *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # what Python prints comes as messages; the rest is native libraries' logs
                    pass_fds=[theirs.fileno(), *files],
                    start_new_session=True,  # out of reach of an interrupt that is meant for other work
                )
                self._workers.append(Worker(process, ours))
        return self._workers[:count]


class Resident:
    """Ranks of their own that run ``function(*args)`` until ``close()``, one on each of ``devices``.

    The function talks to this process through ``worker.take_over``. It can use the descriptors in ``files``.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *args: Any,
        devices: Sequence[str],
        timeout: float,
        files: Sequence[int],
    ) -> None:
        self._pool = RankPool(len(devices), threads=threads_for(len(devices)), timeout=timeout)
        self._folder = tempfile.TemporaryDirectory()
        try:
            self.workers = self._pool._begin(_pickled(function, args)[0], devices, self._folder.name, files)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._pool.close()
        self._folder.cleanup()


def threads_for(world_size: int) -> int:
    """Each rank's share of this machine's cores."""
    return max(1, (os.cpu_count() or 1) // world_size)


def open_pool() -> RankPool | None:
    """The pool that was opened last, of those that still are."""
    return _open_pools[-1] if _open_pools else None


def check_count(name: str, count: object, most: int = _MOST) -> None:
    if not isinstance(count, int) or isinstance(count, bool) or count < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}")
    if count > most:
        raise ValueError(f"{name} may be at most {most}, not {count}")


def _pickled(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[bytearray, list[type]]:
    """The call, with what it should find as it is here."""
    if not callable(function):
        raise TypeError(f"expected a function to call on each rank, not {type(function).__name__}")
    cells = {name: entry for name, entry in linecache.cache.items() if entry[1:2] == (None,)}
    state = torch.initial_seed(), torch.get_rng_state(), torch.is_grad_enabled(), torch.get_default_dtype()
    setup = [*(capture() for capture in INHERITED), partial(adopt, cells, *state)]
    try:
        data, classes = dumps((setup, function, args))
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise TypeError(
            f"the function, its arguments or a variable that it uses can't be sent to the ranks: {error}"
        ) from error
    return bytearray(data), classes


def _collect(workers: list[Worker]) -> dict[int, Message]:
    """The answers by rank, in the order of their arrival. After a failure, some may be missing."""
    answers: dict[int, Message] = {}
    deadline = None
    while waiting := {
        worker.channel.fileno(): rank for rank, worker in enumerate(workers) if rank not in answers
    }:
        if deadline is not None and time.monotonic() > deadline:
            break
        ready = wait(list(waiting), None if deadline is None else deadline - time.monotonic())
        for rank in (rank for descriptor, rank in waiting.items() if descriptor in ready):
            message = workers[rank].receive()
            if message.kind in ("stdout", "stderr"):
                print(message.content, end="", file=getattr(sys, message.kind), flush=True)
                continue
            answers[rank] = message
            if message.kind != "result" and deadline is None:
                deadline = time.monotonic() + _GRACE_SECONDS
    return answers


def _stop(workers: list[Worker], owner: int) -> None:
    """End the workers and whatever they started. A fork of their owner, as it exits, leaves them be."""
    if os.getpid() != owner:
        return
    for process, _ in workers:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    while workers:
        process, channel = workers.pop()
        process.wait()
        channel.hang_up()
