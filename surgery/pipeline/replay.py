"""What the earlier stages did in one call, so that a later one can go through the same code without doing it.

Every rank runs the model's own ``forward``. Whatever depends on a block's result is a ``Staged`` tensor.
The rank whose turn it is computes each block and each operation on such a tensor, and writes down the
effects without the values. A later rank plays the effects in place of computing. It is sent the values
of just those tensors that the model still refers to when the turn passes on.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from surgery import _tree
from surgery._code import store
from surgery._torch import forward_hooks, set_geometry, without_torch_function, write_count
from surgery._torch.bulk import modules_in, with_forward_hooks
from surgery.comm.objects import Form, Message, pack, unpack
from surgery.pipeline.changes import StageWatch, stage_root
from surgery.pipeline.leaves import Leaves
from surgery.state.effects import Effects
from surgery.state.placeholder import Placeholder

_HOOK = "a hook"
_NOT_RETAINED = (
    "pipeline_parallel can't retain_grad() for a tensor that leaves its block, since each rank is left with "
    "a copy. Use register_hook inside the block, which fires on its stage"
)


class Handover(NamedTuple):
    """What the next stage needs to go on, apart from the values."""

    #: What was called, and its pickled effects.
    entries: list[tuple[str, bytes]]
    next_number: int
    #: The tensors that shared memory before they were sent, and are separate copies since.
    unaliased: set[int]


class Staged(Placeholder):
    """A tensor that depends on a block. Its ``value`` is None on a rank that was not sent it."""

    replay_log: "ReplayLog"
    number: int

    @classmethod
    def operate(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is Tensor.retain_grad:
            raise RuntimeError(_NOT_RETAINED)
        logs = [x.replay_log for x in _tree.find(Staged, (args, kwargs))]
        log = next((log for log in logs if log.is_open), logs[0])
        return log.call(getattr(func, "__name__", "an operator"), func, args, kwargs)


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


def refuse_retained_gradients(tensors: Sequence[Tensor]) -> None:
    with without_torch_function():
        if any(x.retains_grad for x in tensors):
            raise RuntimeError(_NOT_RETAINED)


class ReplayLog:
    """One call's entries on one rank.

    Args:
        records: Whether a later stage will read them.
        hooks: Whether what hooks refer to counts among the effects.
    """

    def __init__(self, modules: Sequence[nn.Module], leaves: Leaves, records: bool, hooks: bool) -> None:
        self._modules, self._leaves, self._records, self._hooks = modules, leaves, records, hooks
        self._alive: WeakValueDictionary[int, Staged] = WeakValueDictionary()
        self._pinned: list[Tensor] = []
        self.is_open = True
        self.resume(Handover([], 0, set()), {})

    @property
    def is_reading(self) -> bool:
        return bool(self._unread)

    def resume(self, handover: Handover, values: dict[int, Tensor]) -> None:
        self._entries, self._next_number, self._unaliased = handover
        self._unread, self._arrived = deque(self._entries), values

    def handover(self, unaliased: set[int]) -> Handover:
        return Handover(self._entries, self._next_number, self._unaliased | unaliased)

    def live_values(self) -> dict[int, Tensor]:
        return {n: tensor.value for n, tensor in sorted(self._alive.items()) if tensor.value is not None}

    def close(self) -> None:
        """From now on, as in a recomputation, operations simply compute."""
        self._records = self.is_open = False
        self.resume(Handover([], 0, set()), {})
        self._pinned.clear()
        del self._leaves

    def call(
        self,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        block: nn.Module | None = None,
    ) -> Any:
        """Make the call, of ``block`` or of an operation, or play its effects if an earlier stage has."""
        if not self.is_reading and not self._records:
            return self._compute(function, args, dict(kwargs))
        root = stage_root(block, [] if block is None else [block], (args, kwargs), self._hooks)
        if self.is_reading:
            return self._read(name, root)

        watch = StageWatch(root, block, self._leaves)
        staged: dict[int, Tensor] = {
            id(x.value): x for x in watch.tensors if type(x) is Staged and self._is_own(x)
        }
        with self._recording(False), self._logging_hooks(block):
            result = self._compute(function, args, kwargs)

        def stage(x: Tensor) -> Tensor:
            if id(x) not in staged and id(x) not in watch.paths:
                staged[id(x)] = self._stage(x)
            return staged.get(id(x), x)

        # The model goes on with staged tensors, wherever the call has left new ones.
        result = _tree.replace(Tensor, stage, (result, args, kwargs), in_place=True)[0]
        changes = watch.shared_changes()
        for change in changes.nodes:
            for index, (key, old) in enumerate(change.entries):
                if (new := _tree.replace(Tensor, stage, old, in_place=True)) is not old:
                    store(change.node, key, new)
                    change.entries[index] = key, new
        writes = [(x, self._stage(copy)) for x, copy in changes.writes]
        self._pinned += [copy for _, copy in writes]
        effects, unseen = watch.effects(
            result, changes._replace(writes=writes), is_new=self._is_own, refer=self._refer
        )
        self._write(name, Message(effects.data, unseen))
        return result

    def _compute(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        unaliased = []

        def unwrap(x: Staged) -> Tensor:
            if x.number in self._unaliased:
                unaliased.append((value_of(x), write_count(value_of(x))))
            return value_of(x)

        args, kwargs = _tree.replace(Staged, unwrap, (args, kwargs), in_place=True)
        result = function(*args, **kwargs)
        if any(write_count(x) != before for x, before in unaliased):
            raise RuntimeError(
                "a tensor was modified in place, but another view of it came from an earlier stage too"
            )
        return result

    @contextmanager
    def _recording(self, records: bool) -> Iterator[None]:
        self._records = records
        try:
            yield
        finally:
            self._records = not records

    @contextmanager
    def _logging_hooks(self, block: nn.Module | None) -> Iterator[None]:
        """Later stages call the forward hooks inside a block too. A library's may be collecting outputs."""
        hooked = [] if block is None else with_forward_hooks(modules_in([block])[1:])
        own = [(forward_hooks(module), dict(forward_hooks(module))) for module in hooked]
        for table, hooks in own:
            for position, (key, hook) in enumerate(hooks.items()):
                table[key] = partial(self._call_hook, position, hook)
        try:
            yield
        finally:
            for table, hooks in own:
                table.update({key: hook for key, hook in hooks.items() if key in table})

    def _call_hook(self, position: int, hook: Callable[..., Any], module: nn.Module, *seen: Any) -> Any:
        seen = _tree.replace(Tensor, self._stage, seen)
        self._write(_HOOK, pack((module, position, seen), self._refer))
        with self._recording(True):
            return _tree.replace(Staged, value_of, hook(module, *seen))

    def _stage(self, value: Tensor) -> Staged:
        if isinstance(value, Staged):
            return value
        refuse_retained_gradients([value])
        tensor = self._tensor(self._next_number, Form.of(value), value.requires_grad)
        tensor.value, self._next_number = value, self._next_number + 1
        return tensor

    def _tensor(self, number: int, form: Form, requires_grad: bool) -> Staged:
        if (tensor := self._alive.get(number)) is None:
            fields = {"replay_log": self, "number": number, "value": self._arrived.pop(number, None)}
            tensor = self._alive[number] = Staged.like(
                form.empty("meta"), form.device, requires_grad, **fields
            )
        elif tensor.shape != form.shape:  # reshaped in place
            with without_torch_function(), torch.no_grad():
                set_geometry(tensor, form.empty("meta"))
        return tensor

    def _is_own(self, value: Any) -> bool:
        """A hook may hold a tensor of an earlier call."""
        return isinstance(value, Staged) and value.replay_log is self

    def _refer(self, value: Any) -> Any:
        if self._is_own(value):
            token = value.number, Form.of(value if value.value is None else value.value), value.requires_grad
            self._tensor(*token)
            return token
        return self._modules.index(value) if isinstance(value, nn.Module) and value in self._modules else None

    def _resolve(self, token: Any) -> Any:
        return self._modules[token] if isinstance(token, int) else self._tensor(*token)

    def _write(self, name: str, message: Message) -> None:
        if message.tensors:
            raise RuntimeError(f"{name} gave a tensor in an object that pipeline_parallel can't look into")
        self._entries.append((name, message.data))

    def _read(self, name: str, root: dict[str, Any]) -> Any:
        lacks_hook = False
        while (entry := self._unread.popleft())[0] == _HOOK or (lacks_hook and entry[0] != name):
            if entry[0] == _HOOK:
                lacks_hook = not self._replay_hook(*unpack(Message(entry[1], ()), self._resolve))
        if entry[0] != name:
            raise RuntimeError(
                f"the pipeline stages disagree: one called {entry[0]} where this one calls {name}. "
                "All ranks need the same hooks on the blocks and around them."
            )
        return Effects(entry[1], (), ()).play(root, resolve=self._resolve, write=self._repeat_write)

    def _replay_hook(self, module: nn.Module, position: int, seen: tuple[Any, ...]) -> bool:
        for hook in (hooks := list(forward_hooks(module).values())[position : position + 1]):
            hook(module, *seen)
        return bool(hooks)

    def _repeat_write(self, tensor: Tensor, copy: Tensor) -> None:
        with torch.set_grad_enabled(
            torch.is_grad_enabled() and not (tensor.is_leaf and tensor.requires_grad)
        ):
            tensor.copy_(value_of(copy))
        self._pinned.append(copy)
