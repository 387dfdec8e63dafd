"""Seeing which slots of some objects and containers Python code reads and writes.

An object's class gets ``__getattribute__`` and ``__setattr__`` for a while. A container gives way to a proxy
wherever the state holds it. Neither reports what this package's own code does.
"""

import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, KeysView, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import CellType, SimpleNamespace
from typing import Any

from surgery._classes import patched, per_class
from surgery._code import Name, is_code, look_up, store
from surgery._snapshot import Snapshot
from surgery._torch.compiler import uncompiled
from surgery._tree import Attribute
from surgery.state.updates import ALL

#: Called before an access, with the node, the key or ``ALL``, and whether it reads and whether it writes.
Listener = Callable[[Any, Any, bool, bool], None]

_CONTAINERS = (dict, list, deque, SimpleNamespace)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_SEQUENCE_OPERATORS = ("iter", "reversed", "len", "add", "radd", "iadd", "mul")
_COPYING = ("__dict__", "__reduce_ex__")

#: By a node's id. Several models may listen at once, and stop in any order.
_listeners: dict[int, list[Listener]] = {}
_patches: dict[type, ExitStack] = {}
_users = Counter[type]()


def is_container(node: Any) -> bool:
    return isinstance(node, _CONTAINERS)


def trappable(nodes: Sequence[Any], state: Snapshot) -> list[Any]:
    """Not so are globals, class attributes, variables of closures, and containers in tuples."""
    containers = {id(node) for node in nodes if is_container(node)}
    slots = state.slots_holding(containers) if containers else ()
    fixed = {id(node) for holder, key, node in slots if not _takes_a_proxy(holder, key)}
    return [x for x in nodes if (id(x) not in fixed if id(x) in containers else _takes_a_patch(type(x)))]


def trappable_objects(state: Snapshot) -> dict[int, Any]:
    """By their ids, all but containers and torch's own layers, whose classes every other model uses too."""
    nodes = state.objects_with_attributes()
    classes = (cls for cls in set(map(type, nodes)) if not cls.__module__.startswith("torch."))
    wanted = {cls for cls in classes if _takes_a_patch(cls) and not issubclass(cls, _CONTAINERS)}
    return {id(node): node for node in nodes if type(node) in wanted}


def _takes_a_proxy(holder: Any, key: Any) -> bool:
    if is_code(type(holder)):
        return isinstance(holder, CellType) or isinstance(key, Name)
    return not isinstance(holder, tuple)


