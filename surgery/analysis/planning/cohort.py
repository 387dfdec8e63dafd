"""Playing several ranks together, because each needs to hear from the others, as a pipeline's stages do.

Each has a thread, but only one runs at a time: until it needs a message that has not been sent yet. So a
simulation is repeatable, and ranks that wait for each other raise an error at once.
"""

import ctypes
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any, TypeVar

import torch
from torch import Tensor

from surgery._rng import RNG
from surgery._torch import without_any_torch_function, without_dispatch_modes
from surgery.analysis.planning.clock import Clock
from surgery.analysis.planning.memory import Ledger

T = TypeVar("T")

#: The sender, the receiver, and what the messages are for. Those on one channel arrive in order.
Channel = tuple[int, int, str]


class _Stopped(BaseException):
    """Ends a rank after another has failed."""


class Cohort:
    """The threads of ``ranks``, and the messages between them."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = tuple(ranks)
        self._mail = defaultdict[Channel, deque[Any]](deque)
        #: What each rank that has not finished is waiting for.
        self._awaited: dict[int, Channel | None] = dict.fromkeys(ranks)
        self._turns = {rank: threading.Semaphore(0) for rank in ranks}
        self._paused = threading.Semaphore(0)
        self._errors: list[BaseException] = []

    def run(self, play: Callable[[int], T]) -> dict[int, T]:
        """``play(rank)`` for each rank, under the caller's autocast. The first error is raised."""
        results: dict[int, T] = {}
        autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        start = _generators()

        def main(rank: int) -> None:
            try:
                self._await_turn(rank, start)
                with torch.autocast("cpu", *autocast):
                    results[rank] = play(rank)
            except BaseException as error:
                self._errors.append(error)
            finally:
                del self._awaited[rank]
                self._paused.release()

        threads = [
            threading.Thread(target=copy_context().run, args=(main, rank), daemon=True) for rank in self.ranks
        ]
        for thread in threads:
            thread.start()
        try:
            while self._awaited:
                self._turns[self._next()].release()
                self._paused.acquire()
        except BaseException as interrupt:
            self._errors.append(interrupt)
            for turn in self._turns.values():
                turn.release()
        for thread in threads:
            thread.join()
        start.restore()
        if self._errors:
            raise self._errors[0]
        return results

    def post(self, channel: Channel, message: Any) -> None:
        self._mail[channel].append(message)

    def collect(self, channel: Channel) -> Any:
        """The next message. The other ranks run until it is there."""
        if self._errors:
            raise _Stopped
        if not self._mail[channel]:
            with without_dispatch_modes(), without_any_torch_function():
                self._awaited[channel[1]], own = channel, _generators()
                self._paused.release()
                self._await_turn(channel[1], own)
        return self._mail[channel].popleft()

    def _await_turn(self, rank: int, generators: RNG) -> None:
        self._turns[rank].acquire()
        if self._errors:
            raise _Stopped
        generators.restore()

    def _next(self) -> int:
        for rank, channel in self._awaited.items():
            if self._errors or channel is None or self._mail[channel]:
                return rank
        raise RuntimeError(f"the simulated ranks {list(self._awaited)} wait for messages that none sends")


class Member:
    """One rank's end of a cohort. A message bears the time of its sending, which the receiver awaits."""

    def __init__(self, cohort: Cohort, rank: int, ledger: Ledger, clock: Clock) -> None:
        self.ranks = cohort.ranks
        self._cohort, self._rank, self._ledger, self._clock = cohort, rank, ledger, clock

    def send(self, tensor: Tensor, target: int, topic: str) -> None:
        with without_any_torch_function():
            is_fake = self._ledger.is_fake(tensor)
            self._post(None if is_fake else ctypes.string_at(tensor.data_ptr(), tensor.nbytes), target, topic)

    def receive(self, tensor: Tensor, source: int, topic: str) -> None:
        values = self._collect(source, topic)
        with without_any_torch_function():
            if values is None or len(values) != tensor.nbytes or self._ledger.is_fake(tensor):
                self._ledger.forget(tensor)
            else:
                ctypes.memmove(tensor.data_ptr(), values, len(values))

    def gather(self, value: Any, ranks: Sequence[int]) -> list[Any]:
        for rank in ranks:
            self._post(value, rank, "gather")
        return [self._collect(rank, "gather") for rank in ranks]

    def _post(self, value: Any, target: int, topic: str) -> None:
        self._cohort.post((self._rank, target, topic), (self._clock.busy + self._clock.idle, value))

    def _collect(self, source: int, topic: str) -> Any:
        sent_at, value = self._cohort.collect((source, self._rank, topic))
        self._clock.idle = max(self._clock.idle, sent_at - self._clock.busy)
        return value


def _generators() -> RNG:
    """The threads share them, where real ranks have their own."""
    return RNG([torch.default_generator])
