"""Which blocks of an attention need their mask, and which need not be computed."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from functools import reduce
from itertools import groupby

import torch
from torch import Tensor

from surgery._device import is_capturing
from surgery.comm.intervals import Interval, overlap
from surgery.comm.simulation import simulation
from surgery.local.formula import Formula
from surgery.local.values import may_read

#: In float32, adding a mask value below this wipes out the score.
SWAMPING = -(2.0**29)
#: A block has a side of about 1 in 16 of the keys, within these limits.
LEAST_SIDE, MOST_SIDE = 512, 4096


class _Kind(Enum):
    OPEN = auto()
    MIXED = auto()
    #: Masked by a finite value such as ``finfo.min``. It counts only for a query that has no other key.
    FAINT = auto()
    MASKED = auto()


class MaskBlocks:
    """Those of a mask with four dims, of which the last two are full."""

    def __init__(self, formula: Formula) -> None:
        self._formula, (rows, keys) = formula, formula.shape[-2:]
        self._side = side = min(max(-(-keys // 2048) * 128, LEAST_SIDE), MOST_SIDE)
        self._rows, self._keys = ([(at, min(at + side, n)) for at in range(0, n, side)] for n in (rows, keys))
        is_additive = formula.dtype.is_floating_point
        self._faint = max(SWAMPING, torch.finfo(formula.dtype).min / 2) if is_additive else 0
        self._kinds, has_keys = self._classified()
        #: By block of rows, the largest value in each row where that is swamping, and else 0.
        self._tops: dict[int, Tensor] = {}
        if is_additive:
            self._settle_faint_blocks(has_keys)

    @staticmethod
    def of(formula: Formula) -> "MaskBlocks":
        # From a copy, which closes no cycle.
        return formula.remembering(MaskBlocks, lambda: MaskBlocks(replace(formula.with_dims(4))))

    def levelled(self, query: Tensor) -> Tensor:
        """Zeros for the queries whose scores the mask wipes out. See ``sharding.attention.masks``."""
        if not self._tops:
            return query
        swamped = query.new_zeros((*self._formula.shape[:3], 1), dtype=torch.bool)
        for at, top in self._tops.items():
            swamped[:, :, slice(*self._rows[at])] = top < 0
        return query.masked_fill(swamped, 0.0)

    def within(self, keys: Interval) -> Iterator[tuple[Interval, Interval, Tensor | None]]:
        """The rows, the keys and the mask of each call that these keys need. Open blocks in a row are one."""
        for at, (rows, kinds) in enumerate(zip(self._rows, self._kinds)):
            for kind, run in groupby(zip(kinds, self._keys), lambda block: block[0]):
                spans = [span for _, whole in run if (span := overlap(whole, keys))[0] < span[1]]
                if kind is _Kind.OPEN and spans:
                    yield rows, (spans[0][0], spans[-1][1]), None
                for span in spans if kind in (_Kind.MIXED, _Kind.FAINT) else ():
                    mask = self._block(rows, span)
                    yield rows, span, mask - self._tops[at] if at in self._tops else mask

    def _block(self, rows: Interval, keys: Interval) -> Tensor:
        mask = self._formula.block(rows, keys)
        return mask[(None,) * (4 - mask.ndim)].expand(-1, -1, rows[1] - rows[0], keys[1] - keys[0])

    def _classified(self) -> tuple[list[list[_Kind]], list[bool]]:
        """The kinds of the blocks, and whether each block of rows is known to have a key for all of them."""
        unknown = [[_Kind.MIXED] * len(self._keys) for _ in self._rows], [False] * len(self._rows)
        if is_capturing(self._formula.device):
            return unknown
        low, high, is_unknown = self._formula.bounds(self._side)
        if low.dtype == torch.bool:
            tests = [low, ~high, ~high, low]
        else:
            tests = [
                (low == 0) & (high == 0),
                high == -torch.inf,
                high <= self._faint,
                low >= self._faint / 2,
            ]
        if not may_read(table := torch.stack(tests) & ~is_unknown):
            return unknown
        try:
            *by_kind, has_key = table.tolist()
        except RuntimeError:
            if simulation() is None:
                raise
            return unknown  # a plan has no values for a large table
        kinds = [
            [
                _Kind.OPEN if a else _Kind.MASKED if b else _Kind.FAINT if c else _Kind.MIXED
                for a, b, c in zip(*row)
            ]
            for row in zip(*by_kind)
        ]
        return kinds, list(map(any, has_key))

    def _settle_faint_blocks(self, has_keys: list[bool]) -> None:
        """Drop them where each row has another key. It waits for the device at most once."""
        tops = {at: self._top(at, _Kind.MIXED) for at, known in enumerate(has_keys) if not known}
        asked = [at for at in tops if _Kind.FAINT in self._kinds[at]]
        if asked and not simulation() and all(may_read(tops[at]) for at in asked):
            answers = torch.stack([(tops[at] >= self._faint / 2).all() for at in asked]).tolist()
            tops = {at: top for at, top in tops.items() if (at, True) not in zip(asked, answers)}
        for at, kinds in enumerate(self._kinds):
            if at in tops:
                top = tops[at].maximum(self._top(at, _Kind.FAINT)).nan_to_num(neginf=0.0)
                self._tops[at] = top.masked_fill(top >= SWAMPING, 0.0)
            else:
                kinds[:] = [_Kind.MASKED if kind is _Kind.FAINT else kind for kind in kinds]

    def _top(self, at: int, kind: _Kind) -> Tensor:
        """Each row's largest value in the blocks of one kind."""
        formula, spans = (
            self._formula,
            (keys for keys, own in zip(self._keys, self._kinds[at]) if own is kind),
        )
        lowest = torch.full((1, 1, 1, 1), -torch.inf, dtype=formula.dtype, device=formula.device)
        return reduce(
            torch.maximum, (self._block(self._rows[at], keys).amax(-1, True) for keys in spans), lowest
        )
