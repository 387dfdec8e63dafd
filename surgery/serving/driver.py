"""The caller's end of the conversation: it sends operations, runs callbacks, and keeps the ranks alive."""

import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from itertools import count
from types import GeneratorType
from typing import Any

import torch

from surgery.launch.channel import Message
from surgery.launch.pool import RankError
from surgery.serving.ambient import States
from surgery.serving.arguments import Originals
from surgery.serving.callbacks import package_of, stays, warn_of_collecting
from surgery.serving.endpoint import MODEL, Endpoint
from surgery.serving.errors import FROM_CALLER
from surgery.serving.exchange import Exchange
from surgery.serving.log import Entry, Log
from surgery.serving.model import weights_digest
from surgery.serving.ranks import Ranks
from surgery.serving.reference import Description, Handle, Kind, Operation, Reference, refer_to
from surgery.serving.turns import Turn, Turns

#: After one rank's error, the caller waits this long for the others' before it raises.
_GRACE_SECONDS = 1
#: The ranks then get this long to come to rest, or they are taken to be stuck.
_AFTER_ERROR_SECONDS = 10
_AFTER_CANCEL_SECONDS = 30


class Driver(Endpoint):
    """One thread at a time has the turn. If it stops waiting, another thread ends that turn for it.

    Args:
        start: Starts the ranks.
        release: Frees what ``start`` needs. None if that can be called only once.
        front: The class of the reference to the model.
    """

    whereabouts = "on the ranks"

    def __init__(
        self,
        start: Callable[[], Ranks],
        release: Callable[[], None] | None,
        device: torch.device,
        device_type: str,
        timeout: float,
        front: type[Reference],
    ) -> None:
        super().__init__(device, device_type)
        self._start, self._timeout, self._front = start, timeout, front
        self._log = None if release is None else Log()
        self._release = release
        self._ranks: Ranks | None = None
        self._turns, self._numbers, self._process = Turns(), count(1), os.getpid()
        #: The turn whose thread is waiting for the ranks, and its calls, from the outermost in.
        self._turn: Turn | None = None
        self._open: list[Exchange] = []
        self._is_closed = self._is_replaying = False
        #: The packages whose callable objects are the model's business, and no callbacks.
        self.libraries: frozenset[str] = frozenset()
        #: The generators' states as the ranks last had them.
        self._random: States = {}
        #: What the callbacks of this turn have raised, by the number of the call.
        self._raised: dict[Any, Exception] = {}

    def perform(self, operation: Operation) -> Any:
        if os.getpid() != self._process:
            raise RuntimeError(
                "the ranks belong to the process that started them: call parallelize after a fork"
            )
        if (turn := self._turn) is not None and turn.thread is threading.current_thread():
            turn.check()  # this is a callback
            return self._converse(operation)
        turn = Turn()
        try:
            self._check_open()
            self._turns.wait_for(turn)
            self._turn = turn
            self._make_ready()
            return self._converse(operation)
        finally:
            self._end(turn)

    def cancel(self, thread: threading.Thread | None) -> bool:
        if cancelled := self._turns.cancel_one(thread):
            self._wake()
        return cancelled

    def close(self) -> None:
        if os.getpid() == self._process:
            self._is_closed = True
            self._turns.cancel(list)
            self._wake()
            if self._ranks is not None:
                self._ranks.stop()
            if self._log is not None and self._release is not None:
                self._log.close()
                self._release()

    def sit_beside(self, server: Endpoint) -> None:
        """Note that ``server`` is a thread of this process, so the two have the same classes."""
        self.is_beside = server.is_beside = True
        server.classes = self.classes

    def _wake(self) -> None:
        if self._ranks is not None:
            self._ranks.inbox.put((0, Message("wake")))

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("this model is closed, and its ranks have ended")

    def _end(self, turn: Turn) -> None:
        turn.is_cancelled, left_open = True, []
        if self._turn is turn:
            left_open, self._open, self._turn, self._raised = self._open, [], None, {}
        if not left_open:
            self._turns.end(turn)
            return
        settling = threading.Thread(target=self._settle, args=(left_open[0], turn), daemon=True)
        settling.start()
        if self.is_beside:  # until the first rank rests, it draws from this process's generators
            settling.join(_AFTER_CANCEL_SECONDS)

    def _make_ready(self) -> None:
        """Start the ranks if there are none, and have them repeat the changes to the model."""
        self._check_open()
        if self._ranks is None:
            self._ranks = self._start()
        if not self._ranks.is_stopped:
            return
        if self._log is None:
            raise RuntimeError("the ranks have ended, and only their launcher can start them again")
        self._log.add(self._origins())
        if gap := self._log.gap:
            raise RuntimeError(f"the ranks have ended, and new ones would serve an older model: {gap}")
        self._ranks, self._is_replaying = self._start(), True
        try:
            self._check_open()
            for message in self._log:
                self._wait_for(exchange := Exchange(message, self._ranks.size))
                if exchange.failures:
                    raise RuntimeError(
                        f"the ranks were restarted, but the model can't be restored: {exchange.call.name} "
                        "has failed"
                    ) from self._error(exchange)
            if self.references[MODEL]._surgery_query(weights_digest) != self._log.weights:
                raise RuntimeError(
                    "the ranks were restarted, but the model can't be restored: its weights have come out "
                    "differently. Has a file changed since they were loaded from it?"
                )
        except BaseException:
            self._ranks.stop()
            raise
        finally:
            self._is_replaying = False

    def _converse(self, operation: Operation) -> Any:
        assert self._ranks is not None
        kind, number, used = operation.kind, next(self._numbers), list[Handle]()
        if kind is Kind.CHANGE:
            warn_of_collecting((operation.args, operation.kwargs))
        staying = (lambda _: False) if kind is Kind.CHANGE else partial(stays, self.libraries)
        message, nodes = self.pack_call(number, operation, staying, used)
        if not self._open:
            folder = None if self.is_beside else os.getcwd()
            call = message.content._replace(live=frozenset(self.references), folder=folder)
            message = message._replace(content=call)
        exported = {key: value for key, value in self.objects.items() if key[0] == number}
        entry = Entry(message, [handle.origin for handle in used if handle.origin], exported)
        with self.sharing_generators(number, nodes):
            self._wait_for(exchange := Exchange(message, self._ranks.size, entry, nodes))

        reply = exchange.answers[min(exchange.answers)]
        try:
            self._adopt(reply.content.random)
            result = self.outcome(reply, kind, nodes)
        finally:
            if exchange.is_answered:
                self._record(exchange)
        if exchange.failures:
            raise self._error(exchange)
        for key, reference in self.references.items() if kind is not Kind.REQUEST else ():
            if key[0] == number and not isinstance(reference, Iterator):  # that would begin again
                reference._surgery_handle.origin = entry
        return result

    def _wait_for(self, exchange: Exchange) -> None:
        """Make the call, and serve the ranks' own. It is left open if some ranks fail while others go on."""
        assert self._ranks is not None and self._turn is not None
        ranks, turn, is_outermost, deadline = self._ranks, self._turn, not self._open, None
        self._random = exchange.call.random
        self._open.append(exchange)
        try:
            ranks.send(exchange.message)
            while not exchange.is_answered:
                turn.check()
                if not self._receive(ranks, exchange, deadline):
                    break
                if exchange.is_asked:
                    self._call_back(ranks, exchange, turn)
                    deadline = None
                elif exchange.failures and is_outermost:
                    deadline = min(deadline or float("inf"), time.monotonic() + _GRACE_SECONDS)
                elif exchange.is_deadlocked:
                    break
                elif deadline is None and exchange.has_waiting_ranks:
                    deadline = time.monotonic() + self._timeout
            if not exchange.is_answered and not (exchange.failures and is_outermost):
                ranks.stop(str(error := exchange.disagreement()))
                raise error
        except BaseException:
            turn.is_cancelled = True  # also if a callback catches this
            if self._is_closed:
                raise CancelledError("the model was closed during the request") from None
            raise
        if exchange.is_answered:
            self._open.pop()
            if not exchange.is_in_step:
                ranks.stop(str(exchange.disagreement()))

    def _receive(self, ranks: Ranks, exchange: Exchange, deadline: float | None) -> bool:
        """Take one message, unless the deadline passes."""
        try:
            rank, message = ranks.inbox.get(timeout=deadline and max(0, deadline - time.monotonic()))
        except queue.Empty:
            return False
        if message.kind in ("stdout", "stderr"):
            with suppress(OSError, ValueError):  # the stream is closed
                print(message.content, end="", file=getattr(sys, message.kind), flush=True)
        elif message.kind == "call":
            exchange.asking[rank] = message
        elif message.kind == "answer":
            if message.content.number == exchange.call.number:
                exchange.answers[rank] = message
                exchange.asking.pop(rank, None)
        elif message.kind != "wake":
            told = {other: x.traceback for other, x in exchange.failures.items() if not x.is_echo}
            ranks.stop(str(error := RankError(told | {rank: message.content or "it has been closed"})))
            raise error
        return True

    def _call_back(self, ranks: Ranks, exchange: Exchange, turn: Turn) -> None:
        message, exchange.asking = exchange.asking[0], {}
        number = message.content.number

        def run(operation: Operation) -> Any:
            originals = Originals([node for each in self._open for node in each.nodes])
            try:
                result = operation.function(*operation.args, **operation.kwargs)
                if (changed := originals.changed()) is not None:
                    raise RuntimeError(
                        f"{operation.name} has changed a {type(changed).__name__} among the arguments of the "
                        "running request, but the ranks work on copies of those. Return the new value, or "
                        "assign it to an attribute of the model"
                    )
                return result
            except Exception as error:
                self._raised[number] = error
                raise

        self._adopt(message.content.random)
        reply = self.answer(message, run)
        if turn.is_cancelled and number in self._raised:
            raise self._raised[number]
        turn.check()
        self._random = reply.content.random
        ranks.send(reply)

    def _settle(self, exchange: Exchange, turn: Turn) -> None:
        """See the ranks to the end of a call that nobody waits for, or stop them."""
        assert self._ranks is not None
        ranks = self._ranks
        # A launcher's ranks can't be replaced, so those are waited for as long as they are all busy.
        deadline = None if self._log is None else time.monotonic() + _AFTER_CANCEL_SECONDS
        has_begun_to_end = False
        try:
            ranks.send(Message("cancel"))
            while not exchange.is_answered and not ranks.is_stopped:
                if exchange.failures and not has_begun_to_end:
                    deadline, has_begun_to_end = time.monotonic() + _AFTER_ERROR_SECONDS, True
                if not self._receive(ranks, exchange, deadline):
                    ranks.stop(str(exchange.disagreement()))
            if exchange.is_answered:
                self._record(exchange)
                if not exchange.is_in_step:
                    ranks.stop(str(exchange.disagreement()))
        except RankError:
            pass
        finally:
            self._turns.end(turn)

    def _record(self, exchange: Exchange) -> None:
        """Log the call if it has changed the model, or else the changes that its callbacks have made."""
        call, answer = exchange.call, exchange.answers[0].content
        has_failed = any(not raised.is_late for raised in exchange.failures.values())
        changes = (
            [exchange.entry] if exchange.entry and answer.is_change and not has_failed else exchange.changes
        )
        if changes and answer.weights is not None:
            changes[-1].weights = answer.weights
        if self._open:
            if not call.sets_a_flag:
                self._open[-1].changes += changes
            return
        if (log := self._log) is not None and not self._is_closed:
            if changes:
                log.add([*self._origins(), *changes])
            elif answer.has_written:
                log.gap = f"{call.name} has written to its weights or buffers"
        self.keep_only(answer.live.union(log.exported if log else ()))

    def _origins(self) -> list[Entry]:
        """After a change, the same read may give another object. So all that are in use go before it."""
        return [x._surgery_handle.origin for x in self.references.values() if x._surgery_handle.origin]

    def _adopt(self, states: States) -> None:
        """Only those that the ranks have used, since other threads may have used the rest."""
        if not self._is_replaying:
            used = {name: state for name, state in states.items() if state != self._random.get(name)}
            self.adopt_random_states(used)

    def _error(self, exchange: Exchange) -> Exception:
        rank = exchange.culprit or 0
        error = self.error_in(exchange.answers[rank], rank)
        if (own := self._raised.get(vars(error).pop(FROM_CALLER, None))) is not None:
            return own
        error.__cause__ = RankError(exchange.tracebacks())
        return error

    def describe(self, value: Any) -> Description:
        """On the ranks, a callback is an instance of the nearest class of its own that they have."""
        if isinstance(value, GeneratorType):
            return Description.of(value, GeneratorType)
        known = (
            cls for cls in type(value).__mro__ if id(cls) in self.shared or package_of(cls) in self.libraries
        )
        return Description.of(value, next(known, None))

    def new_reference(self, handle: Handle) -> Any:
        if handle.key != MODEL:
            handle.keeps = self.references.get(MODEL)
            return refer_to(handle)
        front = refer_to(handle, self._front)
        weakref.finalize(front, self.close)
        return front
