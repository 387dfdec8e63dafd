"""How the tensors of a result hang together, which their copies on the other stages don't show."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple
from weakref import ref

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from surgery._meta import Geometry
from surgery._torch import without_any_torch_function
from surgery.pipeline.leaves import edges_below
from surgery.sharding.copies import OUTSIDE_THE_GRAPH, Watched, in_one_memory
from surgery.sharding.stand_ins import memory_of


class Ties(NamedTuple):
    """It names the tensors by their positions."""

    #: Those that share an allocation, with their places in it.
    aliases: list[dict[int, Geometry]]
    #: Those from which another may have been computed.
    used: list[int]

    @staticmethod
    def of(tensors: Sequence[Tensor], arrived: Sequence[ref[Tensor]]) -> "Ties":
        if len(tensors) < 2:
            return Ties([], [])
        with without_any_torch_function():
            sharing = defaultdict[object, dict[int, Geometry]](dict)
            for index, x in enumerate(tensors):
                if x.numel() and (memory := memory_of(x)) is not None:
                    sharing[memory][index] = Geometry.of(x)
            edges = {at: (x.grad_fn, x.output_nr) for at, x in enumerate(tensors) if x.grad_fn is not None}
        inner = edges_below(node for node, _ in edges.values()) if len(edges) > 1 else set()
        earlier = {id(each()) for each in arrived}
        used = [at for at, edge in edges.items() if edge in inner or (inner and id(tensors[at]) in earlier)]
        return Ties([each for each in sharing.values() if len(each) > 1], used)

    def restored(self, copies: Sequence[Tensor]) -> Sequence[Tensor]:
        """The copies as views of one memory where they should be, and refusing hooks that would go wrong."""
        tensors = list(copies)
        for each in self.aliases:
            if all(type(copies[at]) is Tensor for at in each):
                for at, view in zip(each, in_one_memory([(each[at], copies[at]) for at in each])):
                    tensors[at] = view
        for index in self.used:
            if copies[index].requires_grad:
                _refuse_hooks(copies[index], tensors[index])
        return tensors


def _refuse_hooks(copy: Tensor, shown: Tensor) -> None:
    """``shown`` is what the caller gets: ``copy``, or a view that stands for it."""

    def check(watched: Watched, own_hooks: int, _: Tensor | None) -> None:
        if len(watched.hooks) > own_hooks or watched.retains_grad:
            raise RuntimeError(f"under pipeline_parallel, {OUTSIDE_THE_GRAPH}")

    copy.register_hook(unserializable_hook(partial(check, Watched(shown), int(shown is copy))))
