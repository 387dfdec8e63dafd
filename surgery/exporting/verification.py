"""Running a new graph once, to see that the recorder has missed nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from surgery._torch.exporting import without_autocast

aten = torch.ops.aten

_UNINITIALIZED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_TIGHT, _LOOSE = 1e-4, 0.1


class _Poisoning(fx.Interpreter):
    """New memory may still hold the right values, from the kernel that the graph lacks."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        result = super().call_function(target, args, kwargs)
        if getattr(target, "overloadpacket", None) in _UNINITIALIZED:
            result.fill_(torch.nan if result.is_floating_point() else 1)
        return result


def replay(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    with torch.no_grad(), without_autocast():
        results: Sequence[Tensor] = _Poisoning(graph).run(*inputs, enable_io_processing=False)
    return results


def tolerance(graph: fx.Graph, first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    """A graph runs the very kernels of the call, so it is large only if two calls show that they vary."""
    if agree(first, second, 0):
        return _TIGHT
    values = (node.meta.get("val") for node in graph.nodes)
    dtypes = {x.dtype for x in values if isinstance(x, Tensor) and x.is_floating_point()}
    return max([_TIGHT, *(torch.finfo(dtype).eps ** 0.5 for dtype in dtypes if dtype.itemsize > 1)])


def agree(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """To within a share of each expected tensor's largest magnitude."""
    return len(actual) == len(expected) and all(_is_close(a, b, tolerance) for a, b in zip(actual, expected))


def resemble(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """For results of other kernels, where only a gross difference tells. Rounding may flip any index."""
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return False
    floats = (
        [x.float().nan_to_num(0, 0, 0) for x in pair]
        for pair in zip(actual, expected)
        if pair[0].is_floating_point()
    )
    return not any(torch.dist(a, b) > _LOOSE * b.norm() + _TIGHT for a, b in floats)


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.numel() or not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(actual, expected)
    if expected.element_size() == 1:
        actual, expected = actual.float(), expected.float()
    scale = float(expected.abs().nan_to_num(0, 0).max())
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
