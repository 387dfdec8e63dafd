"""Shorter kernels for inputs that repeat or are zero.

Along one dim, the input ``a a b b c c`` under the kernel ``u v w`` gives its even outputs as ``a b``
under ``u+v w``, and its odd ones as ``a b c`` under ``u v+w``. The first output of ``0 0 a b`` is
``a`` under ``w``. Dims are folded independently, and the savings multiply.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from itertools import pairwise
from statistics import mode
from typing import NamedTuple

import torch
from torch import Tensor

from surgery._torch import without_dispatch_modes
from surgery.local.lazy import ZERO, Index
from surgery.local.tuning import Tuning

# Folding and repacking a weight takes about as long as applying it at this many positions.
_WEIGHT_COST = 48
# More kernel calls must save more than this share of the work. Where an algorithm may work in tiles it is the
# second figure, since a run of one output wastes most of a tile.
_LEAST_SAVING, _LEAST_SAVING_IN_TILES = 0.03, 0.1


class Run(NamedTuple):
    """Some outputs along one dim, as the convolution of ``inputs`` with a folded kernel."""

    outputs: range
    #: For each tap of the original kernel, the folded tap that it is added to, or ``ZERO``.
    taps: tuple[int, ...]
    inputs: Index

    @property
    def size(self) -> int:
        return max(self.taps) + 1

    def part(self, start: int, stop: int) -> "Run":
        return Run(self.outputs[start:stop], self.taps, self.inputs[start : stop + self.size - 1])


@lru_cache(maxsize=4096)
def fold(index: Index, size: int, positions: int, tuning: Tuning, in_tiles: bool) -> list[Run]:
    """The cheapest runs for a kernel of ``size`` taps. Each output stands for ``positions`` in other dims."""
    whole = Run(range(len(index) - size + 1), tuple(range(size)), index)
    choices = [[whole], _phases(whole)] if tuning.fold_repeats else [[whole]]
    if tuning.fold_ends:
        choices += [[part for run in runs for part in _ends(run)] for runs in choices]

    def cost(runs: list[Run]) -> int:
        arithmetic = sum(run.size * len(run.outputs) for run in runs) * positions
        return arithmetic + (runs != [whole]) * len(runs) * size * _WEIGHT_COST

    most = 1 - (_LEAST_SAVING_IN_TILES if in_tiles else _LEAST_SAVING)
    return reduce(lambda best, runs: runs if cost(runs) < most * cost(best) else best, choices)


def weight_folder(kernel: Sequence[int], runs: Sequence[Run]) -> Callable[[Tensor], Tensor] | None:
    """What makes the weight for one run in each dim, or None if that is the weight itself."""
    sizes, taps = tuple(run.size for run in runs), tuple(run.taps for run in runs)
    if sizes == tuple(kernel):
        return None
    kept = [[at for at, tap in enumerate(row) if tap != ZERO] for row in taps]
    if all(row[-1] - row[0] + 1 == size for row, size in zip(kept, sizes)):  # none is merged
        key = (slice(None), slice(None), *(slice(row[0], row[-1] + 1) for row in kept))
        return lambda weight: weight[key].contiguous()

    def merge(weight: Tensor) -> Tensor:
        matrix = _folding_matrix(taps, weight.dtype, weight.device)
        folded = matrix @ weight.reshape(-1, matrix.size(1)).t()  # this way round, the long dim is vectorised
        return folded.t().contiguous().view(*weight.shape[:2], *sizes)

    return merge


@lru_cache(maxsize=1024)
def _folding_matrix(taps: tuple[tuple[int, ...], ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with without_dispatch_modes(), torch.inference_mode(False):
        factors = (
            torch.tensor([[tap == folded for tap in row] for folded in range(max(row) + 1)], device="cpu")
            for row in taps
        )
        return reduce(torch.kron, factors).to(device, dtype)


def _phases(whole: Run) -> list[Run]:
    """One run for each position in the period of the repeats. A halo may break the period at the ends."""
    index, size = whole.inputs, whole.size
    changes = [at for at in range(1, len(index)) if index[at] != index[at - 1]]
    if len(changes) < 2 or (period := mode(b - a for a, b in pairwise(changes))) == 1:
        return [whole]
    offset = mode(at % period for at in changes)
    breaks = [at for at in changes if at % period != offset]
    start = max((at for at in breaks if 2 * at < len(index)), default=0)
    stop = min((at for at in breaks if 2 * at >= len(index)), default=len(index)) - size + 1
    if start >= stop:
        return [whole]

    runs = [whole.part(0, start), whole.part(stop, len(whole.outputs))]
    for first in range(start, min(start + period, stop)):
        lead, outputs = (first - offset) % period, range(first, stop, period)
        taps = tuple((lead + tap) // period for tap in range(size))
        values = (index[max(first - lead + n * period, first)] for n in range(len(outputs) + taps[-1]))
        runs.append(Run(outputs, taps, tuple(values)))
    return [run for run in runs if run.outputs]


def _ends(run: Run) -> list[Run]:
    """A run of its own for each output at either end that needs fewer taps."""
    head: list[Run] = []
    tail: list[Run] = []
    while run.outputs and (single := _shortened(run.part(0, 1))).size < run.size:
        head.append(single)
        run = run.part(1, len(run.outputs))
    while (count := len(run.outputs)) and (single := _shortened(run.part(count - 1, count))).size < run.size:
        tail.append(single)
        run = run.part(0, count - 1)
    return [part for part in (*head, run, *tail) if part.outputs]


def _shortened(single: Run) -> Run:
    """One output's run, with one tap for each distinct input that is not zero."""
    if not (values := tuple(dict.fromkeys(value for value in single.inputs if value != ZERO))):
        return single
    merged = [ZERO if value == ZERO else values.index(value) for value in single.inputs]
    return Run(single.outputs, tuple(ZERO if tap == ZERO else merged[tap] for tap in single.taps), values)
