"""A call's changes slot by slot, so that those of calls on different ranks can be merged."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import Any, NamedTuple

from torch import Tensor, nn

from surgery._code import Name, remove, store
from surgery._snapshot import Entries, Path, Snapshot, is_same, set_contents
from surgery._torch import MEMBER_ATTRIBUTES
from surgery._tree import ATOMS, Attribute, contents
from surgery.comm.objects import Message, pack, unpack
from surgery.state.effects import Diverged
from surgery.state.watch import HOOKS, Change


class Mark(Enum):
    #: The value of a slot that does not exist.
    MISSING = 0
    #: The key of all of a node's contents at once. The value is a tuple of its entries.
    ALL = 1


MISSING, ALL = Mark.MISSING, Mark.ALL

#: A node's id, and a key in it.
Slot = tuple[int, Any]
#: A path for other ranks. Each step has the key, its position and the node's length.
Address = tuple[tuple[Any, int, int], ...]


class Update(NamedTuple):
    node: Any
    key: Any
    value: Any

    @staticmethod
    def now(node: Any, key: Any) -> "Update":
        """The one that gives the slot its present value."""
        return Update(node, key, value_in(contents(node), key))

    @property
    def slot(self) -> Slot:
        return id(self.node), self.key

    def apply(self) -> None:
        if self.key is ALL:
            set_contents(self.node, list(self.value))
        elif self.value is not MISSING:
            store(self.node, self.key, self.value)
        elif isinstance(self.key, Name) or self.key in dict(contents(self.node)):
            remove(self.node, self.key)


def value_in(entries: Entries, key: Any) -> Any:
    return tuple(entries) if key is ALL else dict(entries).get(key, MISSING)


def updates_since(before: Snapshot) -> list[Update]:
    """A list that has another length, or a dict in another order, is updated as a whole."""
    updates = []
    for node, old, new in before.changes():
        if isinstance(node, (list, deque)) and len(old) == len(new):
            updates += [Update(node, i, x) for (i, x), (_, was) in zip(new, old) if not is_same(x, was)]
        elif (change := Change.between(node, old, new)).removed is None:
            updates.append(Update(node, ALL, tuple(new)))
        else:
            updates += [Update(node, key, MISSING) for key in change.removed]
            updates += [Update(node, key, value) for key, value in change.entries]
    return updates


class Addresses:
    """Names the objects of a snapshot to ranks that have taken the same one, whatever has changed since.

    Libraries put ``id()`` into keys. So where a dict lacks a key, the position counts.
    """

    def __init__(self, before: Snapshot) -> None:
        self.before = before
        self._tables: dict[int, dict[Any, Any]] = {}

    def table(self, node: Any) -> dict[Any, Any]:
        """What ``node`` held."""
        if id(node) not in self._tables:
            self._tables[id(node)] = dict(self.before.entries_of(node))
        return self._tables[id(node)]

    def follow(self, path: Path) -> Any:
        """The object at a path of this rank's, or ``MISSING``."""
        node = self.before.root
        for key in path:
            node = self.table(node).get(key, MISSING)
        return node

    def of(self, value: Any) -> Address:
        node, steps = self.before.root, []
        for key in self.before.paths[id(value)]:
            table = self.table(node)
            steps.append((_portable(key), [*table].index(key), len(table)))
            node = table[key]
        return tuple(steps)

    def at(self, address: Address) -> Any:
        node = self.before.root
        for key, position, length in address:
            table = self.table(node)
            if key in table:
                node = table[key]
            elif isinstance(node, dict) and len(table) == length and address[0][0] != HOOKS:
                node = [*table.values()][position]
            else:
                raise Diverged("it changed something that only some of the ranks have")
        return node

    def name(self, node: Any, key: Any = ALL) -> str:
        return name_of((*self.before.paths.get(id(node), ("a tensor",)), key))

    def pack(self, updates: Sequence[Update], behind: Callable[[Any], Any] = lambda x: x) -> Message:
        """The message's tensors are the new ones. ``behind`` gives the object that a value stands for.

        Raises:
            TypeError: If something new can't be pickled.
        """

        def refer(value: Any) -> Any:
            is_old = id(value := behind(value)) in self.before.paths and type(value) is not tuple
            if not is_old and (type(value) is object or isinstance(value, nn.Module)):
                raise TypeError("a copy of a sentinel or of a module can't stand for it")
            return (self.of(value),) if is_old else None

        dicts = {id(node): node for node, _, _ in updates if isinstance(node, dict)}
        return pack((updates, [(node, self._keys(node)) for node in dicts.values()]), refer)

    def unpack(self, data: bytes, tensors: Sequence[Tensor]) -> list[Update]:
        """Raises ``Diverged`` if they don't fit this rank's state."""
        updates: list[Update]
        updates, dicts = unpack(Message(data, tensors), lambda token: self.at(token[0]))
        if any(MISSING in keys or keys != self._keys(node) for node, keys in dicts):
            raise Diverged("it changed a dict whose keys differ from rank to rank")
        return updates

    def outline(self, updates: Iterable[Update]) -> str:
        """Equal on ranks that have changed the same slots."""
        slots = ([*(_named(key, i) for key, i, _ in self.of(x.node)), _portable(x.key)] for x in updates)
        return repr(sorted(map(repr, slots)))

    def _keys(self, node: Any) -> list[Any]:
        return list(map(_portable, self.table(node)))


def _portable(key: Any) -> Any:
    is_portable = MISSING not in map(_portable, key) if isinstance(key, tuple) else isinstance(key, ATOMS)
    return key if is_portable else MISSING


def _named(key: Any, position: int) -> Any:
    """Attributes go by their names, and items by their positions."""
    return key if isinstance(key, tuple) else position


def name_of(path: Path) -> str:
    """As a user would write it."""
    name, is_member = "model" if path[0] == "module" else path[0], False
    for key in path[1:]:
        is_named = isinstance(key, (Attribute, Name))
        if is_named and key[0] in MEMBER_ATTRIBUTES:
            is_member = True
        elif key is not ALL:
            name += (
                f".{key[0]}"
                if is_named
                else f".{key}"
                if is_member
                else f"[{key!r}]" * isinstance(key, ATOMS)
            )
            is_member = False
    return name
