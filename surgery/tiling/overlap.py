"""Overlapped, blended tiles for a model that has none of its own."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from surgery._torch import without_dispatch_modes
from surgery._tree import find, replace
from surgery.comm.collectives import widened
from surgery.tiling.phantom import NotParallel


@dataclass(frozen=True)
class Overlap:
    """Tiles over the last two dims, in latent positions: those of the smaller of input and output.

    Unless ``forced``, they are only for a method that turns out to make a single tile by itself.
    """

    size: int
    overlap: int
    forced: bool

    def __post_init__(self) -> None:
        if self.size < 1:
            raise ValueError(f"tile_size must be at least 1, not {self.size}")
        if not 0 <= self.overlap < self.size:
            raise ValueError(f"overlap must be from 0 to below tile_size ({self.size}), not {self.overlap}")

    def __str__(self) -> str:
        when = "" if self.forced else "if the model makes no tiles itself, "
        return f"{when}a latent above {self.size} a side is split into tiles that overlap by {self.overlap}"

    def may_tile(self, inputs: Any) -> bool:
        x = _main_input(inputs)
        return x is not None and max(x.shape[-2:]) > self.size

    def spans(self, length: int) -> list[range]:
        """The fewest tiles that cover ``length``, all of one size and no larger than they need to be."""
        if length <= self.size:
            return [range(length)]
        count = math.ceil((length - self.overlap) / (self.size - self.overlap))
        size = math.ceil((length + (count - 1) * self.overlap) / count)
        starts = [index * (length - size) // (count - 1) for index in range(count)]
        return [range(start, start + size) for start in starts]

    def tiled(
        self, method: Callable[..., Any], inputs: Any, result_shapes: Sequence[torch.Size] | None
    ) -> Callable[..., Any] | None:
        """``method`` run tile by tile, or None if one tile is enough. It returns ``result_shapes``."""
        x = _main_input(inputs)
        assert x is not None
        if not result_shapes or any(
            len(shape) < 3 or shape[-2:] != result_shapes[0][-2:] for shape in result_shapes
        ):
            raise NotParallel("it does not return images or videos of one size, so tiles can't be blended")
        pairs = list(zip(x.shape[-2:], result_shapes[0][-2:]))
        if any(max(pair) % min(pair) for pair in pairs):
            raise NotParallel(f"its output {tuple(result_shapes[0][-2:])} is no whole multiple of its input")
        height, width = map(min, pairs)
        grid = _Grid(height, width, tuple(self.spans(height)), tuple(self.spans(width)))
        if len(grid.rows) == len(grid.columns) == 1:
            return None
        return lambda *args, **kwargs: grid.run(method, args, kwargs, result_shapes)


def _main_input(inputs: Any) -> Tensor | None:
    return next((tensor for tensor in find(Tensor, inputs) if tensor.ndim >= 4), None)


@dataclass(frozen=True)
class _Grid:
    height: int
    width: int
    rows: tuple[range, ...]
    columns: tuple[range, ...]

    def run(
        self,
        method: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        shapes: Sequence[torch.Size],
    ) -> Any:
        totals: list[Tensor] = []
        down, across = shapes[0][-2] // self.height, shapes[0][-1] // self.width
        for (i, row), (j, column) in itertools.product(enumerate(self.rows), enumerate(self.columns)):
            crop = partial(self._crop, row, column)
            tile_args, tile_kwargs = replace(Tensor, crop, (args, kwargs))
            result = method(*tile_args, **tile_kwargs)
            tiles = [widened(tensor) for tensor in find(Tensor, result)]
            totals = totals or [tile.new_zeros(shape) for tile, shape in zip(tiles, shapes)]
            for total, tile in zip(totals, tiles):
                if (window := self._window(row, column, total)).shape != tile.shape:
                    raise NotParallel("the last two dims of its result are not its input's, scaled")
                blends = tile.is_floating_point() or tile.is_complex()
                like = tile.dtype, tile.device, blends
                weight = _fades(self.rows, down, *like)[i][:, None] * _fades(self.columns, across, *like)[j]
                window.add_(tile * weight)
        blended = iter(totals)
        return replace(Tensor, lambda tensor: next(blended).to(tensor.dtype), result)

    def _crop(self, row: range, column: range, tensor: Tensor) -> Tensor:
        """Other arguments that are images too, such as a mask, are cropped along with the main one."""
        if tensor.ndim < 4 or tensor.size(-2) % self.height or tensor.size(-1) % self.width:
            return tensor
        return self._window(row, column, tensor)

    def _window(self, row: range, column: range, tensor: Tensor) -> Tensor:
        down, across = tensor.size(-2) // self.height, tensor.size(-1) // self.width
        return tensor[..., row.start * down : row.stop * down, column.start * across : column.stop * across]


@lru_cache(maxsize=32)
def _fades(
    spans: tuple[range, ...], scale: int, dtype: torch.dtype, device: torch.device, blends: bool
) -> Tensor:
    """A row of weights for each tile along one dim, kept on the device. Over all tiles, they sum to 1.

    They fall linearly towards a tile's ends. Where values can't be blended, the largest takes all.
    """
    # A dry run may be the first to ask, and autograd the next.
    with without_dispatch_modes(), torch.inference_mode(False):
        return _host_fades(spans, scale, blends).to(dtype).to(device)


def _host_fades(spans: tuple[range, ...], scale: int, blends: bool) -> Tensor:
    length = len(spans[0]) * scale
    positions = torch.arange(length, dtype=torch.float64, device="cpu")
    windows = [slice(span.start * scale, span.stop * scale) for span in spans]
    tents = positions.new_zeros(len(spans), windows[-1].stop)
    for tent, window in zip(tents, windows):
        tent[window] = torch.minimum(positions + 0.5, length - 0.5 - positions)
    if blends:
        weights = tents / tents.sum(0)
    else:
        weights = tents.argmax(0) == torch.arange(len(spans), device="cpu")[:, None]
    return torch.stack([row[window] for row, window in zip(weights, windows)])
