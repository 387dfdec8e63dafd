"""Finding the first module that is given the right values and gives wrong ones.

Calls are paired by their inputs, not by their order: a rank may make only some of the original's calls,
or make them several times. So a module that merely passes an error on is never blamed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surgery._torch import backward_id, without_dispatch_modes
from surgery._tree import find
from surgery.analysis.trial import watch
from surgery.analysis.verification.observation import plain
from surgery.comm.redistribute import tracks_grad
from surgery.sharding.subclass import DistributedTensor

# A prime, so that no dim of a tensor lines up with it.
_SKETCH_SIZE = 8191
_LARGEST = 1e30
# An error that grows less than this in a module was there before it.
_JUMP = 4


class _Sketch(NamedTuple):
    """A tensor folded to a bounded size with random signs, so that every call's values can be kept."""

    shape: torch.Size
    values: Tensor

    @staticmethod
    def of(tensor: Tensor) -> "_Sketch":
        full = plain(tensor).to_dense()
        flat = (torch.view_as_real(full.resolve_conj()) if full.is_complex() else full).flatten().cpu()
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32)).nan_to_num(_LARGEST)
        flat = flat.clamp(-_LARGEST, _LARGEST)
        if len(flat) > _SKETCH_SIZE:
            rows = nn.functional.pad(flat, (0, -len(flat) % _SKETCH_SIZE)).view(-1, _SKETCH_SIZE)
            coins = torch.randint(2, (len(rows), 1), generator=torch.Generator().manual_seed(0), device="cpu")
            flat = rows.mul_(2 * coins - 1).sum(0)
        return _Sketch(tensor.shape, flat)

    def error(self, expected: "_Sketch") -> float:
        if self.shape != expected.shape or self.values.shape != expected.values.shape:
            return math.inf
        if not len(self.values):
            return 0
        return (self.values - expected.values).abs().max().item() / (expected.values.abs().max().item() or 1)


@dataclass
class _TracedCall:
    """What one call of a module was given and what it gave, going forward or backward."""

    path: str
    given: dict[Any, _Sketch]
    gave: dict[Any, _Sketch] = field(default_factory=dict)
    #: When it finished, if it has.
    time: int | None = None
    #: Entries that the original's step may have and this one can't, for a reason that lies elsewhere.
    excused: set[Any] = field(default_factory=set)


class _Alias(torch.autograd.Function):
    """Has the gradient that comes through one module alone. A view would lose its hooks when written to."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Trace:
    """Records each call of the modules in ``model``; with ``backward``, their gradients instead."""

    def __init__(self, model: Any, backward: bool) -> None:
        self.steps: list[_TracedCall] = []
        self._backward, self._clock = backward, count()
        watch(model, self._call)

    def _call(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inputs = {key: x for key, x in (*enumerate(args), *kwargs.items()) if isinstance(x, Tensor)}
        if backward_id() != -1 or not _have_values(inputs.values()):
            return forward(*args, **kwargs)
        step = _TracedCall(path, _sketches(inputs.items()))
        aliases = self._aliases(step, inputs) if self._backward else {}
        result = forward(
            *(aliases.get(id(x), x) for x in args), **{k: aliases.get(id(x), x) for k, x in kwargs.items()}
        )
        if _have_values(outputs := list(find(Tensor, result))):
            self.steps.append(step)
            if self._backward:
                self._await_gradients(step, outputs)
            else:
                step.gave, step.time = _sketches(enumerate(outputs)), next(self._clock)
        return result

    def _aliases(self, step: _TracedCall, inputs: dict[Any, Tensor]) -> dict[int, Tensor]:
        aliases = {id(x): _Alias.apply(x) for x in inputs.values() if tracks_grad(x)}
        for key, x in inputs.items():
            if id(x) in aliases:
                aliases[id(x)].register_hook(partial(self._gradient_left, step, key))
            else:
                step.excused.add(key)
        return aliases

    def _await_gradients(self, step: _TracedCall, outputs: list[Tensor]) -> None:
        for index, x in enumerate(outputs):
            if tracks_grad(x):
                x.register_hook(partial(self._gradient_arrived, step, ("gradient", index)))
            else:  # no gradient will arrive, and if this module cut it off, none will leave
                step.excused.add(("gradient", index))
                step.time = next(self._clock)

    def _gradient_arrived(self, step: _TracedCall, key: Any, gradient: Tensor | None) -> None:
        if gradient is not None:
            step.given |= _sketches([(key, gradient)])
            step.time = next(self._clock)

    def _gradient_left(self, step: _TracedCall, key: Any, gradient: Tensor | None) -> None:
        if gradient is not None:
            step.gave |= _sketches([(key, gradient)])
            step.time = next(self._clock)


def suspects(actual: Trace, expected: Trace, tolerance: float, final: float) -> Iterator[tuple[int, str]]:
    """The time in the original, and the path, of each call that adds an error.

    One within the tolerance counts too, if it could have grown into the ``final`` error of the model.
    """
    notable = min(tolerance, max(tolerance / 10, final / 30))
    originals = defaultdict(list)
    for step in expected.steps:
        if step.time is not None:
            originals[step.path].append(step)
    for step in actual.steps:
        times = []
        for original in originals[step.path] if step.time is not None else ():
            if (before := _error(step.given, original.given, step.excused)) > tolerance:
                continue
            if _error(step.gave, original.gave, step.excused) <= max(notable, _JUMP * before):
                break
            times.append(original.time or 0)
        else:
            if times:
                yield times[0], step.path


def strays(actual: Trace, expected: Trace, tolerance: float) -> bool:
    """Whether some call is given tensors of the right shapes with values that the original never gives it."""
    originals = defaultdict(list)
    for step in expected.steps:
        originals[step.path].append(step.given)
    errors = (min((_error(s.given, g) for g in originals[s.path]), default=0) for s in actual.steps)
    return any(tolerance < error < math.inf for error in errors)


def _error(actual: dict[Any, _Sketch], expected: dict[Any, _Sketch], excused: Container[Any] = ()) -> float:
    measured = (actual[key].error(sketch) for key, sketch in expected.items() if key in actual)
    complete = all(key in actual or key in excused for key in expected)
    return max(measured, default=0) if complete else math.inf


def _have_values(tensors: Iterable[Tensor]) -> bool:
    """Any other subclass may stand for what another rank computes, and must not even be asked."""
    return all(
        (type(x) in (Tensor, nn.Parameter) or isinstance(x, DistributedTensor) or hasattr(x, "placements"))
        and not (x.is_meta or x.is_nested)
        for x in tensors
    )


def _sketches(tensors: Iterable[tuple[Any, Tensor]]) -> dict[Any, _Sketch]:
    with without_dispatch_modes(), torch.no_grad():  # a dry run of tiles must not take this for work
        return {key: _Sketch.of(x) for key, x in tensors}
