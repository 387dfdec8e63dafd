"""Keeping the collectives of replicas in one order, although each follows its own data through the model."""

import json
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_
from typing import Protocol
from weakref import WeakValueDictionary, ref

from surgery._names import by_ranks
from surgery.comm.comparison import Disagreement
from surgery.comm.group import Ranks
from surgery.comm.host import Topic, gather_bytes
from surgery.comm.waiting import PeerLost

#: The number of a party, and that of its block or bucket.
Step = tuple[int, int]
#: The steps of a pass, in the stretches between the points where all replicas meet.
Order = list[list[Step]]

_running: "WeakValueDictionary[Ranks, Agenda]" = WeakValueDictionary()


def meet(ranks: Ranks, doing: str, flags: int = 0) -> int:
    """Raise on all ``ranks`` unless they are ``doing`` the same. It returns the flags that any has set."""
    try:
        messages = gather_bytes(Topic.NUMBERS, f"{flags:x} {doing}".encode(), ranks)
    except PeerLost as error:
        raise PeerLost(f"this rank is {doing}, but not all of ranks {list(ranks)} are.\n{error}") from error
    heard = {message: message.decode(errors="replace").partition(" ") for message in set(messages)}
    if any(text != doing for _, _, text in heard.values()):
        lines = by_ranks(zip(ranks, (heard[message][2] for message in messages)))
        raise Disagreement("\n  ".join(["the ranks are out of step, where all must do the same:", *lines]))
    return reduce(or_, (int(number, 16) for number, _, _ in heard.values()))


class Party(Protocol):
    """What gathers the weights of one model, or sums its gradients."""

    def is_running(self) -> bool: ...

    def perform(self, number: int, is_own: bool, /) -> None:
        """Run a step, which this rank may or may not have asked for."""


class Agenda:
    """The collectives of one forward or backward pass, which is expected to repeat the one before.

    A replica goes through the expected steps in order, and takes part in those that it has no use for, such
    as the gather of a block that it skips. Beyond them, the replicas ask each other before each step. So a
    pass that brings nothing new costs one handshake, at its end.

    Args:
        order: That of the pass before. It becomes that of this one.
        replicas: One rank of each. If there is just one, no step needs to be served or announced.
    """

    def __init__(self, order: Order, replicas: Ranks) -> None:
        self._order, self._replicas = order, replicas
        self._parties: list[ref[Party]] = []
        self._stretch = -1
        self._begin_stretch()

    @staticmethod
    def join(order: Order, replicas: Ranks) -> "Agenda":
        """A new one, or that of a pass around this one, since all models' collectives need one order."""
        running = _running.get(replicas) if len(replicas) > 1 else None
        if running is not None and any(map(running._party, range(len(running._parties)))):
            running.finish()
            return running
        _running[replicas] = agenda = Agenda(order, replicas)
        return agenda

    def admit(self, party: Party) -> int:
        """It returns the party's number."""
        self._parties.append(ref(party))
        return len(self._parties) - 1

    def upcoming(self) -> Iterator[Step]:
        return map(self._expected.__getitem__, range(self._next, len(self._expected)))

    def ask(self, step: Step) -> None:
        if len(self._replicas) > 1:
            if not self._serve_until(step):
                self._negotiate(step)
            return
        self._next += next((count for count, each in enumerate(self.upcoming(), 1) if each == step), 0)
        self._run(step, True)

    def finish(self, flags: int = 0) -> int:
        """Serve the other replicas until they have got here too. It returns the flags that any has set."""
        asked = self._asked
        if len(self._replicas) > 1:
            self._serve_until(None)
            while (ends := self._negotiate(None, flags)) is None:
                pass
            asked, flags = (reduce(or_, (int(text, 16) for text in column)) for column in zip(*ends))
        self._expected[:] = [step for at, step in enumerate(self._done) if asked >> at & 1]
        self._begin_stretch()
        return flags

    def _begin_stretch(self) -> None:
        self._stretch += 1
        if self._stretch == len(self._order):
            self._order.append([])
        self._expected, self._next = self._order[self._stretch], 0
        self._done: list[Step] = []
        #: A bit for each of those that this rank has asked for.
        self._asked = 0

    def _party(self, number: int) -> Party | None:
        party = self._parties[number]() if number < len(self._parties) else None
        return party if party is not None and party.is_running() else None

    def _serve_until(self, wanted: Step | None) -> bool:
        for step in self.upcoming():
            self._next += 1
            self._run(step, step == wanted)
            if step == wanted:
                return True
        return False

    def _negotiate(self, wanted: Step | None, flags: int = 0) -> Sequence[Sequence[str]] | None:
        """Run what each replica wants next. Once none wants anything, it returns their last words."""
        own = json.dumps([wanted, [] if wanted else [f"{self._asked:x}", f"{flags:x}"]]).encode()
        heard = list(map(json.loads, set(gather_bytes(Topic.TEXT, own, self._replicas))))
        steps = sorted({(step[0], step[1]) for step, _ in heard if step})
        for step in steps:
            self._run(step, step == wanted)
        return None if steps else [words for _, words in heard]

    def _run(self, step: Step, is_own: bool) -> None:
        self._asked |= is_own << len(self._done)
        self._done.append(step)
        if (party := self._party(step[0])) is not None:
            party.perform(step[1], is_own)
