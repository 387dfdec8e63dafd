"""Which stage each block gets. A stage holds blocks that run one after another, and at least one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from surgery._meta import dense_like
from surgery.comm.failure import gather_json
from surgery.comm.group import Group
from surgery.comm.objects import broadcast_tree
from surgery.pipeline.activations import StageActivation
from surgery.rewrite.report import PassReport
from surgery.sharding.layout import Layout
from surgery.sharding.region import Region
from surgery.sharding.subclass import ShardedTensor, nesting_of
from surgery.sharding.tensor import wrap

Method = Literal["balanced", "bytes", "count"]

# What a head with its loss is taken to cost, in blocks.
_HEAD = 2


class Stage(NamedTuple):
    """The ``number`` of a pipeline stage, from 0, and the global ``ranks`` that run it."""

    number: int
    ranks: tuple[int, ...]


class Block(NamedTuple):
    path: str
    bytes: int
    #: The number of the list that it is in, and how far along that list it is, from 0 to 1.
    stack: int
    depth: float


@dataclass(eq=False)
class Placement:
    """The stages of a model's blocks, which are taken to run in the order of their definition at first.

    Attributes:
        ranks: Those of each stage.
        settled: The methods that have run to the end. Only a method's first call can move blocks.
        moves: How often blocks have been moved.
    """

    blocks: Mapping[nn.Module, Block]
    how: Method | Sequence[int]
    lighten_last: bool
    group: Group
    ranks: Sequence[tuple[int, ...]]
    report: PassReport
    settled: set[str] = field(default_factory=set)
    moves: int = 0

    def __post_init__(self) -> None:
        self._assign(list(self.blocks))

    def stage_of(self, block: nn.Module) -> Stage:
        return Stage(number := self._numbers[block], self.ranks[number])

    def describe(self, block: nn.Module) -> str:
        return f"stage {(stage := self.stage_of(block)).number}, on ranks {list(stage.ranks)}"

    def may_move(self, method: str) -> bool:
        return isinstance(self.how, str) and self.group.size > 1 and method not in self.settled

    def follow(self, called: Sequence[nn.Module]) -> None:
        """Move the blocks, so that a call can begin with those ``called``. Collective.

        The lists that it has begun are taken to go on side by side, before the others.
        """
        seen = dict.fromkeys(called)
        begun = {self.blocks[block].stack for block in seen}
        rest = [block for block in self._numbers if block not in seen]
        first = [block for block in rest if self.blocks[block].stack in begun]
        first.sort(key=lambda block: self.blocks[block].depth)
        self._assign(list(dict.fromkeys([*seen, *first, *rest])))
        self.moves += 1
        placed = []
        for block, (path, *_) in self.blocks.items():
            self.report.matched[path] = self.describe(block)
            weights = [*block.parameters(), *block.buffers()]
            for tensor in (*weights, *(weight.grad for weight in weights if weight.is_leaf)):
                if isinstance(tensor, ShardedTensor) and tensor.group == self.group:
                    placed.append((tensor, self.layout_for(block, tensor)))
        regions = self._inner_regions([tensor for tensor, _ in placed])
        with torch.inference_mode(False), torch.no_grad():
            for tensor, layout in placed:
                if tensor.spec.layout != layout:
                    _move(tensor, layout, regions)

    def layout_for(self, block: nn.Module, weight: Tensor) -> Layout:
        return Layout.on_one_rank(self.group, self._numbers[block], 0, len(weight))

    def _assign(self, order: list[nn.Module]) -> None:
        sizes = [self.blocks[block].bytes for block in order]
        self._numbers = dict(zip(order, place(sizes, self.group.size, self.how, self.lighten_last)))

    def _inner_regions(self, weights: Sequence[ShardedTensor]) -> dict[str, Region]:
        """The groups over which other passes have split weights on every stage, by their roles."""
        nestings = (each for weight in weights for each in nesting_of(weight.local))
        own = {str(layout.group.role): Region(layout.group, context) for layout, context, _ in nestings}
        known = gather_json(list(own), self.group)
        return {name: region for name, region in own.items() if all(name in names for names in known)}


def _move(tensor: ShardedTensor, layout: Layout, regions: Mapping[str, Region]) -> None:
    group, (source,) = layout.group, tensor.spec.layout.holders
    sent = StageActivation.of(tensor.local.detach(), regions) if group.rank == source else None
    arrived = broadcast_tree(sent, source, group)
    is_holder = layout.holders == [group.rank]
    local = arrived.tensor(regions) if is_holder else arrived.local.new_empty(0, *tensor.shape[1:])
    moved = wrap(local, layout, dense_like(tensor), tensor.context)
    tensor.local, tensor.spec = moved.local, moved.spec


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
