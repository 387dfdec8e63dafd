"""Messages between a rank and the process that gives it work."""

import pickle
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from surgery.comm.host import HostGroup
from surgery.comm.world import LONGEST_TIMEOUT

_LENGTH_BYTES = 8


class Message(NamedTuple):
    """``content`` is pickled. ``buffers`` are large, and travel as they are."""

    kind: str
    content: Any = None
    buffers: Sequence[bytearray] = ()


class Channel(ABC):
    """Any threads may send while one receives. Both wait for any time, or raise ``ConnectionError``."""

    def __init__(self) -> None:
        self._sending = threading.RLock()

    def send(self, message: Message) -> None:
        header = bytearray(pickle.dumps((message.kind, message.content, list(map(len, message.buffers)))))
        with self._sending:
            for part in bytearray(len(header).to_bytes(_LENGTH_BYTES, "little")), header, *message.buffers:
                if part:
                    self._write(part)

    def receive(self) -> Message:
        kind, content, sizes = pickle.loads(self._next(int.from_bytes(self._next(_LENGTH_BYTES), "little")))
        return Message(kind, content, list(map(self._next, sizes)))

    def _next(self, size: int) -> bytearray:
        if part := bytearray(size):
            self._fill(part)
        return part

    @abstractmethod
    def _write(self, part: bytearray) -> None: ...

    @abstractmethod
    def _fill(self, part: bytearray) -> None: ...


class SocketChannel(Channel):
    """To a process on this machine, or to a thread."""

    def __init__(self, end: socket.socket) -> None:
        super().__init__()
        end.settimeout(None)  # whatever default a server has set
        self._socket = end

    @staticmethod
    def pair() -> tuple["SocketChannel", "SocketChannel"]:
        one, other = socket.socketpair()
        return SocketChannel(one), SocketChannel(other)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def hang_up(self) -> None:
        """Close it, and wake whoever waits at either end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def _write(self, part: bytearray) -> None:
        try:
            self._socket.sendall(part)
        except OSError as error:
            raise ConnectionError(error) from error

    def _fill(self, part: bytearray) -> None:
        rest = memoryview(part)
        while rest:
            try:
                count = self._socket.recv_into(rest)
            except OSError as error:
                raise ConnectionError(error) from error
            if not count:
                raise ConnectionError("the other end has closed")
            rest = rest[count:]


class GlooChannel(Channel):
    """To the rank ``peer`` of a launcher's job, on any node. Nothing else may use ``group``."""

    def __init__(self, group: HostGroup, peer: int) -> None:
        super().__init__()
        self._group, self._peer = group, peer

    def _write(self, part: bytearray) -> None:
        self._transfer(self._group.isend, part)

    def _fill(self, part: bytearray) -> None:
        self._transfer(self._group.irecv, part)

    def _transfer(self, start: Any, part: bytearray) -> None:
        try:
            start(torch.frombuffer(part, dtype=torch.uint8), self._peer).wait(LONGEST_TIMEOUT)
        except RuntimeError as error:
            raise ConnectionError(error) from error
