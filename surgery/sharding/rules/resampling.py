"""Interpolation and adaptive pooling.

Both are separable: along each dim, an output is a weighted sum of a few inputs. The weights along
the sharded dim are measured by running torch's own kernel on a probe, so its rounding and its
treatment of the ends carry over. The other dims are resampled locally.
"""

from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery._torch import with_torch_function, without_dispatch_modes
from surgery.comm.collectives import widened
from surgery.comm.intervals import Interval
from surgery.local.blocks import by_channels, check_channels
from surgery.local.constant import Constant
from surgery.local.idle import on_shard
from surgery.local.tuning import tuned
from surgery.sharding.plan import Call, OpPlan, Sharded, rule
from surgery.sharding.rules.common import Kernel, as_parts, autocast_dtype, may_be_lazy, per_dim, unless_idle
from surgery.sharding.rules.windows import windowed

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
    input: Sharded,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> OpPlan | None:
    by_scale = scale_factor is not None and not recompute_scale_factor and mode != "area"
    scales = tuple(map(float, per_dim(scale_factor, input.ndim - 2))) if by_scale else None
    sides = zip(scales or (), input.shape[2:], call.out.shape[2:])
    if input.tracked and any(scale != 1 and old == new for scale, old, new in sides):
        return None  # whether torch's backward then ignores the scale depends on the shard's size
    return _resample(call, input, _Resize(call.out.shape[2:], scales, mode, align_corners, antialias))


@rule(*_ADAPTIVE)
def adaptive_avg_pool(call: Call, input: Sharded, output_size: Any) -> OpPlan | None:
    if input.ndim == _ADAPTIVE[call.func] + 2:
        return _resample(call, input, _Resize(call.out.shape[2:]))
    return call.as_given(partial(_as_one_sample, call.func))


def _as_one_sample(func: Any, input: Tensor, output_size: Any) -> Tensor:
    with with_torch_function():
        pooled: Tensor = func(input.unsqueeze(0), output_size).squeeze(0)
    return pooled


def _resample(call: Call, x: Sharded, resize: _Resize) -> OpPlan | None:
    layout, dim, axis = x.layout, x.layout.dim, x.layout.dim - 2
    nearest = resize.mode.startswith("nearest")
    if nearest and may_be_lazy(x, call.out) and (repeated := _repeated(call, x, resize)) is not None:
        return repeated
    check_channels(x.shape[2:], resize.sizes)
    if axis < 0:
        return OpPlan(unless_idle(resize, layout), [x.local], call.sharded(layout))
    # The CPU's antialiasing kernel is wrong on inputs one position wide, such as probes and thin shards.
    if layout.outer > 1 or resize.antialias or not (nearest or x.dtype.is_floating_point):
        return None
    size = resize.sizes[axis]

    def across(length: int, factor: int = 1) -> _Resize:
        return resize.along(axis, length * factor, factor)

    if resize.mode == "area" and size == 1:
        rows = across(layout.length or 1)

        def term(local: Tensor) -> Tensor:
            return on_shard(rows, widened(local), dim).sum(dim, keepdim=True) / layout.size

        return OpPlan(lambda total: total.to(x.dtype), [OpPlan(term, [x.local], call.summed(x.group)).given])

    taps = _measure_taps(
        resize, axis, layout.size, torch.float64 if x.dtype == torch.float64 else torch.float32
    )

    def needs(start: int, stop: int) -> Interval:
        return min(taps.first[start:stop]), max(taps.last[start:stop]) + 1

    def kernel_for(start: int, stop: int) -> Kernel:
        origin, end = needs(start, stop)
        others = across(stop - start if nearest and not taps.factor else end - origin, taps.factor or 1)
        indices = Constant([[index - origin for index in row[start:stop]] for row in taps.indices])
        if taps.factor:
            return lambda local: others(local).narrow(dim, start - origin * taps.factor, stop - start)
        if nearest:
            return lambda local: others(local.index_select(dim, indices.on(local.device, torch.int64)[0]))
        dtype = autocast_dtype(lambda x: F.interpolate(x, 1, None, resize.mode, resize.align_corners), x)
        return partial(
            _blended, others, dim, indices, Constant([row[start:stop] for row in taps.weights]), dtype
        )

    kernel, source, result = windowed(x, size, needs, kernel_for)
    return OpPlan(kernel, [source], call.sharded(result))


def _blended(
    others: _Resize, dim: int, indices: Constant, weights: Constant, dtype: torch.dtype, x: Tensor
) -> Tensor:
    rows = others(widened(x))
    by_tap = weights.on(x.device, rows.dtype).view(len(weights.values), -1, *[1] * (x.ndim - dim - 1))
    terms = (
        rows.index_select(dim, index) * weight
        for index, weight in zip(indices.on(x.device, torch.int64), by_tap)
    )
    return reduce(torch.add, terms).to(dtype)


def _repeated(call: Call, x: Sharded, resize: _Resize) -> OpPlan | None:
    """A nearest upsample by whole factors, as a lazy view."""
    factors = [1, 1, *(_measure_taps(resize, *axis, torch.float32).factor for axis in enumerate(x.shape[2:]))]
    if not all(factors):
        return None
    view, dtype = x.view, autocast_dtype(lambda x: F.interpolate(x, 1, mode=resize.mode), x)
    for dim, factor in enumerate(factors):
        view = view.repeat_interleave(dim, factor) if factor > 1 else view
    layout = replace(x.layout, bounds=tuple(bound * factors[x.layout.dim] for bound in x.layout.bounds))
    return OpPlan(as_parts(dtype), [x.parts], call.sharded(layout, lazy=view))


@dataclass(frozen=True)
class _Taps:
    """Output ``o`` is the sum over ``t`` of ``weights[t][o]`` times input ``indices[t][o]``."""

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
