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

from surgery._snapshot import Snapshot
from surgery._torch import become, make_wrapper, without_torch_function, write_count
from surgery._torch.compiler import uncompiled
from surgery._tree import find, map_operands
from surgery.comm.agreement import generators_of, lockstep, noise_mark
from surgery.comm.group import Group
from surgery.comm.messages import gather_text
from surgery.comm.parcel import Form, Parcel, broadcast_parcel, pack, unpack
from surgery.layers.batch import AXIS, Batch
from surgery.rewrite.report import PassReport
from surgery.sharding.dispatch import QUERIES
from surgery.sharding.region import Boundary, open_regions
from surgery.sharding.tensor import Proxy

_MOST_KINDS = 16

#: A result without its tensors' values.
Outline = tuple[bytes, tuple[Form, ...]]


class Pending(Proxy):
    """Part of a result that may still be computed elsewhere. Its first use waits for it."""

    turns: "TakeTurns"
    value: Tensor | None

    def __new__(cls, form: Form, turns: "TakeTurns") -> "Pending":
        self = make_wrapper(cls, form.empty("meta"), form.dtype, form.device)
        self.turns, self.value = turns, None
        return self

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in QUERIES:
            with without_torch_function():
                return func(*args, **(kwargs or {}))
        args, kwargs = map_operands(_arrived, args, kwargs or {})
        return func(*args, **kwargs)

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_operands(_arrived, args, kwargs or {})
        return func(*args, **kwargs)

    def fill(self, value: Tensor) -> None:
        self.value = value
        with suppress(RuntimeError):  # while it is in use, it goes on standing for its value
            become(self, value.detach())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Pending(shape={tuple(self.shape)})" if self.value is None else repr(self.value)


def _arrived(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Pending) and tensor.value is None:
        tensor.turns.finish()
    if not isinstance(tensor, Pending):
        return tensor
    if tensor.value is None:
        raise RuntimeError("this tensor has no values, because the call that was to give them failed")
    return tensor.value


@dataclass
class _Turn:
    """A call that one rank has made for all. ``parcel`` is there on that rank."""

    kind: Hashable
    outline: Outline
    pending: list[Pending]
    parcel: Parcel | None


@dataclass(eq=False)
class TakeTurns:
    """A wrapper for a method of ``model``. ``within`` is for the ranks that make one call together."""

    wrap_priority: ClassVar[int] = 2

    model: nn.Module
    batch: Batch
    group: Group
    within: Boundary
    report: PassReport
    _outlines: dict[Hashable, Outline] = field(default_factory=dict)
    #: Whether a call of that kind is followed by another before its result is used.
    _leads: dict[Hashable, bool] = field(default_factory=dict)
    _latest: tuple[Any, Hashable, list[Any]] | None = None
    _open: list[_Turn] = field(default_factory=list)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_outlines": {}, "_leads": {}, "_latest": None, "_open": []}

    @uncompiled
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.group.size == 1 or AXIS in open_regions():
            return method(*args, **kwargs)
        if next(find(Pending, (args, kwargs)), None) is not None:
            args, kwargs = map_operands(_arrived, args, kwargs)
            self.finish()
        found = self.batch.find(args, kwargs)
        can_split = not found or found[0].size(self.batch.dim) > self.within.group.size
        if can_split or torch.is_grad_enabled() or self.model.training or open_regions():
            self.finish()
            self.report.last_call = "the batch was split" if can_split else "on every rank alike"
            return method(*args, **kwargs)

        kind = Snapshot((args, kwargs)).signature, torch.is_autocast_enabled(found[0].device.type)
        follows = self._follows(kind, found[0], list(find(Tensor, (args, kwargs))))
        if self._open and not (follows and kind in self._outlines):
            self.finish(early=not follows)
        if not self._open:
            if follows or not (self._leads.get(kind) and kind in self._outlines):
                return self._together(kind, method, args, kwargs)
            with lockstep(self.within.name, (args, kwargs), self.group, self.model):
                pass  # the later turns can't compare, or they would wait for this one
        return self._take_turn(kind, method, args, kwargs)

    def finish(self, early: bool = True) -> None:
        """Share the results of the open turns. A lone one that is needed ``early`` was no branch."""
        turns, self._open = self._open, []
        if early and len(turns) == 1:
            self._leads[turns[0].kind] = False
        parcels = [broadcast_parcel(turn.parcel, owner, self.group) for owner, turn in enumerate(turns)]
        for owner, (turn, parcel) in enumerate(zip(turns, parcels)):
            if outline_of(parcel) != turn.outline:
                self._outlines.clear()
                reason = unpack(parcel)
                reason = reason if isinstance(reason, str) else "its result is not shaped as in earlier calls"
                raise RuntimeError(f"cfg_parallel ran a call on rank {self.group.ranks[owner]}, but {reason}")
            for pending, tensor in zip(turn.pending, parcel.tensors):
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
        self, kind: Hashable, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        result, trace = self._watched(method, args, kwargs)
        outline = None
        try:
            outline = outline_of(pack(result))
        except TypeError:
            trace = "its result can't be pickled"
        for group in self.group, self.within.group:  # a hook may leave a trace on one rank only
            trace = max(gather_text(trace or "", group))
        self.report.last_call = "on every rank alike" + (f", because {trace}" if trace else "")
        self._outlines.pop(kind, None)
        if not trace:
            _remember(self._outlines, kind, outline)
        return result

    def _take_turn(
        self, kind: Hashable, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        parcel = None
        if self.group.rank == len(self._open):
            try:
                result, trace = self._watched(partial(self.within, method), args, kwargs)
                parcel = pack(f"{trace}, which the other ranks have missed" if trace else result)
            except Exception as error:  # all ranks raise it, when they next meet
                parcel = pack(f"it raised {type(error).__name__}: {error}")
        data, forms = outline = self._outlines[kind]
        pending = [Pending(form, self) for form in forms]
        self._open.append(_Turn(kind, outline, pending, parcel))
        self.report.last_call = f"branch {len(self._open)} of consecutive calls, on ranks of its own"
        if len(self._open) == self.group.size:
            self.finish()
        return unpack(Parcel(data, pending))

    def _watched(
        self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, str | None]:
        """The result of a call, and what else it did, if anything."""
        state, generators = Snapshot((self.model, args, kwargs)), generators_of((args, kwargs))
        noise, writes = noise_mark(generators), list(map(write_count, state.tensors))
        # Inference tensors count no writes.
        copies = [(x, x.clone()) for x in state.tensors if type(x) is Tensor and x.is_inference()]
        result = method(*args, **kwargs)
        wrote = writes != list(map(write_count, state.tensors)) or not all(a.equal(b) for a, b in copies)
        if wrote or next(state.changes(), None) or state.opaque_change():
            return result, "it changed the model or its arguments"
        return result, "it drew noise" if noise != noise_mark(generators) else None


def outline_of(parcel: Parcel) -> Outline:
    return parcel.data, tuple(map(Form.of, parcel.tensors))


def _remember(table: dict[Hashable, Any], kind: Hashable, value: Any) -> None:
    table[kind] = value
    if len(table) > _MOST_KINDS:
        del table[next(iter(table))]
