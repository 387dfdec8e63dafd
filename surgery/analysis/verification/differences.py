"""How far two observations are apart, and how far they may be."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery.analysis.verification.observation import Observation
from surgery.comm.collectives import widened
from surgery.comm.world import position


class Tolerance(NamedTuple):
    """Shares of the largest magnitude in the original's tensor."""

    output: float
    gradient: float

    @staticmethod
    def of(dtypes: Iterable[torch.dtype | None], output: float | None = None) -> "Tolerance":
        """That of the coarsest dtype; or ``output``, with the gradients' in the same proportion to it."""
        usual = max((_TOLERANCES[d] for d in dtypes if d in _TOLERANCES), default=_TOLERANCES[torch.float32])
        return usual if output is None else Tolerance(output, output * usual.gradient / usual.output)


_TOLERANCES: dict[torch.dtype | None, Tolerance] = {
    torch.float64: Tolerance(1e-7, 2e-6),
    torch.float32: Tolerance(1e-4, 2e-3),
    torch.float16: Tolerance(1e-2, 5e-2),
    torch.bfloat16: Tolerance(5e-2, 2e-1),
}
# A gradient that is zero in theory, as that of a bias before a norm, is all rounding error. So none is
# measured against less than this share of the largest gradient.
_GRADIENT_FLOOR = 1e-2


@dataclass(frozen=True)
class Difference:
    """One output, gradient or buffer, on the rank where it is furthest from the original's."""

    kind: str
    name: str
    #: The largest difference, as a share of the largest magnitude. Infinite if there is a ``problem``.
    error: float
    tolerance: float
    rank: int
    #: Why the values could not be compared.
    problem: str | None = None

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


def differences(actual: Observation, expected: Observation, tolerance: Tolerance) -> list[Difference]:
    floor = _GRADIENT_FLOOR * max(map(magnitude, expected.gradients.values()), default=0)
    kept = {name: x for name, x in expected.buffers.items() if name in actual.buffers}  # a pass may fold one
    return [
        *compare("output", actual.outputs, expected.outputs, tolerance.output),
        *compare("gradient", actual.gradients, expected.gradients, tolerance.gradient, floor),
        *compare("buffer", {name: actual.buffers[name] for name in kept}, kept, tolerance.output),
    ]


def compare(
    kind: str, actual: dict[str, Any], expected: dict[str, Any], tolerance: float, floor: float = 0
) -> Iterator[Difference]:
    for name in expected | actual:
        difference = Difference(kind, name, math.inf, tolerance, position()[0])
        if name not in actual or name not in expected:
            yield replace(difference, problem="is missing" if name in expected else "is not in the original")
        elif problem := obstacle(actual[name], expected[name]):
            yield replace(difference, problem=problem)
        elif isinstance(expected[name], (Tensor, float)):
            each = errors(torch.as_tensor(actual[name]), torch.as_tensor(expected[name]), floor)
            error = each.max().item() if each.numel() else 0.0
            problem = "has NaN, infinite or whole-number values that differ" if error == math.inf else None
            yield replace(difference, error=error, problem=problem)


def obstacle(actual: Any, expected: Any) -> str | None:
    """Why ``errors`` can't compare the two, or how values that are not measured differ."""
    if type(actual) is not type(expected):
        return f"is a {type(actual).__name__}, not a {type(expected).__name__}"
    if not isinstance(expected, Tensor):
        return (
            None if isinstance(expected, float) or actual == expected else f"is {actual!r}, not {expected!r}"
        )
    if actual.shape != expected.shape:
        return f"has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    if actual.dtype != expected.dtype:
        return f"is {actual.dtype}, not {expected.dtype}"
    return "has no values" if actual.is_meta and not expected.is_meta else None


def errors(actual: Tensor, expected: Tensor, floor: float = 0) -> Tensor:
    """Each element's error. Integers, NaN, infinities and a mask's huge values must be matched exactly."""
    if expected.is_meta:
        return torch.zeros(0)
    actual, expected = actual.detach().cpu().to_dense(), expected.detach().cpu().to_dense()
    scale, ordinary = max(magnitude(expected), floor), _ordinary(expected)
    actual, expected = widened(actual), widened(expected)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if not ordinary.any():
        return torch.where(same, 0, math.inf)
    measured = ((actual - expected).abs() / (scale or 1)).nan_to_num(math.inf, math.inf)
    return measured.masked_fill(~ordinary, math.inf).masked_fill(same, 0)


def magnitude(tensor: Tensor) -> float:
    tensor = tensor.detach().to_dense()
    ordinary = _ordinary(tensor)
    return tensor.abs().masked_fill(~ordinary, 0).max().item() if ordinary.any() else 0.0


def _ordinary(x: Tensor) -> Tensor:
    if not (x.is_floating_point() or x.is_complex()):
        return torch.zeros_like(x, dtype=torch.bool)
    return widened(x).abs() < torch.finfo(x.dtype).max / 2
