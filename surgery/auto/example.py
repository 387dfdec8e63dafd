"""Running an example request on shapes alone, to see how it calls each component."""

import copy
import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surgery import _tree
from surgery._meta import dense_like
from surgery._snapshot import Snapshot
from surgery._torch import storage_id, without_any_torch_function, without_dispatch_modes
from surgery.analysis.call import ModelCall
from surgery.analysis.planning.fake_model import Original, tensors_in
from surgery.analysis.planning.guidance import Branches
from surgery.analysis.planning.memory import Ledger, NoValues
from surgery.analysis.planning.meter import Meter, ReadGuard
from surgery.analysis.planning.repeats import Repeats
from surgery.analysis.planning.simulate import inference
from surgery.auto.machine import device_type
from surgery.passes._boundaries import entry_points
from surgery.rewrite.edits import Wrap
from surgery.rewrite.paths import modules_in, resolve
from surgery.state.watch import root_of


@dataclass
class Workload:
    """The ``calls`` that a component gets in a row, one for each branch of guidance, so many ``times``."""

    calls: list[ModelCall]
    times: int
    flops: int

    @property
    def samples(self) -> int:
        tensors = _tree.find(Tensor, (self.calls[0].args, self.calls[0].kwargs))
        return next((len(x) for x in tensors if x.ndim > 1), 1)


@dataclass
class Recording:
    """By each component's path, its workloads, or else why they are not known."""

    workloads: dict[str, list[Workload]] = field(default_factory=dict)
    gaps: dict[str, str] = field(default_factory=dict)


def record(root: Any, path: str, components: Sequence[str], example: Any) -> Recording:
    """Make the ``example`` on a fake copy of the object at ``path`` in ``root``.

    Args:
        components: Their paths in ``root``.
        example: A function of that object, or the inputs to call it with.
    """
    ledger = Ledger()
    meter, request = Meter(ledger, Counter()), example if callable(example) else ModelCall.of(example)
    try:
        fake = Original(root).fake_copy(ledger)
        if isinstance(request, ModelCall):
            request = ModelCall("forward", *Original((request.args, request.kwargs)).fake_copy(ledger))
    except (TypeError, ValueError) as error:
        return Recording(gaps=dict.fromkeys(components, f"can't run on shapes alone ({error})"))
    recorders = {inner: _Recorder(resolve(fake, inner), meter) for inner in components}
    unreached = "did not call it"
    try:
        with inference(), meter, ReadGuard(ledger):
            request(resolve(fake, path))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        unreached = f"stopped before a call of it had returned ({cause})"
        if not isinstance(error, NoValues):
            # A model may refuse a right request on shapes alone, or on the host.
            if device_type() == "cpu" and not any(each.was_called for each in recorders.values()):
                raise ValueError(f"the example for auto fails: {cause}") from error
            warnings.warn(f"the example for auto stopped early: {cause}", stacklevel=5)
    recording = Recording()
    for inner, recorder in recorders.items():
        if recorder.is_bypassed():
            recording.gaps[inner] = "calls parts of it, and not only the whole"
        elif recorder.rounds:
            recording.workloads[inner] = recorder.workloads()
        else:
            recording.gaps[inner] = unreached
    return recording


@contextmanager
def without_trace(root: Any, example: Any) -> Iterator[None]:
    """Put back the generators, globals and closures that the example, or a hook of a copy, has changed."""
    before = Snapshot(
        [root, example, *(root_of(module, None) for module in modules_in(root).values())], code=True
    )
    try:
        yield
    finally:
        before.restore()


class _Recorder:
    """Watches the calls of one component. Only the first of each shape runs: the others get its result."""

    def __init__(self, module: Any, meter: Meter) -> None:
        #: The shapes of the calls in each round of branches.
        self.rounds: list[list[Hashable]] = []
        self._meter, self._branches, self._is_running = meter, Branches(meter), False
        self._seen: dict[Hashable, tuple[Any, int]] = {}
        self._calls: dict[tuple[Hashable, ...], list[ModelCall]] = {}
        #: For ``deepcopy``, so that the calls of a round still share their latents.
        self._copies: dict[int, Any] = {}
        self._round: list[ModelCall] = []
        self.was_called = self._was_bypassed = False
        self._weights = set(map(storage_id, module.parameters()))
        meter.unread |= self._weights
        Repeats(meter, module)
        for name in entry_points({"": module}):
            Wrap(module, name, partial(self._call, name)).apply()

    def is_bypassed(self) -> bool:
        """Whether its weights were used outside its calls, as ``generate`` uses those of an encoder."""
        return self._was_bypassed or not self._weights <= self._meter.unread

    def workloads(self) -> list[Workload]:
        """From the most arithmetic to the least."""
        found = [
            Workload(self._calls[shapes], times, sum(self._seen[shape][1] for shape in shapes))
            for shapes, times in Counter(map(tuple, self.rounds)).items()
        ]
        return sorted(found, key=lambda workload: -workload.times * workload.flops)

    def _call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running:
            return method(*args, **kwargs)
        if inspect.ismethod(method):  # what a library has put in its place may state a wrong signature
            inspect.signature(method).bind(*args, **kwargs)
        self.was_called = True
        with _unmetered():
            if not (follows := self._branches.follows((args, kwargs))):
                self._copies, self._round = {}, []
            call = ModelCall(name, *self._copy((args, kwargs)))
            shape = name, *(x.shape for x in _tree.find(Tensor, (args, kwargs)))
        if shape not in self._seen:
            self._seen[shape] = self._measured(partial(method, *args, **kwargs))
        result = _tree.replace(Tensor, Tensor.clone, self._seen[shape][0])
        self._branches.returned(result)
        self.rounds.append([*self.rounds.pop(), shape] if follows else [shape])
        self._round.append(call)
        self._calls.setdefault(tuple(self.rounds[-1]), list(self._round))
        return result

    def _measured(self, run: Callable[[], Any]) -> tuple[Any, int]:
        self._was_bypassed, before = self.is_bypassed(), self._meter.counts["flops"]
        self._is_running = True
        try:
            return run(), self._meter.counts["flops"] - before
        finally:
            self._is_running = False
            self._meter.unread |= self._weights

    def _copy(self, inputs: Any) -> Any:
        """As ``plan`` takes them: a tensor whose values are not known is on the meta device."""
        for x in tensors_in(inputs):
            if id(x) not in self._copies:
                self._copies[id(x)] = torch.empty_like(dense_like(x)) if self._meter.ledger.is_fake(x) else x
        return copy.deepcopy(inputs, self._copies)


@contextmanager
def _unmetered() -> Iterator[None]:
    with without_dispatch_modes(), without_any_torch_function():
        yield
