"""Running consecutive calls of a model on different ranks, as the branches of guidance allow.

The ranks that skip a call go on with tensors that have no values yet, and so reach the next call while
the first still runs. That is done only for a kind of call that has been seen to be followed by another
on the very same latents, and to leave no trace but its result.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar
from weakref import ref

import torch
from torch import Tensor, nn

from surgery._rng import generators_of
from surgery._snapshot import Snapshot
from surgery._torch import become
from surgery._torch.compiler import uncompiled
from surgery._tree import find, map_operands
from surgery.comm.consistency import consistency_check, finish_check, one_thread, rng_mark
from surgery.comm.failure import Failure
from surgery.comm.group import Group
from surgery.comm.host import gather_text
from surgery.comm.objects import Form, Message, broadcast_message, pack, unpack
from surgery.layers.batch import AXIS, Batch
from surgery.rewrite.report import PassReport
from surgery.sharding.region import Boundary, open_regions
from surgery.state.placeholder import Placeholder
from surgery.state.watch import Watch, root_of

_MOST_KINDS = 16
# So many calls may fill caches before they count as a failure to share the work.
_WARMING_CALLS = 2

#: A result without its tensors' values.
Outline = tuple[bytes, tuple[Form, ...]]


class Pending(Placeholder):
    """Part of a result that may still be computed elsewhere. Its first use calls ``wait``."""

    wait: Callable[[], None]

    @staticmethod
    def of(form: Form, wait: Callable[[], None]) -> "Pending":
        return Pending.like(form.empty("meta"), form.device, wait=wait)

    @classmethod
    def operate(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_operands(_arrived, args, kwargs)
        return func(*args, **kwargs)

    def fill(self, value: Tensor) -> None:
        self.value = value
        with suppress(RuntimeError):  # while it is in use, it goes on standing for its value
            become(self, value.detach())


def _arrived(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Pending) and tensor.value is None:
        tensor.wait()
    if not isinstance(tensor, Pending):
        return tensor
    if tensor.value is None:
        raise RuntimeError("this tensor has no values, because the call that was to give them failed")
    return tensor.value


@dataclass
class _Turn:
    """A call that one rank has made for all. ``message`` is there on that rank."""

    kind: Hashable
    outline: Outline
    pending: list[Pending]
    message: Message | None


@dataclass(eq=False)
class TakeTurns:
    """A wrapper for a method of ``model``, whose calls the ranks of ``group`` take in turn.

    ``within`` is for the ranks that make one call together, and ``everyone`` spans both.
    """

    wrap_priority: ClassVar[int] = 2

    model: nn.Module
    batch: Batch
    group: Group
    within: Boundary
    everyone: Group
    report: PassReport
    _outlines: dict[Hashable, Outline] = field(default_factory=dict)
    #: Whether a call of that kind is followed by another before its result is used.
    _leads: dict[Hashable, bool] = field(default_factory=dict)
    #: How many calls of that kind in a row have left a trace.
    _watched_kinds: dict[Hashable, int] = field(default_factory=dict)
    _latest: tuple[Any, Hashable, list[Any]] | None = None
    _open: list[_Turn] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_outlines": {},
            "_leads": {},
            "_watched_kinds": {},
            "_latest": None,
            "_open": [],
        }

    @uncompiled
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.group.size == 1 or AXIS in open_regions():
            return method(*args, **kwargs)
        with one_thread(self.within.name, self.everyone, self.model):
            return self._call(method, args, kwargs)

    def _call(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if next(find(Pending, (args, kwargs)), None) is not None:
            args, kwargs = map_operands(_arrived, args, kwargs)
            self.finish()
        found = self.batch.find(args, kwargs)
        can_split = not found or found[0].size(self.batch.dim) > self.within.group.size
        if can_split or torch.is_grad_enabled() or self.model.training or open_regions():
            self.finish()
            result = method(*args, **kwargs)  # which reports a batch that can't be split
            if self.batch.obstacle(args, kwargs) is None:
                self.report.shared_work("the batch was split")
            return result

        kind = Snapshot((args, kwargs)).signature, torch.is_autocast_enabled(found[0].device.type)
        follows = self._follows(kind, found[0], list(find(Tensor, (args, kwargs))))
        if self._open and not (follows and kind in self._outlines):
            self.finish(early=not follows)
        if self._open:  # a check with the ranks of the earlier turns would wait for them
            return self._take_turn(kind, method, args, kwargs)
        with consistency_check(self.within.name, (args, kwargs), self.everyone, self.model) as check:
            if follows or not (self._leads.get(kind) and kind in self._outlines):
                return self._together(kind, method, args, kwargs, follows)
            check.postpone()
            return self._take_turn(kind, method, args, kwargs)

    def finish(self, early: bool = True) -> None:
        """Share the results of the open turns. A lone one that is needed ``early`` was no branch."""
        turns, self._open = self._open, []
        if early and len(turns) == 1:
            self._leads[turns[0].kind] = False
        messages = [broadcast_message(turn.message, owner, self.group) for owner, turn in enumerate(turns)]
        if turns:
            finish_check(self.within.name, self.everyone, self.model)
        for owner, (turn, message) in enumerate(zip(turns, messages)):
            if outline_of(message) != turn.outline:
                self._outlines.clear()
                rank, reason = self.group.ranks[owner], unpack(message)
                if isinstance(reason, Failure):
                    raise reason.error(rank, "its branch of cfg_parallel")
                reason = reason if isinstance(reason, str) else "its result is not shaped as in earlier calls"
                raise RuntimeError(f"cfg_parallel ran a call on rank {rank}, but {reason}")
            for pending, tensor in zip(turn.pending, message.tensors):
                pending.fill(tensor)

    def _follows(self, kind: Hashable, latents: Tensor, tensors: list[Tensor]) -> bool:
        """Whether this call has the latents of the one before, and something else that differs."""
        before, self._latest = self._latest, (ref(latents), kind, list(map(ref, tensors)))
        if (
            before is None
            or before[0]() is not latents
            or [id(x()) for x in before[2]] == list(map(id, tensors))
        ):
            return False
        if not self._open:
            _remember(self._leads, before[1], self._leads.get(before[1], True))
        return True

    def _together(
        self,
        kind: Hashable,
        method: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        follows: bool,
    ) -> Any:
        """Make the call on every rank, and learn whether a single one could make the next of its kind."""
        if kind in self._watched_kinds and not follows and not self._leads.get(kind):
            self.report.shared_no_work("the call has one sample, and no other follows on the same latents")
            return method(*args, **kwargs)
        traces = self._watched_kinds.get(kind, 0)
        _remember(self._watched_kinds, kind, traces)
        result, trace = self._watched(method, args, kwargs)
        outline = None
        try:
            outline = outline_of(pack(result))
        except TypeError:
            trace = "its result can't be pickled"
        trace = max(gather_text(trace or "", self.everyone))  # a hook may leave a trace on one rank only
        how = "on every rank alike" + (f", because {trace}" if trace else "")
        self._outlines.pop(kind, None)
        self._watched_kinds[kind] = traces + 1 if trace else 0
        if not trace:
            _remember(self._outlines, kind, outline)
        elif traces >= _WARMING_CALLS:
            self.report.shared_no_work(trace)
        self.report.last_call = how
        return result

    def _take_turn(
        self, kind: Hashable, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        message = None
        if self.group.rank == len(self._open):
            try:
                name, group = self.within.name, self.within.group
                args, kwargs = _counting_writes(args, kwargs)
                with consistency_check(name, (args, kwargs), group, self.model, one_branch=True):
                    result, trace = self._watched(partial(self.within, method), args, kwargs)
                message = pack(f"{trace}, which the other ranks have missed" if trace else result)
            except Exception as error:  # all ranks raise it, when they next meet
                message = pack(Failure.of(error))
        data, forms = outline = self._outlines[kind]
        pending = [Pending.of(form, self.finish) for form in forms]
        self._open.append(_Turn(kind, outline, pending, message))
        self.report.last_call = f"branch {len(self._open)} of consecutive calls, on ranks of its own"
        if len(self._open) == self.group.size:
            self.finish()
        return unpack(Message(data, pending))

    def _watched(
        self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, str | None]:
        """The result of a call, and what else it did, if anything."""
        state, generators = Watch(root_of(self.model, (args, kwargs))), generators_of((args, kwargs))
        rng_state = rng_mark(generators)
        state.keep_copies([x for x in state.tensors if type(x) is Tensor and x.is_inference()])
        result = method(*args, **kwargs)
        if state.written() or state.refilled() or any(state.changes()):
            return result, "it changed the model, its arguments, or what its functions and hooks refer to"
        if state.iterators:
            return (
                result,
                f"it can reach a {type(state.iterators[0]).__name__}, whose state can't be compared",
            )
        drew = state.rng.changes() or rng_state != rng_mark(generators)
        return result, "it drew random numbers" if drew else None


def _counting_writes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Replace inference tensors by copies that count writes. To compare values is to wait for the device."""
    found = {id(x): x for x in (*args, *kwargs.values()) if type(x) is Tensor and x.is_inference()}
    with torch.inference_mode(False):
        copies = {key: x.clone() for key, x in found.items()}
    return tuple(copies.get(id(x), x) for x in args), {
        name: copies.get(id(x), x) for name, x in kwargs.items()
    }


def outline_of(message: Message) -> Outline:
    return message.data, tuple(map(Form.of, message.tensors))


def _remember(table: dict[Hashable, Any], kind: Hashable, value: Any) -> None:
    table[kind] = value
    if len(table) > _MOST_KINDS:
        del table[next(iter(table))]
