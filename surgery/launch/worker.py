"""The process behind each rank of a pool."""

import importlib
import io
import linecache
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import torch

from surgery.comm.world import init, leave
from surgery.launch.channel import Message, SocketChannel
from surgery.launch.pickling import dumps, loads


class JobConfig(NamedTuple):
    """What a rank needs before it can unpickle the call, which is the message's buffer."""

    world_size: int
    address: str
    device: str | None
    threads: int
    timeout: float
    folder: str
    path: list[str]


class _Forwarded(io.TextIOBase):
    """A stream whose lines appear in the caller's, be that a terminal, a notebook or a test's capture."""

    encoding = "utf-8"

    def __init__(self, kind: Literal["stdout", "stderr"], send: Callable[[Message], None]) -> None:
        self._kind, self._send, self._pending = kind, send, ""
        self.is_muted = False

    def write(self, text: str) -> int:
        self._pending += text
        if text.endswith("\n"):
            self.flush()
        return len(text)

    def flush(self) -> None:
        text, self._pending = self._pending, ""
        if text and not self.is_muted:
            self._send(Message(self._kind, text))

    def fileno(self) -> int:
        return 2


class _Process:
    """What a job can reach of the worker that runs it."""

    channel: SocketChannel
    streams: tuple[_Forwarded, ...]


def take_over(muted: bool) -> SocketChannel:
    """The channel to the pool's owner, for a job that never returns. If ``muted``, it prints nothing."""
    for stream in _Process.streams:
        stream.is_muted = muted
    return _Process.channel


def serve() -> None:
    """Answer jobs until the pool ends. The command line has the rank and the channel's descriptor.

    An answer is a pickled ``result``, or the text of an ``error``, or of a ``fatal`` one, after which the
    process is of no further use. Before it may come text for ``stdout`` and ``stderr``.
    """
    rank, me = int(sys.argv[1]), os.getpid()
    channel = _Process.channel = SocketChannel(socket.socket(fileno=int(sys.argv[2])))

    def send(message: Message) -> None:
        if os.getpid() != me:  # a fork, such as a data loader's worker
            os.write(2, message.content.encode(errors="replace"))
            return
        channel.send(message)

    del sys.argv[1:]
    # gloo's thread spins on a lock of the thread that it has just preempted. Batch threads don't preempt.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.set_inheritable(channel.fileno(), False)
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    _Process.streams = sys.stdout, sys.stderr = _Forwarded("stdout", send), _Forwarded("stderr", send)
    while True:
        try:
            _, job, task = channel.receive()
            answer = _answer(rank, job, task)
            for stream in _Process.streams:
                stream.flush()
            send(answer)
        except OSError:
            os.killpg(0, signal.SIGKILL)


def adopt(cells: dict[str, Any], seed: int, rng_state: torch.Tensor, grad: bool, dtype: torch.dtype) -> None:
    """Take over the caller's settings, and the source of its notebook cells for tracebacks."""
    linecache.cache.update(cells)
    torch.manual_seed(seed)
    torch.set_rng_state(rng_state)
    torch.set_grad_enabled(grad)
    torch.set_default_dtype(dtype)


def _answer(rank: int, job: JobConfig, task: Any) -> Message:
    """``task`` is emptied, so that a model is not held a second time as bytes."""
    try:
        leave()  # only now, when every rank has finished the last job
        os.chdir(job.folder)
        sys.path[:] = job.path
        importlib.invalidate_caches()
        size = str(job.world_size)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        torch.set_num_threads(job.threads)
        device = init(init_method=job.address, device=job.device, timeout=job.timeout)
        (setup, function, args), classes = loads(task.pop(), device=device)
        for step in setup:
            step()
        return Message("result", _pickled(function(*args), classes))
    except BaseException as error:
        frames = error.__traceback__ and (error.__traceback__.tb_next or error.__traceback__)
        text = "".join(traceback.format_exception(type(error), error, frames))
        return Message("fatal" if isinstance(error, torch.AcceleratorError) else "error", text)


def _pickled(result: Any, classes: list[type]) -> bytes:
    numbers = {id(cls): number for number, cls in enumerate(classes)}
    try:
        return dumps(result, refer=lambda value: numbers.get(id(value)))[0]
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"the result can't be sent back: {error}") from None


def _end_with(parent: int) -> None:
    """A parent that is killed, as a notebook's kernel is on a restart, can't end its ranks itself."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)
