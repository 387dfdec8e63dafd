"""Winograd's minimal filtering, as matrix products on channels-last tiles.

F(m, r) gives m outputs of a kernel with r taps from m + r - 1 multiplications, and dims nest. A tile of
4 by 4 under a kernel of 3 by 3 so takes 36 in place of 144. Each multiplication is a matrix product over the
channels, which outweighs the transforms of the input and the output.

The transforms magnify rounding, so they and the products are done in float32 at least.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from surgery._torch import without_dispatch_modes
from surgery.local.algorithms import Algorithm, Convolver, channels_last
from surgery.local.blocks import Block, grid, within_budget
from surgery.local.device import block_bytes, gains_from_sweeps, multiplies_exactly
from surgery.local.lazy import LazyView

# For each count of multiplications, where the polynomials are evaluated beside at infinity. Reciprocal pairs
# near 1 round several times less than the usual 1 and 2. Larger tiles would round too much.
_POINTS = {
    1: (),
    2: (0,),
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 1, -1, 0.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
}
_MOST_POINTS = max(_POINTS)


class _Filter(NamedTuple):
    """F(outputs, taps) along one dim."""

    outputs: int
    taps: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    @staticmethod
    def cheapest(count: int, taps: int) -> "_Filter":
        """For ``count`` outputs, of which the last tile may have too many."""
        filters = [_Filter(size, taps) for size in range(1, _MOST_POINTS - taps + 2)] if taps > 1 else []
        return min(filters, key=lambda f: f.points * math.ceil(count / f.outputs), default=_Filter(1, taps))


class _Transforms(NamedTuple):
    input: Tensor
    weight: Tensor
    output: Tensor


@lru_cache(maxsize=256)
def _transforms(filters: tuple[_Filter, ...], dtype: torch.dtype, device: torch.device) -> _Transforms:
    """For the flattened tiles of some dims."""

    def powers(points: int, count: int) -> Tensor:
        rows = [[point**power for power in range(count)] for point in _POINTS[points]]
        return torch.tensor([*rows, [0] * (count - 1) + [1]], dtype=torch.float64, device="cpu")

    with without_dispatch_modes(), torch.inference_mode(False):
        by_dim = (
            (powers(f.points, f.points).inverse().T, powers(f.points, f.taps), powers(f.points, f.outputs).T)
            for f in filters
        )
        products = (reduce(torch.kron, map(Tensor.contiguous, factors)) for factors in zip(*by_dim))
        return _Transforms(*(matrix.to(dtype).to(device) for matrix in products))


class Winograd(Algorithm):
    """In height and width, with a batched product for each tap in time."""

    name = "winograd"

    def serves(self) -> bool:
        conv = self.conv
        return (
            conv.first_spatial == 2
            and len(conv.kernel) > 1
            and {*conv.stride, *conv.dilation, conv.groups} == {1}
            and 1 < max(conv.kernel[-2:]) < _MOST_POINTS
            and conv.dtype.is_floating_point
            and multiplies_exactly(conv.device)
        )

    @property
    def order(self) -> Sequence[int]:
        return channels_last(len(self.shape))

    @property
    def weight_form(self) -> object:
        return self._time, self._plane

    def prepare(self, weight: Tensor) -> Tensor:
        """As (points, output channels, input channels), with a dim in front for the taps that stay apart."""
        matrix = self._matrices(*self._plane, *filter(None, [self._time])).weight
        if weight.ndim == 4:
            weight = weight.unsqueeze(2)
        taps = weight.permute(3, 4, 2, 0, 1)[None] if self._time else weight.permute(2, 3, 4, 0, 1)
        taps = taps.reshape(len(taps), matrix.size(1), -1).to(self._dtype)
        return torch.bmm(matrix.expand(len(taps), -1, -1), taps).unflatten(2, weight.shape[:2])

    @property
    def channels_at_once(self) -> int:
        """On the host, a larger tensor would also get new pages each time."""
        points = math.prod(each.points for each in self._plane) * self.x.shape[1]
        points *= self._time.points if self._time else math.prod(self.conv.kernel[:-2])
        return max(2 * block_bytes(self.conv.device) // (points * self._dtype.itemsize) // 16, 1) * 16

    @cached_property
    def steps(self) -> list[tuple[Block, Convolver]]:
        return [(block, self._plan_tiles(block)) for block in self._blocks()]

    @property
    def _time(self) -> _Filter | None:
        return None

    @cached_property
    def _plane(self) -> tuple[_Filter, _Filter]:
        """The same for any size, so that one prepared weight serves all shards and resolutions."""
        rows, columns = (_Filter(_MOST_POINTS + 1 - n if n > 1 else 1, n) for n in self.conv.kernel[-2:])
        return rows, columns

    @property
    def _dtype(self) -> torch.dtype:
        return torch.promote_types(self.conv.dtype, torch.float32)

    def _matrices(self, *filters: _Filter) -> _Transforms:
        return _transforms(filters, self._dtype, self.conv.device)

    def _blocks(self) -> Iterator[Block]:
        """Strips of whole tiles, whose transforms keep within the budget. Columns are split last."""
        conv, shape, (rows, columns) = self.conv, self.shape, self._plane
        units = [1, shape[1], *[1] * (len(shape) - 4), rows.outputs, columns.outputs]
        if self._time is not None:
            units[2] = self._time.outputs
        tiles = [math.ceil(size / unit) for size, unit in zip(shape, units)]
        counts = [1 if dim == 2 and self._time else count for dim, count in enumerate(tiles)]

        def fits() -> bool:
            frames = counts[2] * units[2] + conv.kernel[0] - 1 if len(shape) == 5 else 1
            points = counts[0] * frames * counts[-2] * counts[-1] * rows.points * columns.points
            inputs, outputs = points * self.x.shape[1], points * shape[1]
            is_small = (inputs + outputs) * self._dtype.itemsize <= block_bytes(conv.device)
            return is_small and within_budget(self._dtype, conv.device, inputs, outputs)

        for dim in 0, -2, *[2] * (len(shape) == 5), -1:
            while counts[dim] > 1 and not fits():
                counts[dim] = math.ceil(tiles[dim] / math.ceil(tiles[dim] / (counts[dim] - 1)))
        return grid(shape, [count * unit for count, unit in zip(counts, units)])

    def _plan_tiles(self, block: Block) -> Convolver:
        time, (rows, columns), dtype = self._time, self._plane, self._dtype
        sizes, is_video = list(map(len, block)), len(block) == 5
        high, wide = math.ceil(sizes[-2] / rows.outputs), math.ceil(sizes[-1] / columns.outputs)
        frames = time.outputs if time else sizes[2] if is_video else 1
        covered = [*sizes[:2], *[frames] * is_video, high * rows.outputs, wide * columns.outputs]
        read = self._window(block, covered).reader(self.order)
        count, plane = sizes[0] * high * wide, self._matrices(rows, columns)
        in_time, crop = time and self._matrices(time), tuple(map(slice, sizes))
        # Dim by dim is a third of the arithmetic, but one more pass through memory.
        by_dim = [self._matrices(each).input for each in (rows, columns)]
        inward = by_dim if gains_from_sweeps(self.conv.device) else [plane.input]

        def convolve(parts: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
            x = read(parts) if is_video else read(parts).unsqueeze(2)
            if in_time is not None:  # before the tiles overlap
                x = x.movedim(1, -1).to(dtype)
                x = _along_next(x, in_time.input).view(x.shape).movedim(-1, 1)
            tiles = x.unfold(3, rows.points, rows.outputs).unfold(4, columns.points, columns.outputs)
            tiles = tiles.permute(5, 6, 2, 0, 3, 4, 1).contiguous().to(dtype)
            points = reduce(_along_next, inward, tiles.view(1, -1)).view(len(plane.input), -1, x.size(1))
            del tiles
            if in_time is None:
                out = _for_each_tap(points, weight, count)
            else:
                out = torch.bmm(points.view(weight.size(1), count, -1), weight[0].mT)
                out = _along_next(out.view(len(points), -1), in_time.output)
            del points
            out = _along_next(out.view(1, -1), plane.output)
            out = out.view(rows.outputs, columns.outputs, frames, sizes[0], high, wide, -1)
            if bias is not None:
                out += bias
            out = out.to(parts[0].dtype).permute(3, 6, 2, 4, 0, 5, 1)
            if covered == sizes:
                return out
            return out.movedim(1, -1).reshape(covered[0], *covered[2:], -1).movedim(-1, 1)[crop]

        return convolve

    def _window(self, block: Block, sizes: Sequence[int]) -> LazyView:
        """The input for ``sizes`` outputs from the start of ``block``, with zeros beyond the ends."""
        x = self.x.window(0, block[0].start, block[0].stop)
        for dim, taps in enumerate(self.conv.kernel, 2):
            x = x.window(dim, block[dim].start, block[dim].start + sizes[dim] + taps - 1)
        return x


class Winograd3d(Winograd):
    """In time as well, which halves the products again for four frames, and doubles the prepared weight."""

    name = "winograd3d"

    def serves(self) -> bool:
        return len(self.conv.kernel) == 3 and super().serves() and self._time.outputs > 1

    @cached_property
    def _time(self) -> _Filter:
        return _Filter.cheapest(self.shape[2], self.conv.kernel[0])


def _for_each_tap(points: Tensor, weight: Tensor, count: int) -> Tensor:
    """``points`` is (points in the plane, frames times the ``count`` tiles of each, channels)."""
    rows = points.size(1) - (len(weight) - 1) * count
    out = torch.bmm(points[:, :rows], weight[0].mT)
    for tap in range(1, len(weight)):
        out.baddbmm_(points.narrow(1, tap * count, rows), weight[tap].mT)
    return out


def _along_next(x: Tensor, matrix: Tensor) -> Tensor:
    """Transform the dim that comes after the first one in ``x``. In the result it has joined the first."""
    return torch.bmm(matrix.expand(len(x), -1, -1), x.reshape(len(x), matrix.size(1), -1)).flatten(0, 1)
