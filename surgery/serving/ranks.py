"""The two kinds of ranks that a caller drives: processes of its own, and those of a launcher's job."""

import mmap
import os
import pickle
import queue
import signal
import sys
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any, NoReturn

from surgery.comm.host import HostGroup
from surgery.comm.world import position
from surgery.launch.channel import Channel, GlooChannel, Message, SocketChannel
from surgery.launch.pickling import dumps, loads
from surgery.launch.pool import Resident
from surgery.launch.worker import take_over
from surgery.serving.model import Blueprint, is_builder
from surgery.serving.server import Server

_ALIGNMENT = 64
_LAST_MESSAGES = ("closed", "fatal", "error")
_CLOSING_SECONDS = 30


class Ranks(ABC):
    """Threads do the sending and the receiving, so that an interrupt can't leave half a message behind.

    Each rank has its own two, so one that has stopped reading keeps nothing from the others.

    Attributes:
        inbox: Each message with its rank. A rank's last one is ``closed``, or tells of its end.
        is_stopped: Whether ``stop`` has been called.
    """

    def __init__(self, channels: Sequence[Channel], receivers: Sequence[Callable[[], Message]]) -> None:
        self.size, self.is_stopped = len(channels), False
        self.inbox: queue.SimpleQueue[tuple[int, Message]] = queue.SimpleQueue()
        self._outboxes = [queue.SimpleQueue[Message]() for _ in channels]
        self._threads = [_started(self._read, rank, receive) for rank, receive in enumerate(receivers)]
        self._threads += [_started(self._write, *pair) for pair in zip(self._outboxes, channels)]

    def send(self, message: Message) -> None:
        """To all. No Python runs in between, so no interrupt and no other thread's message can."""
        list(map(queue.SimpleQueue.put, self._outboxes, repeat(message)))

    @abstractmethod
    def stop(self, reason: str | None = None) -> None:
        """End them, with a ``reason`` if they have failed. Any thread may call this, and more than once."""

    def _read(self, rank: int, receive: Callable[[], Message]) -> None:
        while (message := receive()).kind not in _LAST_MESSAGES:
            self.inbox.put((rank, message))
            del message
        self.inbox.put((rank, message))

    def _write(self, outbox: queue.SimpleQueue[Message], channel: Channel) -> None:
        kind = ""
        while kind not in ("close", "abort"):
            kind = (message := outbox.get()).kind
            with suppress(ConnectionError):  # its reader tells of that
                channel.send(message)
            del message


def _started(function: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name=f"surgery {function.__name__}", daemon=True)
    thread.start()
    return thread


class Archive:
    """A blueprint as it is now, with its tensors in a nameless file. All ranks map the same pages."""

    def __init__(self, blueprint: Blueprint) -> None:
        in_memory = hasattr(os, "memfd_create")
        self.file = open(os.memfd_create("surgery"), "w+b") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
        self.spans: list[tuple[int, int]] = []
        try:
            self.data, copied = dumps(blueprint, buffers=self)
            self.file.flush()
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            self.file.close()
            advice = "" if is_builder(blueprint.source) else ". Give a function that builds the model instead"
            raise TypeError(f"the model or its passes can't be sent to the ranks: {error}{advice}") from error
        self.classes = {id(cls): cls for cls in copied}

    def __len__(self) -> int:
        return len(self.spans)

    def append(self, buffer: bytearray, /) -> None:
        self.file.write(bytes(-self.file.tell() % _ALIGNMENT))
        self.spans.append((self.file.tell(), self.file.tell() + len(buffer)))
        self.file.write(buffer)


class OwnRanks(Ranks):
    def __init__(self, archive: Archive, devices: Sequence[str], timeout: float) -> None:
        file = archive.file.fileno()
        build = partial(_build_from, file, archive.data, archive.spans, list(archive.classes))
        self._resident = Resident(_reside, build, devices=devices, timeout=timeout, files=[file])
        workers, self._stopping = self._resident.workers, threading.RLock()
        super().__init__([worker.channel for worker in workers], [worker.receive for worker in workers])

    def stop(self, reason: str | None = None) -> None:
        with self._stopping:
            self.is_stopped = True
            self._resident.close()
        self.send(Message("close"))


def _reside(build: Callable[[Server], Any]) -> None:
    Server(take_over(muted=position()[0] > 0), build, partial(_exit, None)).serve()


def _build_from(file: int, data: bytes, spans: list[tuple[int, int]], keys: list[Any], server: Server) -> Any:
    size = os.fstat(file).st_size
    pages = memoryview(mmap.mmap(file, size, access=mmap.ACCESS_COPY) if size else b"")
    os.close(file)
    blueprint, copied = loads(data, device=server.device, buffers=[pages[a:b] for a, b in spans])
    server.share(dict(zip(keys, copied)))
    return server.build(blueprint)


class JobRanks(Ranks):
    """Those of the job whose first rank this process is. A thread does that rank's work."""

    def __init__(self, blueprint: Blueprint) -> None:
        group, (ours, theirs) = _job_group(), SocketChannel.pair()
        self._sockets = ours, theirs
        server = Server(theirs, partial(Server.build, blueprint=_copied(blueprint)), lambda _: None)
        server.share_script()
        channels = [ours, *(GlooChannel(group, rank) for rank in range(1, group.size))]
        super().__init__(channels, [partial(_receive, channel) for channel in channels])
        self.server = server
        self._threads.append(_started(_serve_beside, server, theirs))

    def stop(self, reason: str | None = None) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            for message in [Message("abort", reason)] if reason else [Message("cancel"), Message("close")]:
                self.send(message)
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(max(0, deadline - time.monotonic()))
        for end in self._sockets:
            end.hang_up()


def follow(blueprint: Blueprint) -> NoReturn:
    """Serve the job's first rank until it closes, and end the script."""
    channel = GlooChannel(_job_group(), 0)
    server = Server(channel, partial(Server.build, blueprint=blueprint), partial(_exit, position()[0]))
    server.share_script()
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        server.serve()
    sys.exit(0)


def _job_group() -> HostGroup:
    return HostGroup(tuple(range(position()[1])))


def _copied(blueprint: Blueprint) -> Blueprint:
    """Unlike ``deepcopy``, this takes what the ranks of a plain script would, and no more."""
    if is_builder(blueprint.source):
        return blueprint
    code: dict[int, Any] = {}

    def refer(value: Any) -> int | None:
        return id(code.setdefault(id(value), value)) if isinstance(value, (type, type(refer))) else None

    buffers: list[bytearray] = []
    data, _ = dumps(blueprint.source, buffers=buffers, refer=refer)
    return replace(blueprint, source=loads(data, buffers=buffers, resolve=code.__getitem__)[0])


def _serve_beside(server: Server, channel: SocketChannel) -> None:
    try:
        server.serve()
    finally:
        server.objects.clear()
        channel.hang_up()


def _receive(channel: Channel) -> Message:
    try:
        return channel.receive()
    except ConnectionError as error:
        return Message("fatal", f"the process died, or the connection to it was lost ({error})")


def _exit(rank: int | None, reason: str) -> None:
    """At once, since the main thread may be waiting in a collective."""
    if rank is None:
        os.killpg(0, signal.SIGKILL)
    os.write(2, f"rank {rank} stops serving: {reason}\n".encode(errors="replace"))
    os._exit(1)
