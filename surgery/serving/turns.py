"""The queue of the threads that use one model."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from threading import Condition, Thread, current_thread


class Turn:
    def __init__(self) -> None:
        self.thread = current_thread()
        self.is_cancelled = False

    def check(self) -> None:
        if self.is_cancelled:
            raise CancelledError("the request was cancelled")


class Turns:
    """First come, first served. A turn may be ended by another thread than the one that took it."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._queue: deque[Turn] = deque()

    def wait_for(self, turn: Turn) -> None:
        """Call ``end`` afterwards, also if this raises."""
        with self._changed:
            self._queue.append(turn)
            self._changed.wait_for(lambda: turn.is_cancelled or self._queue[0] is turn)
        turn.check()

    def end(self, turn: Turn) -> None:
        with self._changed:
            if turn in self._queue:
                self._queue.remove(turn)
            self._changed.notify_all()

    def cancel(self, chosen: Callable[[list[Turn]], list[Turn]]) -> bool:
        """Cancel those that ``chosen`` picks from the turns that a thread still waits for."""
        with self._changed:
            turns = chosen([turn for turn in self._queue if not turn.is_cancelled])
            for turn in turns:
                turn.is_cancelled = True
            self._changed.notify_all()
        return bool(turns)

    def cancel_one(self, thread: Thread | None) -> bool:
        """That of ``thread``, or by default the first."""
        return self.cancel(lambda turns: [x for x in turns if thread in (None, x.thread)][:1])
