"""Which stage each block gets. Stages hold consecutive blocks, and at least one."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

Method = Literal["balanced", "bytes", "count"]

# What a head with its loss is taken to cost, in blocks.
_HEAD = 2


class Stage(NamedTuple):
    """The ``number`` of a pipeline stage, from 0, and the global ``ranks`` that run it."""

    number: int
    ranks: tuple[int, ...]


def place(sizes: Sequence[int], stages: int, how: Method | Sequence[int], lighten_last: bool) -> list[int]:
    """The stage of each block, given their sizes in bytes."""
    if len(sizes) < stages:
        raise ValueError(f"{len(sizes)} blocks can't fill {stages} pipeline stages")
    if not isinstance(how, str):
        return _validated(list(how), len(sizes), stages)
    counts = _by_count(len(sizes), stages, lighten_last) if how == "count" else _by_size(sizes, stages, how)
    return [stage for stage, count in enumerate(counts) for _ in range(count)]


def _by_count(blocks: int, stages: int, lighten_last: bool) -> list[int]:
    share, extra = divmod(blocks, stages)
    counts = [share + (stage >= stages - extra) for stage in range(stages)]
    if not lighten_last or stages == 1:
        return counts
    last = max(counts[-1] - _HEAD, 1)
    return [*_by_count(blocks - last, stages - 1, False), last]


def _by_size(sizes: Sequence[int], stages: int, how: Method) -> list[int]:
    """Make the largest share as small as can be: of the bytes, or for "balanced" of bytes and of blocks."""
    blocks, before = len(sizes), list(accumulate(sizes, initial=0))

    def share(start: int, stop: int) -> int:
        of_bytes = (before[stop] - before[start]) * blocks
        return of_bytes if how == "bytes" else max(of_bytes, (stop - start) * before[-1])

    # By the number of blocks placed so far: the stages' shares, largest first, and the stages' ends.
    best = {0: (list[int](), [0])}
    for _ in range(stages):
        best = {
            stop: min(
                (sorted([*shares, share(start, stop)], reverse=True), [*ends, stop])
                for start, (shares, ends) in best.items()
                if start < stop
            )
            for stop in range(min(best) + 1, blocks + 1)
        }
    return [stop - start for start, stop in pairwise(best[blocks][1])]


def _validated(chosen: list[int], blocks: int, stages: int) -> list[int]:
    if len(chosen) != blocks:
        raise ValueError(f"placement gives {len(chosen)} stages, but the model has {blocks} blocks")
    if wrong := [stage for stage in chosen if not 0 <= stage < stages]:
        raise ValueError(f"placement names stage {wrong[0]}, but the stages are 0 to {stages - 1}")
    if chosen != sorted(chosen):
        raise ValueError(f"placement must not go back to an earlier stage: {chosen}")
    if empty := sorted(set(range(stages)) - set(chosen)):
        raise ValueError(f"placement leaves stage {empty[0]} without a block")
    return chosen
