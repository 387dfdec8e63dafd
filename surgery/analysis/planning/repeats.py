"""Playing back the module calls that repeat earlier ones.

A video has many frames and tiles, and a transformer many blocks, but few of those calls differ. A call
is run twice from like states: to measure it, and to record what it returns and changes. One run can't
do both, since the record keeps alive what the call would free.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from surgery._snapshot import Snapshot
from surgery._torch import (
    has_hooks,
    innermost_dispatch_mode,
    without_any_torch_function,
    without_dispatch_modes,
    write_count,
)
from surgery._tree import find
from surgery.analysis.planning.memory import Peak
from surgery.analysis.planning.meter import Meter
from surgery.analysis.planning.sketch import Indescribable, Sketcher
from surgery.rewrite import history
from surgery.rewrite.edits import Wrap
from surgery.rewrite.paths import join
from surgery.sharding.region import open_regions
from surgery.sharding.subclass import ShardedTensor
from surgery.state.effects import Effects


@dataclass
class _Record:
    counts: Counter[str]
    #: How far above its start the memory rose.
    rise: Peak
    runs: int = 1
    effects: Effects | None = None
    #: Sketches of the tensors that it made.
    made: tuple[Hashable, ...] = ()
    #: The positions, among its tensors and their local shards, of the lazy ones that it wrote out.
    written_out: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Start:
    """A module before its first call. Modules of one ``kind`` act alike."""

    snapshot: Snapshot
    kind: int
    real: list[Tensor]


class Repeats:
    """Watches the modules of a rewritten model from beneath the passes' wrappers, which always run."""

    def __init__(self, meter: Meter, model: nn.Module) -> None:
        self._meter, self._ledger, self._counts = meter, meter.ledger, meter.counts
        steps = history.all_steps(model)
        self._reports = [step.report for _, step in steps]
        self._edits: dict[str, list[str]] = {}
        for prefix, step in steps:
            for path, description in step.report.matched.items():
                self._edits.setdefault(join(prefix, path), []).append(description)
        self._outer_context = dict(copy_context())
        self._contexts: list[dict[Any, Any]] = []
        self._kinds: dict[Hashable, int] = {}
        self._starts: dict[str, _Start] = {}
        self._records: dict[Hashable, _Record] = {}

        for path, module in model.named_modules():
            _, *inner = module.modules()
            if path and inner and not any(map(has_hooks, inner)):
                _wrap_innermost(module, partial(self._call, path, module))

    def _call(
        self, path: str, module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        run = partial(method, *args, **kwargs)
        if innermost_dispatch_mode() is not self._meter or (context := self._context()) is None:
            return run()
        with without_dispatch_modes(), without_any_torch_function():
            start = self._start(path, module)
            before = Snapshot((args, kwargs), start.snapshot)
            tensors = [*before.tensors, *start.real]
            sketches, signature = self._sketch(tensors), before.signature
        if sketches is None:
            del before, tensors
            return run()
        key = start.kind, context, signature, sketches, tuple(find(FunctionType, (args, kwargs)))
        record = self._records.get(key)
        if record is None or (record.runs > 1 and record.effects is None):
            del before, tensors
            return self._measure(key, run) if record is None else run()

        peak = self._ledger.peak.joined(record.rise.shifted(self._ledger.live))
        if record.runs == 1:
            result = self._record(record, before, tensors, run)
        else:
            result = self._play(record, before, tensors)
        self._ledger.peak = peak
        return result

    def _measure(self, key: Hashable, run: Callable[[], Any]) -> Any:
        ledger, counts = self._ledger, self._counts.copy()
        peak, start = ledger.peak, ledger.restart_peak()
        try:
            result = run()
            self._records[key] = _Record(self._counts - counts, ledger.peak.shifted(-start))
        finally:
            ledger.peak = peak.joined(ledger.peak)
        return result

    def _record(
        self, record: _Record, before: Snapshot, tensors: list[Tensor], run: Callable[[], Any]
    ) -> Any:
        """The record is left without effects if the call does anything that playing them would not."""
        record.runs += 1
        counts, allocated, traces = self._counts.copy(), self._ledger.count, self._traces(tensors)
        lazy = {at: tensor for at, tensor in enumerate(_with_shards(tensors)) if _is_lazy(tensor)}
        result = run()
        if (
            self._counts - counts != record.counts
            or self._traces(tensors) != traces
            or before.opaque_change()
        ):
            return result
        with suppress(TypeError, Indescribable), without_dispatch_modes(), without_any_torch_function():
            effects, made = Effects.capture(before, result)
            sketcher = Sketcher(self._ledger)
            for tensor in tensors:
                sketcher.sketch(tensor)
            given = set(sketcher.allocations)
            sketches = tuple(map(sketcher.sketch, made))
            if sketcher.allocations - given == {*self._ledger.since(allocated)} - given:
                record.effects, record.made = effects, sketches
                record.written_out = tuple(at for at, tensor in lazy.items() if not _is_lazy(tensor))
        return result

    def _play(self, record: _Record, before: Snapshot, tensors: list[Any]) -> Any:
        assert record.effects is not None
        nested: list[Any] = list(_with_shards(tensors))
        for at in record.written_out:
            _ = nested[at].local
        del nested
        self._counts.update(record.counts)
        with without_dispatch_modes(), without_any_torch_function():
            sketcher = Sketcher(self._ledger)
            for tensor in tensors:
                sketcher.sketch(tensor)
            return record.effects.play(before.root, [sketcher.build(sketch) for sketch in record.made])

    def _sketch(self, tensors: list[Tensor]) -> Hashable | None:
        try:
            return tuple(map(Sketcher(self._ledger).sketch, tensors))
        except Indescribable:
            return None

    def _traces(self, tensors: list[Tensor]) -> list[int | None]:
        """What a write in place or a fallback gather changes."""
        with without_any_torch_function():
            writes = [t.memory.writes if isinstance(t, ShardedTensor) else write_count(t) for t in tensors]
        return [*writes, *(report.gathers.total() for report in self._reports)]

    def _context(self) -> Hashable | None:
        """The open regions, the tuning and so on. None if a callback is among them: it may count calls."""
        context: dict[Any, Any] = {
            var: value for var, value in copy_context().items() if self._outer_context.get(var) is not value
        } | dict(open_regions())
        if any(find(FunctionType, list(context.values()))):
            return None
        if context not in self._contexts:
            self._contexts.append(context)
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        return self._contexts.index(context), autocast

    def _start(self, path: str, module: nn.Module) -> _Start:
        if path not in self._starts:
            snapshot = Snapshot(module)
            inside = tuple(self._treatment(join(path, name), inner) for name, inner in module.named_modules())
            kind = self._kinds.setdefault((snapshot.signature, inside), len(self._kinds))
            real = [t for t in snapshot.tensors if type(t) is Tensor and not self._ledger.is_fake(t)]
            self._starts[path] = _Start(snapshot, kind, real)
        return self._starts[path]

    def _treatment(self, path: str, module: nn.Module) -> Hashable:
        """What a snapshot leaves out: the module's functions, and what the passes say that they did to it."""
        members: Mapping[str, Any] = vars(module)
        paths = [path, *(join(path, name) for name, value in members.items() if isinstance(value, Wrap))]
        functions = (value for value in members.values() if isinstance(value, FunctionType))
        return *functions, *(description for path in paths for description in self._edits.get(path, ()))


def _with_shards(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """On several axes a local shard is a sharded tensor itself, and may be lazy."""
    for tensor in tensors:
        yield tensor
        if isinstance(tensor, ShardedTensor):
            yield from _with_shards(tensor.parts)


def _is_lazy(tensor: Tensor) -> bool:
    return isinstance(tensor, ShardedTensor) and tensor.is_lazy


def _wrap_innermost(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    if not isinstance(wrap := vars(module).get("forward"), Wrap):
        Wrap(module, "forward", wrapper).apply()
        return
    while isinstance(wrap.__wrapped__, Wrap):
        wrap = wrap.__wrapped__
    if (outer := wrap.wrapper) is not None:
        wrap.wrapper = lambda method, /, *args, **kwargs: outer(partial(wrapper, method), *args, **kwargs)
