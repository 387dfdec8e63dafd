"""What a call is expected to change, going by earlier calls. A wrong expectation costs time only."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from surgery._snapshot import Path
from surgery._tree import Attribute, contents, entries, find
from surgery.state.traps import is_container, trappable
from surgery.state.updates import ALL, MISSING, Addresses, Update, value_in

_MOST_NODES = 4096


@dataclass
class Habit:
    """What calls do to one node."""

    #: The slots that they change. ``ALL`` if they add to a container.
    keys: set[Any] = field(default_factory=set)
    #: By how much they last changed each counter or flag.
    steps: dict[Any, int] = field(default_factory=dict)
    #: The slots that a later call reads, and whose values can't be guessed.
    relayed: set[Any] = field(default_factory=set)

    def __or__(self, other: "Habit") -> "Habit":
        return Habit(self.keys | other.keys, self.steps | other.steps, self.relayed | other.relayed)

    def covers(self, key: Any) -> bool:
        return key is ALL or key in self.keys or ALL in self.keys


#: By their ids, the nodes that one call is expected to change.
Expected = dict[int, tuple[Any, Habit]]


class Habits:
    """Those of the calls at one place in a round. They go by path, since a reset makes new objects."""

    def __init__(self) -> None:
        self._habits: dict[Path, Habit] = {}
        self._written: dict[Path, None] = {}

    def written(self, state: Addresses) -> list[Tensor]:
        """The plain tensors that the call is expected to modify in place."""
        return list({id(x): x for x in map(state.follow, self._written) if type(x) is Tensor}.values())

    def forget_writes(self) -> None:
        self._written.clear()

    def expected(self, state: Addresses) -> Expected:
        found: Expected = {}
        for path, habit in self._habits.items():
            if (node := state.follow(path)) is not MISSING:
                found[id(node)] = node, found[id(node)][1] | habit if id(node) in found else habit
        return {id(x): found[id(x)] for x in trappable([node for node, _ in found.values()], state.before)}

    def note(self, state: Addresses, updates: Sequence[Update], written: Sequence[Tensor] = ()) -> None:
        if len(self._written) < _MOST_NODES:
            self._written.update(dict.fromkeys(state.before.paths[id(x)] for x in written))
        for node, key, value in updates:
            path, old = state.before.paths[id(node)], counter(node, key, state.table(node))
            habit = self._at(path)
            habit.keys.add(_as_one(node, key, state))
            if old is not None and type(value) is type(old):
                habit.steps[key] = value - old
            for inner, new in value if key is ALL else [(key, value)]:
                self._note_new((*path, inner), new, state, set())

    def correct(self, state: Addresses, node: Any, key: Any, is_counter: bool) -> bool:
        """A later call has seen a wrong value in that slot. Whether there is something new to try."""
        habit, key = self._at(state.before.paths[id(node)]), _as_one(node, key, state)
        if key not in habit.relayed:
            if not is_counter or key is ALL or key in habit.steps:
                habit.relayed.add(key)
            return True
        if is_counter and key is not ALL:
            habit.relayed.remove(key)
        return False

    def _note_new(self, path: Path, value: Any, state: Addresses, seen: set[int]) -> None:
        """What a call has made, the next one is likely to change."""
        if id(value) in state.before.paths or id(value) in seen or isinstance(value, nn.Module):
            return
        seen.add(id(value))
        if (inside := entries(value)) and not isinstance(value, tuple):
            self._at(path).keys.update(key for key, _ in inside)
        for key, member in inside:
            self._note_new((*path, key), member, state, seen)

    def _at(self, path: Path) -> Habit:
        if path not in self._habits and len(self._habits) >= _MOST_NODES:
            del self._habits[next(iter(self._habits))]
        return self._habits.setdefault(path, Habit())


def _as_one(node: Any, key: Any, state: Addresses) -> Any:
    """The keys that calls add to a container may all differ, so they count as ``ALL``."""
    return (
        ALL if is_container(node) and not isinstance(key, Attribute) and key not in state.table(node) else key
    )


def counter(node: Any, key: Any, table: dict[Any, Any]) -> int | None:
    """The slot's value in ``table``, or the class's default, if that is an integer or a flag."""
    value = table.get(key, getattr(type(node), key.name, None) if isinstance(key, Attribute) else None)
    return value if type(value) in (int, bool) else None


def stored_tensors(expected: Expected) -> Iterator[Tensor]:
    """Those in the slots that are expected to change."""
    slots = ((contents(node), habit) for node, habit in expected.values())
    return find(Tensor, [value_in(held, key) for held, habit in slots for key in habit.keys])
