"""What the earlier stages did in one call, so that a later one can go through the same code without doing it.

Every rank runs the model's own ``forward``. Whatever depends on a block's result is a ``Staged`` tensor.
The rank whose turn it is computes each block and each operation on such a tensor, and writes down the
outcome without the values. A later rank reads the outcomes in place of computing. It is sent the values
of just those tensors that the model still refers to when the turn passes on.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from surgery import _tree
from surgery._snapshot import Snapshot, follow, set_contents
from surgery._torch import forward_hooks, make_wrapper, set_geometry, without_torch_function, write_count
from surgery._torch.compiler import uncompiled
from surgery.comm.objects import Form, Message, pack, unpack
from surgery.pipeline.rng import RNGSources
from surgery.sharding.dispatch import QUERIES
from surgery.sharding.subclass import Proxy

#: What was called, and its pickled outcome.
Entry = tuple[str, bytes]

_HOOK = "a hook"


class Staged(Proxy):
    """A tensor that depends on a block. Its ``value`` is None on a rank that was not sent it."""

    replay_log: "ReplayLog"
    number: int
    value: Tensor | None

    def __new__(cls, log: "ReplayLog", number: int, form: Form, requires_grad: bool) -> "Staged":
        self = make_wrapper(cls, form.empty("meta"), form.dtype, form.device)
        self.replay_log, self.number, self.value = log, number, None
        with without_torch_function():
            self.requires_grad_(requires_grad)
        return self

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in QUERIES:
            with without_torch_function():
                return func(*args, **kwargs)
        log = next(_tree.find(Staged, (args, kwargs))).replay_log
        return log.call(getattr(func, "__name__", "an operator"), func, args, kwargs)

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.__torch_function__(func, types, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Staged(shape={tuple(self.shape)}, dtype={self.dtype})"


def value_of(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Staged):
        return tensor
    with without_torch_function():
        if tensor.grad_fn is not None:
            raise RuntimeError(
                "pipeline_parallel can't follow a gradient through an autograd.Function between blocks. "
                "For checkpointing, pass use_reentrant=False."
            )
    if tensor.value is None:
        raise RuntimeError("a tensor that another pipeline stage computed was not sent to this one")
    return tensor.value


class ReplayLog:
    """One call's entries on one rank. ``records`` is whether a later stage will read them."""

    def __init__(self, modules: Sequence[nn.Module], rng: RNGSources, records: bool) -> None:
        self.modules, self.rng, self.records = modules, rng, records
        self.entries: list[Entry] = []
        self._unread: deque[Entry] = deque()
        self._numbers = count()
        self._alive: WeakValueDictionary[int, Staged] = WeakValueDictionary()
        self._arrived: dict[int, Tensor] = {}
        self._pinned: list[Staged] = []
        #: The tensors that shared memory before they were sent, and are separate copies here.
        self.unaliased: set[int] = set()

    @property
    def is_reading(self) -> bool:
        return bool(self._unread)

    def resume(self, entries: list[Entry], values: dict[int, Tensor], unaliased: set[int]) -> None:
        self.entries, self._unread, self._arrived, self.unaliased = entries, deque(entries), values, unaliased

    def live_values(self) -> dict[int, Tensor]:
        return {n: tensor.value for n, tensor in sorted(self._alive.items()) if tensor.value is not None}

    def close(self) -> None:
        """From now on, as in a recomputation, operations simply compute."""
        self.records = False
        self.resume([], {}, set())
        self._pinned.clear()

    def call(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make the call, or read its outcome if an earlier stage has."""
        if self.is_reading:
            return self._read(name, (args, kwargs))
        if not self.records:
            return self._compute(function, args, dict(kwargs))

        state, rng_before = Snapshot((args, kwargs)), self.rng.states()
        staged = {id(x.value): x for x in state.tensors if isinstance(x, Staged)}
        plain = [(x, write_count(x)) for x in state.tensors if not isinstance(x, Staged)]
        result = self._compute(function, args, kwargs)

        def stage(x: Tensor) -> Tensor:
            return staged[id(x)] if id(x) in staged else x if id(x) in state.paths else self._stage(x)

        result = _tree.replace(Tensor, stage, (result, args, kwargs), in_place=True)[0]
        writes = [(x, self._stage(x.clone())) for x, before in plain if write_count(x) != before]
        self._pinned += [copy for _, copy in writes]
        changes = [(node, new) for node, _, new in state.changes()]
        self._write(name, (result, changes, writes, self.rng.changed_since(rng_before)), state.paths)
        return result

    def call_hook(self, key: tuple[int, int], hook: Callable[..., Any], module: nn.Module, *seen: Any) -> Any:
        """A forward hook inside a block, which the later stages call too. It may be collecting outputs."""
        seen = _tree.replace(Tensor, self._stage, seen)
        self._write(_HOOK, (key, seen), {})
        return _tree.replace(Staged, value_of, hook(module, *seen))

    def _compute(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        unaliased = []

        def unwrap(x: Staged) -> Tensor:
            if x.number in self.unaliased:
                unaliased.append((value_of(x), write_count(value_of(x))))
            return value_of(x)

        args, kwargs = _tree.replace(Staged, unwrap, (args, kwargs), in_place=True)
        result = function(*args, **kwargs)
        if any(write_count(x) != before for x, before in unaliased):
            raise RuntimeError(
                "a tensor was modified in place, but another view of it came from an earlier stage too"
            )
        return result

    def _stage(self, value: Tensor) -> Staged:
        if isinstance(value, Staged):
            return value
        tensor = self._tensor(next(self._numbers), Form.of(value), value.requires_grad)
        tensor.value = value
        return tensor

    def _tensor(self, number: int, form: Form, requires_grad: bool) -> Staged:
        if (tensor := self._alive.get(number)) is None:
            tensor = self._alive[number] = Staged(self, number, form, requires_grad)
            tensor.value = self._arrived.pop(number, None)
        elif tensor.shape != form.shape:  # reshaped in place
            with without_torch_function(), torch.no_grad():
                set_geometry(tensor, form.empty("meta"))
        return tensor

    def _write(self, name: str, outcome: Any, known: Mapping[int, Any]) -> None:
        def refer(value: Any) -> Any:
            if isinstance(value, Staged):
                token = value.number, Form.of(value_of(value)), value.requires_grad
                self._tensor(*token)
                return "staged", token
            if isinstance(value, nn.Module) and value in self.modules:
                return "module", self.modules.index(value)
            return ("argument", known[id(value)]) if id(value) in known else None

        message = pack(outcome, refer)
        if message.tensors:
            raise RuntimeError(f"{name} gave a tensor in an object that pipeline_parallel can't look into")
        self.entries.append((name, message.data))

    def _read(self, name: str, arguments: Any) -> Any:
        def resolve(token: Any) -> Any:
            kind, key = token
            if kind == "staged":
                self._numbers = count(max(key[0] + 1, next(self._numbers)))
                return self._tensor(*key)
            return self.modules[key] if kind == "module" else follow(arguments, key)

        while (entry := self._unread.popleft())[0] == _HOOK:
            (index, position), seen = unpack(Message(entry[1], ()), resolve)
            module = self.modules[index]
            list(forward_hooks(module).values())[position](module, *seen)
            del seen
        if entry[0] != name:
            raise RuntimeError(
                f"the pipeline stages disagree: one called {entry[0]} where this one calls {name}"
            )
        result, changes, writes, rng_states = unpack(Message(entry[1], ()), resolve)
        for node, new in changes:
            set_contents(node, new)
        for tensor, copy in writes:
            tensor.copy_(value_of(copy))
            self._pinned.append(copy)
        self.rng.set(rng_states)
        return result
