"""Letting one thread at a time talk to the other ranks.

A call waits for another thread's call over the same ranks. It must not wait for anything else, since another
rank may have let the two in the other way round. So it says in its handshake that it can't go on. A backward
pass has no handshake, and waits for any call.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Condition, Thread, current_thread
from time import monotonic
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import nn

from surgery._torch import after_backward, backward_id
from surgery.comm.world import job_timeout

ADVICE = (
    "Threads that use the same ranks must make their calls and backward passes one after another, and in the "
    "same order on every rank: hand the work to one thread."
)

_PATIENCE_SECONDS = 0.5

_changed = Condition()
#: The queues that have let a thread in, with that thread. Those of calls that will be refused are left out.
_talking: dict["Queue", Thread] = {}
_open_graphs: WeakSet["Graph"] = WeakSet()
#: By id. Only autograd refers to one, so it is gone if its backward pass raises.
_backwards: WeakValueDictionary[int, "_Backward"] = WeakValueDictionary()


class Queue:
    """The threads that make calls over one set of ranks.

    Attributes:
        obstacle: Why the call that has been let in must be refused, if it must.
        has_switched: Whether several threads have made calls.
        is_kept: Whether the latest thread has left work open, for which it is given a moment to come back.
    """

    def __init__(self) -> None:
        self.obstacle: str | None = None
        self.has_switched = self.is_kept = False
        self._thread: Thread | None = None
        self._owners: list[Any] = []
        self._left_at = 0.0

    @contextmanager
    def admitted(self, name: str, owner: Any = None) -> Iterator[None]:
        """Wait until no other thread is inside. One that is inside may enter again."""
        if backward_id() != -1:  # a checkpoint recomputes the call, on whichever thread autograd has chosen
            yield
            return
        me = current_thread()
        with _changed:
            if self._thread not in (None, me):
                _wait(name, lambda: self._is_free_for(me, name, owner))
                self.has_switched = True
            if not self._owners:
                self._thread, self.obstacle = me, _obstacle(me)
                if self.obstacle is None:
                    _talking[self] = me
            self._owners.append(owner)
        try:
            yield
        finally:
            with _changed:
                self._owners.pop()
                if not self._owners:
                    _talking.pop(self, None)
                    self.obstacle, self._left_at = None, monotonic()
                    _changed.notify_all()

    def _is_free_for(self, me: Thread, name: str, owner: Any) -> bool:
        if not self._owners:
            return not self.is_kept or monotonic() > self._left_at + _PATIENCE_SECONDS
        running = self._owners[0]
        is_awaited = isinstance(running, nn.Module) and owner is not running and _is_waiting(self._thread)
        if is_awaited and any(owner is module for module in running.modules()):
            raise RuntimeError(
                f"{name} was called on another thread than the {type(running).__name__} around it, which is "
                "waiting. Call a rewritten model's modules on the thread that calls the model."
            )
        return False


class Graph:
    """What autograd has recorded of one call. It is the hook before the last nodes, which keep it alive."""

    def __init__(self, on_backward: Callable[[], None]) -> None:
        self.thread, self._on_backward, self._latest = current_thread(), on_backward, -1
        with _changed:
            _open_graphs.add(self)

    def __call__(self, _: Any) -> None:
        if self._latest == (running := backward_id()):
            return
        self._latest, me = running, current_thread()
        with _changed:
            _wait("a backward pass", lambda: {me}.issuperset(_talking.values()))
            if any(key != running and other.thread is not me for key, other in _backwards.items()):
                raise RuntimeError(f"two threads are going backward at once. {ADVICE}")
            _open_graphs.discard(self)
            if running not in _backwards:
                after_backward(_backwards.setdefault(running, _Backward(me, running)))
            self._on_backward()


class _Backward:
    def __init__(self, thread: Thread, number: int) -> None:
        self.thread, self.number = thread, number

    def __call__(self) -> None:
        with _changed:
            del _backwards[self.number]


def _obstacle(me: Thread) -> str | None:
    if not {me}.issuperset(_talking.values()):
        return "another thread is in a call over other ranks"
    if any(backward.thread is not me for backward in _backwards.values()):
        return "another thread is in a backward pass"
    if torch.is_grad_enabled() and _has_open_graph(me):
        return (
            "another thread has a result that it may still go backward through (is torch.no_grad() missing?)"
        )
    return None


def _has_open_graph(me: Thread) -> bool:
    """Whether another thread has one. A result that only a reference cycle holds does not count."""

    def found() -> bool:
        return any(x.thread is not me and x.thread.is_alive() for x in _open_graphs)

    if found():
        gc.collect()
    return found()


def _wait(name: str, is_free: Callable[[], bool]) -> None:
    start = monotonic()
    while not is_free():
        if monotonic() - start > job_timeout().total_seconds():
            raise RuntimeError(f"{name} has waited in vain for another thread's call to end. {ADVICE}")
        _changed.wait(_PATIENCE_SECONDS)


def _is_waiting(thread: Thread | None) -> bool:
    """As a model does that has handed one of its modules to another thread."""
    frame = sys._current_frames().get(getattr(thread, "ident", 0))
    return frame is not None and frame.f_globals.get("__name__") == "threading"
