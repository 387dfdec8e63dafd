"""Interpolation and adaptive pooling.

Both are separable: along each dim, an output is a weighted sum of a few inputs. The weights along
the sharded dim are measured by running torch's own kernel on a probe, so its rounding and its
treatment of the ends carry over. The other dims are resampled locally.
"""

from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._torch import without_dispatch_modes
from surgery.comm.collectives import Interval, tracks_grad, widened
from surgery.local.blocks import by_channels, check_channels
from surgery.local.tuning import tuned
from surgery.sharding.pieces import autocast_dtype, may_defer, on_piece, per_dim, windowed
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import ShardedTensor, defer, piece, summed

_ADAPTIVE = {F.adaptive_avg_pool1d: 1, F.adaptive_avg_pool2d: 2, F.adaptive_avg_pool3d: 3}
_PROBE_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class _Resize:
    """A call of ``F.interpolate``, by sizes or, if ``scales`` are given, by those."""

    sizes: tuple[int, ...]
    scales: tuple[float, ...] | None = None
    mode: str = "area"
    align_corners: bool | None = None
    antialias: bool = False

    def __call__(self, tensor: Tensor) -> Tensor:
        sizes = self.sizes if self.scales is None else None

        def resize(x: Tensor) -> Tensor:
            return F.interpolate(
                x, sizes, self.scales, self.mode, self.align_corners, antialias=self.antialias
            )

        return by_channels(resize, tensor, self.sizes)

    def along(self, axis: int, size: int, scale: float) -> "_Resize":
        """The same call with another target for one spatial axis."""
        sizes = (*self.sizes[:axis], size, *self.sizes[axis + 1 :])
        scales = self.scales and (*self.scales[:axis], scale, *self.scales[axis + 1 :])
        return replace(self, sizes=sizes, scales=scales)


