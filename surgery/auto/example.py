"""Running an example request on shapes alone, to see how it calls each component."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surgery import _tree
from surgery._meta import dense_like
from surgery._rng import RNG
from surgery._torch import without_any_torch_function, without_dispatch_modes
from surgery.analysis.call import ModelCall
from surgery.analysis.planning.fake_model import fake_copy, tensors_in
from surgery.analysis.planning.guidance import Branches
from surgery.analysis.planning.memory import Ledger, NoValues
from surgery.analysis.planning.meter import Meter, ReadGuard
from surgery.analysis.planning.repeats import Repeats
from surgery.analysis.planning.simulate import inference
from surgery.auto.machine import device_type
from surgery.passes._boundaries import entry_points
from surgery.rewrite.edits import Wrap
from surgery.rewrite.paths import resolve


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
    """By each component's path, the workloads seen. ``stopped`` says why the example did not run through."""

    workloads: dict[str, list[Workload]] = field(default_factory=dict)
    stopped: str | None = None


def record(root: Any, path: str, components: Iterable[str], example: Any) -> Recording:
    """Make the ``example`` on a fake copy of the object at ``path`` in ``root``.

    Args:
        components: Their paths in ``root``.
        example: A function of that object, or the inputs to call it with.
    """
    ledger = Ledger()
    meter, request = Meter(ledger, Counter()), example if callable(example) else ModelCall.of(example)
    try:
        fake = fake_copy(root, tensors_in(root), ledger)
        if not callable(example):
            request = fake_copy(request, tensors_in([request.args, request.kwargs]), ledger)
    except (TypeError, ValueError) as error:
        return Recording(stopped=str(error))
    recorders = {inner: _Recorder(resolve(fake, inner), meter) for inner in components}
    rng, stopped = RNG(), None
    try:
        with inference(), meter, ReadGuard(ledger):
            request(resolve(fake, path))
    except Exception as error:
        stopped = f"{type(error).__name__}: {error}"
        if not isinstance(error, NoValues):
            # The copy is on the host, where an accelerator's kernel may refuse a request that is right.
            if device_type() == "cpu" and not any(each.rounds for each in recorders.values()):
                raise ValueError(f"the example for auto fails: {stopped}") from error
            warnings.warn(f"the example for auto stopped early: {stopped}", stacklevel=5)
    finally:
        rng.restore()
    return Recording({inner: each.workloads() for inner, each in recorders.items() if each.rounds}, stopped)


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
        Repeats(meter, module)
        for name in entry_points({"": module}):
            Wrap(module, name, partial(self._call, name)).apply()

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
        self._is_running, before = True, self._meter.counts["flops"]
        try:
            return run(), self._meter.counts["flops"] - before
        finally:
            self._is_running = False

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
