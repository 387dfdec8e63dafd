"""The largest tensors that are whole on every rank. They, and not the shards, decide whether a job fits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import torch

from surgery.display.units import quantity

_MOST, _LEAST_BYTES = 3, 1 << 16

#: By kind of tensor, how to shard it.
REMEDIES = {
    "the result": 'place_output with on="distributed" leaves it in shards',
    "the input": "surgery.from_local gives the model its input in shards",
    "the attention mask": "lazy_masks keeps it as an expression, if the model makes it",
    "a table": "it is sharded if it is computed from sharded tensors, as from surgery.from_local",
    "an activation": "ulysses, ring or patch_conv3d shards it",
    "the weight": "shard_weights or tensor_parallel splits it",
}


class WholeTensor(NamedTuple):
    nbytes: int
    kind: str
    #: The path of the module that uses it, or its own.
    path: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def remedy(self) -> str:
        return REMEDIES[self.kind]

    @property
    def name(self) -> str:
        return f"{self.kind} {'' if self.kind == 'the weight' else 'of '}{self.path}"

    def __str__(self) -> str:
        return f"{self.name}, {self.dtype}{list(self.shape)}, {quantity(self.nbytes, 'B')}: {self.remedy}"


@dataclass
class Replicated:
    """Keeps the largest few that it is told of."""

    _tensors: list[WholeTensor] = field(default_factory=list)

    def __iter__(self) -> Iterator[WholeTensor]:
        return iter(self._tensors)

    def note(self, kind: str, shape: Sequence[int], dtype: torch.dtype, path: Callable[[], str]) -> None:
        """``path`` is called only for one that is kept. Of each kind, only the largest is."""
        if (nbytes := prod(shape) * dtype.itemsize) < _LEAST_BYTES:
            return
        others = [x for x in self._tensors if x.kind != kind or x.nbytes >= nbytes]
        if sum(x.nbytes >= nbytes for x in others) < _MOST and all(x.kind != kind for x in others):
            new = WholeTensor(nbytes, kind, path(), tuple(shape), str(dtype).removeprefix("torch."))
            self._tensors = sorted([*others, new], reverse=True)[:_MOST]
