"""Running a case on the ranks, against the untouched model."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cases import Case
from torch import Tensor, nn

import surgery
from surgery._torch import TorchDispatchMode
from surgery.analysis.planning.kernels import flops

RANKS = 3
TOLERANCE = 1e-4
MOST_SHARE = 1.5 / RANKS


@dataclass(frozen=True)
class Result:
    #: The largest difference, as a share of the untouched output's largest magnitude.
    error: float
    #: Of the untouched model's arithmetic.
    share: float
    #: (Module path, operation) -> fallback gathers.
    gathers: Counter[tuple[str, str]]

    @property
    def is_wrong(self) -> bool:
        return self.error > TOLERANCE


def worst(results: Sequence[Result]) -> Result:
    """Each figure from the rank on which it is highest."""
    gathers = max((result.gathers for result in results), key=Counter.total)
    return Result(max(r.error for r in results), max(r.share for r in results), gathers)


def measure(case: Case, passes: Sequence[str], mesh: dict[str, int] | None = None) -> list[Result]:
    """This rank's result under each pass."""
    model, call = case.build()
    expected, everything = _counted(call)
    results = []
    for name in passes:
        surgery.apply_passes(model, [name], mesh=mesh)
        actual, mine = _counted(call)
        results.append(Result(_distance(actual, expected), mine / everything, surgery.report(model).gathers))
        surgery.undo(model)
    return results


class _Arithmetic(TorchDispatchMode):
    """Counts what this rank's kernels compute: convolutions, matrix products and attention."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if set(types) - {Tensor, nn.Parameter}:
            return NotImplemented  # it comes back with the pieces
        result = func(*args, **(kwargs or {}))
        self.total += flops(func, args, kwargs or {}, result)
        if func.overloadpacket is torch.ops.aten._grouped_mm:  # mixtures of experts; torch has no formula
            self.total += 2 * result.numel() * args[0].size(-1)
        return result


def _counted(call: Callable[[], Tensor]) -> tuple[Tensor, int]:
    with torch.no_grad(), _Arithmetic() as arithmetic:
        return call(), arithmetic.total


def _distance(actual: Tensor, expected: Tensor) -> float:
    if type(actual) is not Tensor or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    return ((actual - expected).abs().max() / expected.abs().max()).nan_to_num(math.inf).item()
