"""The state that a call can see and change: its arguments, and the attributes of the model.

Some passes take a snapshot of the model in every call. So it is walked a level at a time, with ``map`` and
``itertools``, and Python runs only for each level, for unusual containers and for what has changed.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, KeysView, Mapping, Sequence
from enum import IntEnum
from functools import cached_property, partial
from io import IOBase
from itertools import accumulate, chain, compress, count, filterfalse, repeat
from operator import attrgetter, is_, is_not, itemgetter, ne, not_, or_
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from surgery._classes import per_class
from surgery._code import Hooks, code_contents, is_code, is_followed, look_up, remove, store
from surgery._rng import RNG, is_generator
from surgery._torch import HOOK_ATTRIBUTES
from surgery._tree import ATOMS, Attribute, contents, is_closed

#: The keys that lead from the root to a node.
Path = tuple[Any, ...]
Entries = list[tuple[Any, Any]]

_MOST_ARRAY_BYTES = 1 << 16
_FUNCTIONS = FunctionType, BuiltinFunctionType, MethodType, MethodDescriptorType, partial, type
_NO_HOOKS = dict.fromkeys(HOOK_ATTRIBUTES)


def set_contents(node: Any, new: Entries) -> None:
    if isinstance(node, (list, deque)):
        node.clear()
        node.extend(value for _, value in new)
        return
    if is_code(type(node)) and not isinstance(node, partial):  # most of its members are read-only
        now, wanted = dict(code_contents(node)), dict(new)
        gone, new = (
            [*(now.keys() - wanted.keys())],
            [(k, x) for k, x in new if k not in now or now[k] is not x],
        )
    else:
        gone = [key for key, _ in contents(node)]
    for key in gone:
        remove(node, key)
    for key, value in new:
        store(node, key, value)


def follow(node: Any, path: Path) -> Any:
    for key in path:
        node = look_up(node, key)
    return node


def describe(leaf: Any) -> Any:
    """What must be equal for two values to steer a model alike."""
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device.type
    return (type(leaf), leaf) if isinstance(leaf, ATOMS) else type(leaf)


def refill(node: Any, members: Any) -> None:
    """Give a set or an array other contents."""
    if isinstance(node, set):
        node.clear()
        node.update(members)
    else:
        node[...] = members


class _Kind(IntEnum):
    """How the entries that ``contents`` gives are read from many objects of one class at once."""

    ATOM = 0
    CLOSED = 1
    SEQUENCE = 2
    DICT = 3
    MODULE = 4
    OBJECT = 5
    #: One by one.
    OTHER = 6
    CODE = 7


@per_class
def _kind(cls: type) -> _Kind:
    if issubclass(cls, ATOMS):
        return _Kind.ATOM
    if issubclass(cls, (tuple, list, deque)):
        return _Kind.SEQUENCE
    if issubclass(cls, nn.Module):
        return _Kind.MODULE
    if cls is dict:
        return _Kind.DICT
    if is_closed(cls):
        return _Kind.CLOSED
    if issubclass(cls, dict) or any(vars(base).get("__slots__") for base in cls.__mro__):
        return _Kind.OTHER
    return _Kind.OBJECT if cls.__dictoffset__ else _Kind.CLOSED


@per_class
def _kind_in_code(cls: type) -> _Kind:
    if is_code(cls) or cls is Hooks:
        return _Kind.DICT if cls is Hooks else _Kind.CODE
    return _kind(cls) if is_followed(cls) else _Kind.CLOSED


@per_class
def _special(cls: type) -> Any:
    """What a snapshot lists an object of this class as, if it does."""
    if is_generator(cls) or cls.__name__ == "ndarray":
        return RNG if is_generator(cls) else "ndarray"
    kinds = () if issubclass(cls, IOBase) else (Tensor, set, Iterator)
    return next((base for base in kinds if issubclass(cls, base)), None)


class _Batch:
    """Containers of one kind as they were. Their keys and values follow one another in flat lists."""

    def __init__(self, kind: _Kind, nodes: list[Any]) -> None:
        self.kind, self.nodes = kind, nodes
        self._contents = code_contents if kind is _Kind.CODE else contents
        lengths, keys, values = self._read()
        self.lengths, self.keys, self.values = list(lengths), list(keys), list(values)
        #: The values, with None for a module's tables of hooks.
        self.members = self.values
        if kind is _Kind.MODULE:
            self.members = list(map(_NO_HOOKS.get, self.keys, self.values))

    def _read(self) -> tuple[Iterable[int], Iterable[Any], Iterable[Any]]:
        nodes, flat = self.nodes, chain.from_iterable
        if self.kind is _Kind.SEQUENCE:
            return map(len, nodes), flat(map(range, map(len, nodes))), flat(nodes)
        if self.kind >= _Kind.OTHER:
            entries = list(map(self._contents, nodes))
            return map(len, entries), map(itemgetter(0), flat(entries)), map(itemgetter(1), flat(entries))
        tables: list[Any] = nodes if self.kind is _Kind.DICT else list(map(vars, nodes))
        return map(len, tables), flat(tables), flat(map(dict.values, tables))

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(self.lengths, initial=0))

    @cached_property
    def positions(self) -> dict[int, int]:
        """By its id, where each value first occurs."""
        return dict(zip(map(id, reversed(self.members)), reversed(range(len(self.members)))))

    @cached_property
    def indices(self) -> dict[int, int]:
        """By its id, each node's place in the batch."""
        return dict(zip(map(id, self.nodes), count()))

    def entries_of(self, node: Any) -> Entries:
        index = self.indices[id(node)]
        return self._entries(slice(*self._starts[index : index + 2]))

    def flat_contents(self) -> tuple[list[Any], list[Any]]:
        """The keys and the values, but for hooks."""
        if self.kind is not _Kind.MODULE:
            return self.keys, self.values
        wanted = list(map(not_, map(HOOK_ATTRIBUTES.__contains__, self.keys)))
        return list(compress(self.keys, wanted)), list(compress(self.values, wanted))

    def slot(self, position: int) -> tuple[Any, Any]:
        """The node that a value was in, and its key there."""
        return self.nodes[bisect_right(self._starts, position) - 1], self._key(self.keys[position])

    def slots_holding(self, ids: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Node, key and value, wherever a node held an object with one of these ids."""
        for position in compress(count(), map(ids.__contains__, map(id, self.members))):
            yield *self.slot(position), self.members[position]

    def changes(self) -> Iterator[tuple[Any, Entries, Entries]]:
        lengths, keys, values = map(list, self._read())
        if lengths == self.lengths and all(map(is_, values, self.values)) and keys == self.keys:
            return
        old, new = (_runs(sizes) for sizes in (self.lengths, lengths))
        other_keys = map(ne, map(self.keys.__getitem__, old), map(keys.__getitem__, new))
        pairs = map(self.values.__getitem__, old), map(values.__getitem__, new)
        other_values = map(any, map(map, repeat(is_not), *pairs))
        for node, run in compress(zip(self.nodes, old), map(or_, other_keys, other_values)):
            was, now = self._entries(run), self._contents(node)
            if len(was) != len(now) or not all(
                k == key and is_same(a, b) for (k, a), (key, b) in zip(was, now)
            ):
                yield node, was, now

    def _entries(self, run: slice) -> Entries:
        hidden = HOOK_ATTRIBUTES if self.kind is _Kind.MODULE else ()
        return [(self._key(key), x) for key, x in zip(self.keys[run], self.values[run]) if key not in hidden]

    def _key(self, key: Any) -> Any:
        return Attribute(key) if self.kind in (_Kind.MODULE, _Kind.OBJECT) else key


def _runs(lengths: Sequence[int]) -> list[slice]:
    return list(map(slice, accumulate(lengths, initial=0), accumulate(lengths)))


class _Paths(Mapping[int, Path]):
    """By the id of each object that ``batches`` hold. A path is worked out when it is asked for."""

    def __init__(
        self, numbers: dict[int, int], inherited: int, batches: list[_Batch], root: dict[int, Path]
    ) -> None:
        self._numbers, self._inherited, self._batches, self._known = numbers, inherited, batches, root

    def __getitem__(self, key: int) -> Path:
        if key not in self._known:
            if (number := self._numbers[key]) < self._inherited:
                return 0, number
            batch = next(batch for batch in self._batches if key in batch.positions)
            parent, step = batch.slot(batch.positions[key])
            self._known[key] = (*self[id(parent)], step)
        return self._known[key]

    def __contains__(self, key: object) -> bool:
        return key in self._numbers

    def __iter__(self) -> Iterator[int]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def keys(self) -> KeysView[int]:
        return self._numbers.keys()


class Snapshot:
    """Everything that can be reached from ``root`` now. Tensors are referred to, not copied.

    With a ``base``, it covers that earlier snapshot too, but walks only what has changed there since.
    A model is large and changes little from call to call. With ``code``, the walk goes on into the functions,
    classes and hooks that it has met.

    Attributes:
        paths: The path of each object, by its id, for ``follow(snapshot.root, path)``.
        tensors: Those that the walk met.
        iterators: Those that the walk met. They can't be restored.
        rng: The generators that it met, and Python's and NumPy's global ones.
    """

    def __init__(self, root: Any, base: "Snapshot | None" = None, *, code: bool = False) -> None:
        self.root, self._base = root if base is None else base.root_with(root), base
        self._code: bool = code if base is None else base._code
        #: By id, each object's place in the order of the walk, after those of the base.
        self._numbers: dict[int, int] = {} if base is None else dict(base._numbers)
        self._batches: list[_Batch] = []
        self._changed = {} if base is None else {id(node): node for node, _, _ in base.changes()}
        inherited, root_path = len(self._numbers), () if base is None else (1,)
        self.paths = _Paths(self._numbers, inherited, self._batches, {id(root): root_path})
        self._numbers.setdefault(id(root), inherited)
        self._objects = [root, *self._changed.values()]
        self._objects += self._walk(self._objects, _kind)
        if self._code:
            types = list(map(type, self._objects))
            for wanted in map(is_code, types), map(is_, types, repeat(Hooks)):
                self._objects += self._walk(list(compress(self._objects, wanted)), _kind_in_code)

        specials = list(map(_special, map(type, self._objects)))
        found = {
            kind: list(compress(self._objects, map(is_, specials, repeat(kind)))) for kind in {*specials}
        }
        self.tensors: list[Tensor] = found.get(Tensor, [])
        self.iterators: list[Any] = found.get(Iterator, [])
        self._specials: dict[Any, list[Any]] = {
            kind: [*(() if base is None else base._specials[kind]), *found.get(kind, ())]
            for kind in (RNG, set, "ndarray")
        }
        self.rng = RNG(self._specials[RNG])
        self._members = list(map(frozenset, self._specials[set]))  # every module has a set
        arrays = self._specials["ndarray"]
        self._arrays = [(x, x.copy()) for x in arrays if x.flags.writeable and x.nbytes <= _MOST_ARRAY_BYTES]

    def _walk(self, level: list[Any], kind_of: Callable[[type], _Kind]) -> list[Any]:
        """The new objects below ``level``."""
        objects: list[Any] = []
        while level:
            kinds, members = list(map(kind_of, map(type, level))), []
            for kind in sorted({*kinds} - {_Kind.ATOM, _Kind.CLOSED}):
                self._batches.append(_Batch(kind, list(compress(level, map(is_, kinds, repeat(kind))))))
                members += self._batches[-1].members
            members = list(compress(members, map(_kind, map(type, members))))  # all but the atoms
            by_id = dict(zip(map(id, members), members))
            new = list(filterfalse(self._numbers.__contains__, by_id))
            self._numbers.update(zip(new, count(len(self._numbers))))
            objects += (level := list(map(by_id.__getitem__, new)))
        return objects

    @cached_property
    def signature(self) -> Hashable:
        """Equal for two states that differ only in their tensors' values, given equal bases.

        Ask for it before a tensor can change its shape.
        """
        others = compress(self._objects, map(is_not, map(_special, map(type, self._objects)), repeat(Tensor)))
        parts: list[Iterable[Any]] = [
            [describe(self._objects[0])],
            map(self._numbers.get, self._changed),
            map(self._numbers.get, map(id, self.tensors)),
            map(attrgetter("shape", "dtype", "device.type"), self.tensors),
            map(type, others),
            self._members,
            (saved.tobytes() for _, saved in self._arrays),
        ]
        for batch in self._batches:
            keys, values = batch.flat_contents()
            atoms = list(compress(values, map(not_, map(_kind, map(type, values)))))
            parts += batch.lengths, keys, map(self._numbers.get, map(id, values)), atoms, map(type, atoms)
        return tuple(map(tuple, parts))

    def functions(self) -> list[Any]:
        """The functions, methods and classes that the walk met. ``signature`` has only their types."""
        return list(compress(self._objects, map(isinstance, self._objects, repeat(_FUNCTIONS))))

    def holders(self, value: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Node, key and entry, wherever a mutable node held ``value`` or tuples around it."""
        for node, key, entry in self.slots_holding({id(value)}):
            yield from self.holders(node) if isinstance(node, tuple) else [(node, key, entry)]

    def entries_of(self, node: Any) -> Entries:
        """What ``node`` held, if this snapshot itself has walked it."""
        return next((batch.entries_of(node) for batch in self._batches if id(node) in batch.indices), [])

    def objects_with_attributes(self) -> list[Any]:
        """Those that this snapshot itself has looked into."""
        kinds = _Kind.MODULE, _Kind.OBJECT, _Kind.OTHER
        return list(chain.from_iterable(batch.nodes for batch in self._batches if batch.kind in kinds))

    def root_with(self, root: Any) -> Any:
        """Where the paths of a snapshot of ``root`` with this base start."""
        return self._objects, root

    def changes(self) -> Iterator[tuple[Any, Entries, Entries]]:
        """Each node whose contents have changed since, with the old and the new contents."""
        if self._base is not None:
            yield from (change for change in self._base.changes() if id(change[0]) not in self._changed)
        for batch in self._batches:
            yield from batch.changes()

    def restore_contents(self) -> None:
        for node, old, _ in list(self.changes()):
            set_contents(node, old)

    def restore(self) -> None:
        """Put back the contents of every node, and the state of every generator, set and array."""
        self.restore_contents()
        self.restore_states()

    def restore_states(self) -> None:
        for node, old in self._refilled():
            refill(node, old)
        self.rng.restore()

    def refilled(self) -> list[Any]:
        """The sets and arrays that have changed since."""
        return [node for node, _ in self._refilled()]

    def opaque_change(self) -> str | None:
        """The type of a set, an array or a generator, other than torch's, that has changed since."""
        drawn = (source for source, _ in self.rng.changes() if not isinstance(source, torch.Generator))
        return next((getattr(x, "__name__", type(x).__name__) for x in (*self.refilled(), *drawn)), None)

    def substitute(self, replacements: dict[int, Any]) -> None:
        """Put other objects in place of those with the given ids, in every mutable node."""
        for node, key, value in self.slots_holding(replacements):
            if not isinstance(node, tuple):
                store(node, key, replacements[id(value)])

    def _refilled(self) -> list[tuple[Any, Any]]:
        sets = self._specials[set]
        arrays = [(x, saved) for x, saved in self._arrays if x.tobytes() != saved.tobytes()]
        return [*compress(zip(sets, self._members), map(ne, sets, self._members)), *arrays]

    def slots_holding(self, ids: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Node, key and value, wherever a node held an object with one of these ids."""
        if self._base is not None:
            yield from (slot for slot in self._base.slots_holding(ids) if id(slot[0]) not in self._changed)
        for batch in self._batches:
            yield from batch.slots_holding(ids)


def is_same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, ATOMS) and describe(a) == describe(b))
