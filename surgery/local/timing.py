"""Timing the algorithms for one convolution, on a sample of its outputs."""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor

from surgery._device import synchronize
from surgery._torch import without_dispatch_modes
from surgery.local.algorithms import Algorithm, ConvolutionCall
from surgery.local.blocks import assemble
from surgery.local.convolution import ALGORITHMS, Piece
from surgery.local.device import least_large_work

# A sample has the work of this many of the least convolutions that are measured. With fewer positions than
# the second figure, reading the weight would take longer than applying it.
_SAMPLE_WORK, _LEAST_POSITIONS = 8, 1024
# It has only some of the output channels of a weight with more elements than this, but no fewer than that.
_SAMPLE_WEIGHT, _LEAST_CHANNELS = 1 << 20, 128
# A first run may load a kernel or touch new memory, so the faster of two counts. While they have taken
# less than these seconds, there are more.
_LEAST_RUNS, _MOST_RUNS, _SHORT = 2, 5, 0.02


def time_algorithms(
    piece: Piece,
    names: Iterable[str],
    tensors: tuple[Sequence[Tensor], Tensor, Tensor | None],
    keeps_weight: bool,
    deadline: float,
) -> dict[str, float]:
    """The seconds that each would take for all of ``piece``. One that the device refuses is left out."""
    parts, weight, bias = tensors
    channels = (
        len(weight) if piece.conv.groups > 1 else max(_SAMPLE_WEIGHT // weight[0].numel(), _LEAST_CHANNELS)
    )
    conv = replace(piece.conv, out_channels=min(channels, len(weight)))
    sides = _sample_sides(conv, piece)
    sample, found = conv.window(piece.x, tuple(map(range, sides))), {}

    def seconds(algorithm: Algorithm, folded: Tensor, bias: Tensor | None) -> float:
        prepare = partial(algorithm.prepare, folded)
        preparing, prepared = (0.0, prepare()) if keeps_weight else _timed(prepare, conv.device)
        steps = algorithm.steps

        def run() -> Tensor:
            return assemble(sides, algorithm.order, ((at, step(parts, prepared, bias)) for at, step in steps))

        running = _timed(run, conv.device)[0] * math.prod(piece.direct.shape) / math.prod(sides)
        return running + preparing * len(weight) / len(folded)

    with without_dispatch_modes():
        weights = piece.folded(weight[:channels]), None if bias is None else bias[:channels]
        for name in takewhile(lambda _: time.monotonic() < deadline, names):
            try:
                found[name] = seconds(ALGORITHMS[name](conv, sample), *weights)
            except RuntimeError as error:  # there is no such kernel, or no memory for it
                warnings.warn(f"fast_conv leaves out {name}, which failed: {error}", stacklevel=2)
    return found


def _sample_sides(conv: ConvolutionCall, piece: Piece) -> list[int]:
    """A corner of the output. Its longest side is halved in turn, to whole tiles."""
    sides, work_of_each = conv.output_shape(piece.x.shape), piece.work // math.prod(piece.direct.shape)
    most = _SAMPLE_WORK * least_large_work(conv.device) // work_of_each
    while math.prod(sides) > max(most, _LEAST_POSITIONS * conv.out_channels):
        dim = max(conv.divisible_dims, key=sides.__getitem__)
        if sides[dim] <= 4:
            break
        sides[dim] = 4 * math.ceil(sides[dim] / 8)
    return sides


def _timed(function: Callable[[], Tensor], device: torch.device) -> tuple[float, Tensor]:
    times: list[float] = []
    while len(times) < (_MOST_RUNS if sum(times) < _SHORT else _LEAST_RUNS):
        synchronize(device)
        start = time.perf_counter()
        result = function()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times), result
