"""Starting a call before the earlier ones, on other ranks, have left the state that it should start from.

Its reads of the slots that those are expected to change are trapped. A counter is guessed. Other values
are relayed by the rank that makes them, as it goes from block to block. Afterwards each read is checked
against what the earlier calls really left.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from sys import maxsize
from typing import Any, NamedTuple

from torch import Tensor, nn

from surgery._snapshot import Snapshot, describe, is_same
from surgery._torch.compiler import uncompiled
from surgery._tree import ATOMS, Attribute, contents
from surgery.comm.objects import Link, Message
from surgery.sharding.region import gathered
from surgery.state.effects import Diverged
from surgery.state.habits import Expected, Habit, counter
from surgery.state.traps import behind, trappable
from surgery.state.updates import ALL, Addresses, Slot, Update, value_in

#: How far a call has come, before its first block and after its end.
START, END = -1, maxsize


@contextmanager
def progress_of(model: nn.Module, listener: Callable[[int], None]) -> Iterator[None]:
    """Inside, ``listener`` gets the number of each of the model's blocks that is entered."""

    @uncompiled
    def hook(number: int, *_: Any) -> None:
        listener(number)

    with ExitStack() as stack:
        for number, block in enumerate(_blocks(model, set())):
            stack.enter_context(block.register_forward_pre_hook(partial(hook, number)))
        yield


