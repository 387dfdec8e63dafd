"""Several fully sharded weights, or their gradients, in the buffer of one collective."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

from torch import Tensor

from surgery.sharding.spec import Spec


class Packing:
    """The whole buffer has a row for each rank. In each row, a tensor has room for its largest shard."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self.specs = specs
        self.rows = specs[0].layout.group.size
        rooms = (math.prod(s.geometry.shape) // s.layout.size * max(s.layout.lengths) for s in specs)
        *self.starts, self.width = accumulate(rooms, initial=0)

    @property
    def is_full(self) -> bool:
        """Whether the shards leave no gaps."""
        return all(spec.layout.size % self.rows == 0 for spec in self.specs)

    def shard(self, row: Tensor, index: int) -> Tensor:
        """A view of this rank's shard of a tensor, in its own row."""
        shape, start = self.specs[index].local_shape, self.starts[index]
        return row[start : start + math.prod(shape)].view(shape)

    def pairs(self, buffer: Tensor, index: int, whole: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the same values in the whole buffer and in the ``whole`` tensor, which cover the latter.

        Ranks with shards of one length share a pair, so there are two at most.
        """
        layout, start = self.specs[index].layout, self.starts[index]
        lengths, dim = layout.lengths, layout.dim
        longer = lengths.count(lengths[0])
        for first, ranks in (0, longer), (longer, self.rows - longer):
            if ranks and (length := lengths[first]):
                part = (
                    whole if ranks == self.rows else whole.narrow(dim, layout.bounds[first], ranks * length)
                )
                part = part.unflatten(dim, (ranks, length)).movedim(dim, 0)
                room = buffer[first : first + ranks, start : start + part.numel() // ranks]
                yield room.view(part.shape), part