def _takes_a_patch(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not is_code(cls)


@contextmanager
def trapping(nodes: Sequence[Any], state: Snapshot, listener: Listener) -> Iterator[None]:
    """Report the accesses to the ``trappable`` ``nodes``. ``state`` must be up to date."""
    proxies = {id(node): _Proxy(node) for node in nodes if is_container(node)}
    classes = {type(node) for node in nodes if id(node) not in proxies}
    slots = list(state.slots_holding(proxies)) if proxies else []
    for holder, key, node in slots:
        store(holder, key, proxies[id(node)])
    for cls in classes:
        if not _users[cls]:
            _patches[cls] = ExitStack()
            _patches[cls].enter_context(patched(cls, _accessors(cls)))
        _users[cls] += 1
    for node in nodes:
        _listeners.setdefault(id(node), []).append(listener)
    try:
        yield
    finally:
        for node in nodes:
            _listeners[id(node)].remove(listener)
            if not _listeners[id(node)]:
                del _listeners[id(node)]
        for cls in classes:
            _users[cls] -= 1
            if not _users[cls]:
                del _users[cls]
                _patches.pop(cls).close()
        for holder, key, node in slots:
            with suppress(LookupError, AttributeError, ValueError):  # the slot is gone
                if look_up(holder, key) is proxies[id(node)]:
                    store(holder, key, node)


def behind(value: Any) -> Any:
    """The container for a proxy, and else ``value``."""
    return value._node if type(value) is _Proxy else value


def _caller() -> str:
    """The package whose code has made the access."""
    return str(sys._getframe(3).f_globals.get("__name__")).partition(".")[0]


def _report(node: Any, key: Any, reads: bool = True, writes: bool = False) -> None:
    if id(node) in _listeners and _caller() != "surgery":
        for listener in list(_listeners[id(node)]):
            listener(node, key, reads, writes)


def _has_foreign_caller(node: Any) -> bool:
    """torch looks into a module's ``__dict__`` for its own tables only."""
    return id(node) in _listeners and _caller() not in ("surgery", "torch")


@per_class
def _accessors(cls: Any) -> dict[str, Callable[..., Any]]:
    def usual(name: str) -> Callable[..., Any]:
        """In a subclass, another base may come next."""
        return vars(cls).get(name) or (lambda self, *args: getattr(super(cls, self), name)(*args))

    get, put, delete = map(usual, ("__getattribute__", "__setattr__", "__delattr__"))

    @uncompiled
    def __getattribute__(self: Any, name: str) -> Any:
        if name not in _COPYING:
            _report(self, Attribute(name))
        elif name != "__dict__":
            _report(self, ALL)
        elif _has_foreign_caller(self):
            return _Proxy(get(self, name), self)
        return get(self, name)

    @uncompiled
    def __setattr__(self: Any, name: str, value: Any) -> None:
        _report(self, Attribute(name), reads=False, writes=True)
        put(self, name, value)

    @uncompiled
    def __delattr__(self: Any, name: str) -> None:
        _report(self, Attribute(name), writes=True)
        delete(self, name)

    return {accessor.__name__: accessor for accessor in (__getattribute__, __setattr__, __delattr__)}


class _Proxy:
    """Passes everything on to a container, or to the ``__dict__`` of ``owner``.

    It is no subclass of the container's class, so compiled code that would read past it raises instead.
    """

    __slots__ = ("_node", "_owner")
    _node: Any
    _owner: Any
    holds_model_state = True

    def __init__(self, node: Any, owner: Any = None) -> None:
        object.__setattr__(self, "_node", node)
        object.__setattr__(self, "_owner", node if owner is None else owner)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._node)

    def _item(self, key: Any) -> Any:
        if self._owner is not self._node:
            return Attribute(key)
        return key if isinstance(self._node, dict) or (type(key) is int and key >= 0) else ALL

    @uncompiled
    def __getattr__(self, name: str) -> Any:
        node = self._node
        if isinstance(node, dict) and name == "keys":
            return lambda: KeysView(self)
        if isinstance(node, dict) and name in _BY_KEY:
            return _BY_KEY[name].__get__(self)
        is_member = isinstance(node, SimpleNamespace) and name not in _COPYING
        _report(self._owner, Attribute(name) if is_member else ALL)
        return getattr(node, name)

    @uncompiled
    def __setattr__(self, name: str, value: Any) -> None:
        _report(self._owner, Attribute(name), reads=False, writes=True)
        setattr(self._node, name, value)

    @uncompiled
    def __delattr__(self, name: str) -> None:
        _report(self._owner, Attribute(name), writes=True)
        delattr(self._node, name)

    @uncompiled
    def __contains__(self, key: Any) -> bool:
        _report(self._owner, self._item(key) if isinstance(self._node, dict) else ALL)
        return key in self._node

    @uncompiled
    def __bool__(self) -> bool:
        _report(self._owner, ALL)
        return bool(self._node)


def _by_key(name: str, reads: bool, writes: bool) -> Callable[..., Any]:
    @uncompiled
    def method(self: _Proxy, key: Any, /, *args: Any, **kwargs: Any) -> Any:
        slot = self._item(key)
        _report(self._owner, slot, reads or slot is ALL, writes)
        return getattr(self._node, name)(key, *args, **kwargs)

    return method


def _as_a_whole(name: str) -> Callable[..., Any]:
    @uncompiled
    def method(self: _Proxy, /, *args: Any) -> Any:
        for proxy in (self, *args):
            if type(proxy) is _Proxy:
                _report(proxy._owner, ALL)
        if name == "__radd__":
            return args[0] + self._node
        result = getattr(self._node, name)(*map(behind, args))
        return self if result is self._node else result

    return method


_BY_KEY = {name: _by_key(name, True, name != "get") for name in ("get", "pop", "setdefault")}
for _name, _reads, _writes in (("getitem", True, False), ("setitem", False, True), ("delitem", True, True)):
    setattr(_Proxy, f"__{_name}__", _by_key(f"__{_name}__", _reads, _writes))
for _name in (*_SEQUENCE_OPERATORS, "or", "ror", "ior", "repr", "eq", "ne", "reduce_ex"):
    setattr(_Proxy, f"__{_name}__", _as_a_whole(f"__{_name}__"))