def _blocks(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    """The members of the outermost lists, but for single layers."""
    members = [child for child in module.children() if child not in seen]
    seen.update(members)
    is_stack = isinstance(module, (nn.ModuleList, nn.Sequential)) and len(members) > 1
    for child in members:
        if is_stack and next(child.children(), None) is not None:
            yield child
        else:
            yield from _blocks(child, seen)


def relayed_slots(expected: Expected) -> list[tuple[Any, Any]]:
    keys = ((node, [ALL] if ALL in habit.relayed else habit.relayed) for node, habit in expected.values())
    # Sorted, since a sharded value is gathered.
    return [(node, key) for node, relayed in keys for key in sorted(relayed, key=repr)]


class Sender:
    """Tells the ``targets`` how far this rank's call has come, and what it has put into the relayed slots."""

    def __init__(self, expected: Expected, state: Addresses, link: Link, targets: Sequence[int]) -> None:
        self._state, self._link, self._targets = state, link, targets
        self._slots = relayed_slots(expected)
        self._seen = {
            (id(node), key): value_in(state.before.entries_of(node), key) for node, key in self._slots
        }
        #: The number of each slot's latest value that was sent, and a copy of it.
        self._sent: dict[Slot, tuple[int, Update]] = {}
        self._count = 0

    def report(self, progress: int) -> None:
        news = []
        for update in (Update.now(node, key) for node, key in self._slots):
            if not _alike(update.value, self._seen[update.slot], is_same):
                self._seen[update.slot] = update.value
                with suppress(TypeError):  # it is not sent, so a call that reads it is made again
                    news.append(update._replace(value=self._copy(update.value)))
        self._send(progress, news)

    def end(self) -> set[int]:
        """The last report. It returns the numbers of the values that have stayed as they were sent."""
        finals = (Update.now(sent.node, sent.key) for _, sent in self._sent.values())
        stayed = [x for x in finals if _alike(x.value, self._sent[x.slot][1].value, _is_equal)]
        self._seen.update((x.slot, x.value) for x in stayed)
        first = self._count
        self.report(END)
        return {self._sent[x.slot][0] for x in stayed} | {*range(first, self._count)}

    def abandon(self) -> None:
        self._send(END, [])

    def _send(self, progress: int, news: list[Update]) -> None:
        data, tensors = self._state.pack(news, behind) if news else (b"", ())
        for update in news:
            self._sent[update.slot], self._count = (self._count, update), self._count + 1
        for target in self._targets:
            self._link.send(Message(pickle.dumps((progress, len(news), data)), tensors), target)

    def _copy(self, value: Any) -> Any:
        """A copy of a new object that can change would part from the other references to it."""
        if type(value) is tuple:
            return tuple(map(self._copy, value))
        if isinstance(value, (*ATOMS, Attribute, type(ALL))) or id(behind(value)) in self._state.before.paths:
            return value
        if not isinstance(value, Tensor):
            raise TypeError(type(value).__name__)
        return gathered(value).clone()


def _alike(a: Any, b: Any, compare: Callable[[Any, Any], bool]) -> bool:
    if isinstance(a, tuple) and type(a) is type(b):
        return len(a) == len(b) and all(_alike(x, y, compare) for x, y in zip(a, b))
    return compare(behind(a), behind(b))


def _is_equal(a: Any, b: Any) -> bool:
    are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return is_same(a, b) or (are_tensors and describe(a) == describe(b) and a.equal(b))


class Receiver:
    """The reports of the ``Sender`` on the rank with index ``source``."""

    def __init__(self, state: Addresses, link: Link, source: int) -> None:
        self._state, self._link, self._source = state, link, source
        self._progress, self._count = START, 0
        self.values: dict[Slot, tuple[int, Update]] = {}

    def wait_until_past(self, progress: int) -> None:
        while self._progress <= progress:
            message = self._link.receive(self._source)
            self._progress, count, data = pickle.loads(message.data)
            with suppress(Diverged):
                news = self._state.unpack(data, message.tensors) if count else []
                self.values.update((x.slot, (number, x)) for number, x in enumerate(news, self._count))
            self._count += count

    def drain(self) -> None:
        self.wait_until_past(END - 1)


class _Loan(NamedTuple):
    """A value that was put in place for the call ``turn``. It has a ``number`` unless it is a guess."""

    turn: int
    number: int | None
    update: Update


class Foresight:
    """The listener of a call that starts from ``before``, without the changes of the ``earlier`` calls."""

    def __init__(self, earlier: Sequence[tuple[Expected, Receiver | None]], before: Snapshot) -> None:
        self._earlier, self.progress = earlier, START
        nodes = {key: node for expected, _ in earlier for key, (node, _) in expected.items()}
        self.nodes = {id(node): node for node in trappable(list(nodes.values()), before)}
        self._touched: dict[int, set[Any]] = {}
        self._reads: set[Slot] = set()
        self._writes: dict[Slot, None] = {}
        self._loans: dict[Slot, _Loan] = {}

    def __call__(self, node: Any, key: Any, reads: bool, writes: bool) -> None:
        touched = self._touched.setdefault(id(node), set())
        if key not in touched and ALL not in touched:
            for turn, (expected, _) in enumerate(self._earlier):
                if id(node) in expected:
                    self._borrow(turn, *expected[id(node)], key if reads else (), touched)
            if reads:
                self._reads.add((id(node), key))
        touched.add(key)
        if writes:
            self._writes[id(node), key] = None

    def _borrow(self, turn: int, node: Any, habit: Habit, read: Any, touched: set[Any]) -> None:
        if ALL in habit.relayed:
            keys: Any = [] if touched else [ALL]
        else:
            keys = (habit.relayed | habit.steps.keys()) - touched if read is ALL else [read]
        for key in keys:
            loan, receiver = None, self._earlier[turn][1]
            if key in habit.relayed and receiver is not None:
                receiver.wait_until_past(self.progress)
                if (id(node), key) in receiver.values:
                    loan = _Loan(turn, *receiver.values[id(node), key])
            elif key in habit.steps and (old := counter(node, key, dict(contents(node)))) is not None:
                loan = _Loan(turn, None, Update(node, key, type(old)(old + habit.steps[key])))
            if loan is not None:
                self._loans[id(node), key] = loan
                loan.update.apply()

    def completed(self, updates: list[Update]) -> list[Update]:
        """With the writes that left a slot as it was here, since an earlier call may have changed it."""
        found = {update.slot: update for update in updates}
        self._reads.update(found.keys() - self._writes.keys())  # by an alias, which may have read too
        for node, key in (*self._loans, *self._writes):
            key = ALL if ALL in self._touched[node] and not isinstance(key, Attribute) else key
            if (node, key) not in found and (node, ALL) not in found:
                found[node, key] = Update.now(self.nodes[node], key)
        return list(found.values())

    def mistakes(
        self, updates: Sequence[Sequence[Update]], stayed: Sequence[set[int]]
    ) -> list[tuple[int, Update]]:
        """Given what each earlier call did: the turns and the updates that this call should have seen."""
        latest = {update.slot: (turn, update) for turn, each in enumerate(updates) for update in each}
        found = [(turn, update) for turn, update in latest.values() if self._has_missed(turn, update)]
        for slot, (turn, number, update) in self._loans.items():
            if slot not in latest if number is None else number not in stayed[turn]:
                found.append((turn, update))
        return list({update.slot: (turn, update) for turn, update in found}.values())

    def _has_missed(self, turn: int, update: Update) -> bool:
        node = id(update.node)
        if loan := self._loans.get(update.slot) or self._loans.get((node, ALL)):
            return not is_same(loan.update.value, update.value) if loan.number is None else loan.turn < turn
        if node not in self.nodes:
            return True
        if update.key is ALL:
            return node in self._touched or any(slot[0] == node for slot in self._reads)
        return update.slot in self._reads or (node, ALL) in self._reads
