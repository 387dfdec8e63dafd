"""Convolutions of one rank's data: folded into pieces, each of which an algorithm computes in blocks."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from torch import Tensor

from surgery.comm.intervals import even_intervals
from surgery.local.algorithms import (
    Algorithm,
    ChannelsLast,
    ConvolutionCall,
    Convolver,
    FramesAsBatch,
    channels_last,
    dense_in,
)
from surgery.local.blocks import Block, assemble
from surgery.local.folding import Run, fold, weight_folder
from surgery.local.lazy import LazyView
from surgery.local.tuning import current_tuning
from surgery.local.winograd import Winograd, Winograd3d

ALGORITHMS = {kind.name: kind for kind in (Algorithm, ChannelsLast, FramesAsBatch, Winograd, Winograd3d)}


class Piece:
    """The outputs that one way to fold the weight gives, as a convolution of their own."""

    def __init__(self, whole: ConvolutionCall, x: LazyView, runs: Sequence[Run]) -> None:
        self.conv, self.runs = replace(whole, kernel=[run.size for run in runs]), runs
        self.x = LazyView(x.parts, (*x.indices[: whole.first_spatial], *(run.inputs for run in runs)))
        self.direct, self._folder = Algorithm(self.conv, self.x), weight_folder(whole.kernel, runs)
        #: Equal for pieces that fold alike. None if the weight is used as it is.
        self.folding = self._folder and tuple(run.taps for run in runs)

    @cached_property
    def algorithms(self) -> dict[str, Algorithm]:
        return {name: kind(self.conv, self.x) for name, kind in ALGORITHMS.items()} | {"torch": self.direct}

    @cached_property
    def work(self) -> int:
        """The multiplications that it takes directly."""
        channels = self.x.shape[self.conv.first_spatial - 1] // self.conv.groups
        return math.prod(self.direct.shape) * channels * math.prod(self.conv.kernel)

    @cached_property
    def size_class(self) -> tuple[int, ...]:
        """The output's batch and positions, rounded up to powers of 2. Like sizes share their timings."""
        sizes = (self.direct.shape[dim] for dim in reversed(self.conv.divisible_dims))
        return tuple(1 << (size - 1).bit_length() for size in sizes)

    @cached_property
    def kind(self) -> Hashable:
        """Equal for pieces that get the same algorithm."""
        conv, channels = self.conv, self.x.shape[self.conv.first_spatial - 1]
        geometry = *conv.kernel, *conv.stride, *conv.dilation, conv.groups, channels, conv.out_channels
        return geometry, self.size_class, conv.dtype, conv.device

    def folded(self, weight: Tensor) -> Tensor:
        return weight if self._folder is None else self._folder(weight)

    def prepared(self, algorithm: Algorithm, weight: Tensor) -> Tensor:
        return algorithm.prepare(self.folded(weight))

    def placed(self, block: Block, channels: range) -> Block:
        """Where a block of its own output lies in the whole one."""
        lead = self.conv.first_spatial
        return (
            *block[: lead - 1],
            channels,
            *(run.outputs[at.start : at.stop] for run, at in zip(self.runs, block[lead:])),
        )


#: An algorithm for a piece, and the weight for its steps if that has been prepared already.
Choice = tuple[Algorithm, Tensor | None]
#: Takes the pieces of a convolution, the parts of its input, its weight and its bias.
Chooser = Callable[[Sequence[Piece], Sequence[Tensor], Tensor, Tensor | None], Sequence[Choice]]


def directly(pieces: Sequence[Piece], parts: Sequence[Tensor], weight: Tensor, bias: object) -> list[Choice]:
    return [(piece.direct, None) for piece in pieces]


#: It is read as a plan runs, so that no plan keeps its weights alive.
chooser = ContextVar[Chooser]("chooser", default=directly)


@dataclass(frozen=True)
class Convolution(ConvolutionCall):
    #: Whether the chooser picks its algorithms. The result may then have any order in memory.
    is_tuned: bool = False

    def plan(self, x: LazyView) -> Convolver:
        """``x`` has its padding already."""
        shape = self.output_shape(x.shape)
        pieces = [Piece(self, x, runs) for runs in product(*self._runs(x, shape))]
        largest = max(range(len(pieces)), key=lambda at: pieces[at].work)
        if not self.is_tuned:
            steps = [step for piece in pieces for _, step in piece.direct.steps]
            if len(steps) == 1 and pieces[0].folding is None:
                return steps[0]
        # Each phase of a folded upsample reads all of the input, which is then best transposed once.
        has_phases = any(run.outputs.step > 1 for piece in pieces for run in piece.runs)
        transposes = self.is_tuned and has_phases and ChannelsLast(self, x).serves()

        def convolve(parts: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
            if transposes:
                parts = [dense_in(part, channels_last(part.ndim)) for part in parts]
            choices = (chooser.get() if self.is_tuned else directly)(pieces, parts, weight, bias)
            return assemble(shape, choices[largest][0].order, _blocks(pieces, choices, parts, weight, bias))

        return convolve

    def _runs(self, x: LazyView, shape: list[int]) -> Iterator[list[Run]]:
        """For each spatial dim, the ways to fold the kernel along it."""
        lead, tuning = self.first_spatial, current_tuning()
        positions = math.prod(shape) // shape[lead - 1]
        for axis, (index, size) in enumerate(zip(x.indices[lead:], self.kernel)):
            count = shape[lead + axis]
            if self.stride[axis] == self.dilation[axis] == 1:
                runs = fold(index, size, positions // count, tuning, self.is_tuned)
            else:
                runs = [Run(range(count), tuple(range(size)), index)]
            positions //= len(runs)
            yield runs


def _blocks(
    pieces: Sequence[Piece],
    choices: Sequence[Choice],
    parts: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
) -> Iterator[tuple[Block, Tensor]]:
    for piece, (algorithm, kept) in zip(pieces, choices):
        total = piece.conv.out_channels
        count = total if kept is not None else algorithm.channels_at_once
        for start, stop in even_intervals((0, total), math.ceil(total / count)):
            some = weight if count >= total else weight[start:stop]
            shift = bias if count >= total or bias is None else bias[start:stop]
            prepared = piece.prepared(algorithm, some) if kept is None else kept
            for block, step in algorithm.steps:
                yield piece.placed(block, range(start, stop)), step(parts, prepared, shift)
            del prepared