@rule(F.interpolate)
def interpolate(
    call: Call,
    input: ShardedTensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    by_scale = scale_factor is not None and not recompute_scale_factor and mode != "area"
    scales = tuple(map(float, per_dim(scale_factor, input.ndim - 2))) if by_scale else None
    sides = zip(scales or (), input.shape[2:], call.out.shape[2:])
    if tracks_grad(input) and any(scale != 1 and old == new for scale, old, new in sides):
        return None  # whether torch's backward then ignores the scale depends on the piece's size
    return _resample(call, input, _Resize(call.out.shape[2:], scales, mode, align_corners, antialias))


@rule(*_ADAPTIVE)
def adaptive_avg_pool(call: Call, input: ShardedTensor, output_size: Any) -> Tensor | None:
    return (
        _resample(call, input, _Resize(call.out.shape[2:]))
        if input.ndim == _ADAPTIVE[call.func] + 2
        else None
    )


def _resample(call: Call, x: ShardedTensor, resize: _Resize) -> Tensor | None:
    layout, dim, axis = x.cut, x.cut.dim, x.cut.dim - 2
    nearest = resize.mode.startswith("nearest")
    if nearest and may_defer(x, call.out) and (repeated := _repeated(call, x, resize)) is not None:
        return repeated
    check_channels(x.shape[2:], resize.sizes)
    if axis < 0:
        return call.wrap(on_piece(resize, piece(x, layout), dim), layout)
    # The CPU's antialiasing kernel is wrong on inputs one position wide, such as probes and thin pieces.
    if layout.outer > 1 or resize.antialias or not (nearest or x.is_floating_point()):
        return None
    size = resize.sizes[axis]

    def across(local: Tensor, factor: int = 1) -> Tensor:
        return resize.along(axis, local.size(dim) * factor, factor)(local)

    if resize.mode == "area" and size == 1:
        rows = on_piece(across, widened(piece(x, layout)), dim)
        return summed(rows.sum(dim, keepdim=True) / layout.size, layout.group).to(x.dtype)

    probe_dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    taps = _measure_taps(resize, axis, layout.size, probe_dtype)

    def needs(start: int, stop: int) -> Interval:
        return min(taps.first[start:stop]), max(taps.last[start:stop]) + 1

    def compute(local: Tensor, start: int, stop: int) -> Tensor:
        origin = needs(start, stop)[0]
        if taps.factor:
            return across(local, taps.factor).narrow(dim, start - origin * taps.factor, stop - start)
        indices = torch.tensor([row[start:stop] for row in taps.indices], device=local.device) - origin
        if nearest:
            return across(local.index_select(dim, indices[0]))
        dtype = autocast_dtype(lambda x: F.interpolate(x, 1, None, resize.mode, resize.align_corners), local)
        rows = across(widened(local))
        weights = torch.tensor(
            [row[start:stop] for row in taps.weights], dtype=rows.dtype, device=rows.device
        )
        weights = weights.view(len(indices), -1, *[1] * (x.ndim - dim - 1))
        terms = (rows.index_select(dim, index) * weight for index, weight in zip(indices, weights))
        return reduce(torch.add, terms).to(dtype)

    return call.wrap(*windowed(x, size, needs, compute))


def _repeated(call: Call, x: ShardedTensor, resize: _Resize) -> Tensor | None:
    """A nearest upsample by whole factors, deferred."""
    factors = [1, 1, *(_measure_taps(resize, *axis, torch.float32).factor for axis in enumerate(x.shape[2:]))]
    if not all(factors):
        return None
    mosaic = x.mosaic.to(autocast_dtype(lambda x: F.interpolate(x, 1, mode=resize.mode), x))
    for dim, factor in enumerate(factors):
        mosaic = mosaic.repeat_interleave(dim, factor) if factor > 1 else mosaic
    layout = replace(x.cut, bounds=tuple(bound * factors[x.cut.dim] for bound in x.cut.bounds))
    return defer(mosaic, layout, call.out, x)


@dataclass(frozen=True)
class _Taps:
    """Output ``o`` is the sum over ``t`` of ``weights[t][o]`` times input ``indices[t][o]``.

    They are lists, since the compiler could not use tensors that were made outside its trace.
    """

    indices: list[list[int]]
    weights: list[list[float]]
    first: list[int]
    last: list[int]
    #: If not 0, the outputs are simply each input this many times.
    factor: int


@lru_cache(maxsize=256)
def _measure_taps(resize: _Resize, axis: int, length: int, dtype: torch.dtype) -> _Taps:
    size = resize.sizes[axis]
    shape = [length if other == axis else 1 for other in range(len(resize.sizes))]
    for other in range(len(shape)):
        if other != axis:
            resize = resize.along(other, 1, 1.0)

    def probe(signals: Tensor) -> Tensor:
        return resize(signals.view(1, -1, *shape)).reshape(-1, size)

    with (
        without_dispatch_modes(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        tuned(budget=None),
    ):
        positions = torch.arange(length)
        if resize.mode.startswith("nearest"):
            indices = probe(positions.to(dtype)).long()
            repeats = size % length == 0 and indices[0].equal(positions.repeat_interleave(size // length))
            sources = indices[0].tolist()
            return _Taps([sources], [[1.0] * size], sources, sources, size // length if repeats else 0)

        blocks = positions.split(max(1, _PROBE_ELEMENTS // max(length, size)))
        matrix = torch.cat([probe((block[:, None] == positions).to(dtype)).to_sparse() for block in blocks])
        (inputs, outputs), values = matrix.coalesce().indices(), matrix.coalesce().values()
        first = torch.full((size,), length - 1).scatter_reduce(0, outputs, inputs, "amin")
        last = first.scatter_reduce(0, outputs, inputs, "amax")
        indices = torch.minimum(first + torch.arange(int((last - first).max()) + 1)[:, None], last)
        weights = torch.zeros(indices.shape, dtype=dtype).index_put(
            (inputs - first[outputs], outputs), values
        )
        return _Taps(indices.tolist(), weights.tolist(), first.tolist(), last.tolist(), 0)
