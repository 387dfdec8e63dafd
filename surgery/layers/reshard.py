"""Building blocks for models that are written for several ranks. They work on each rank's plain shard.

``group`` is a process group or a one-axis ``DeviceMesh``, and defaults to all ranks. Shards may be
uneven or empty. Each call first compares the ranks' shapes, so a mismatch raises on every rank.
"""

import json
from itertools import accumulate
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor, nn

from surgery._torch.compiler import uncompiled
from surgery._tree import find, replace
from surgery.comm.dtensor import is_dtensor, reshard_dtensor
from surgery.comm.group import Group
from surgery.comm.host import gather_text
from surgery.comm.redistribute import move, tracks_grad
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout
from surgery.sharding.subclass import DistributedTensor
from surgery.sharding.tensor import full_tensor, local_shard, wrap

T = TypeVar("T")


@uncompiled
def all_to_all(
    x: Tensor, split_dim: int, concat_dim: int, *, group: Any = None, axis: str | None = None
) -> Tensor:
    """Split ``x`` along ``split_dim``, send a part to each rank, and join what arrives along ``concat_dim``.

    Parts are as equal as can be, the larger ones first. Swapping the two dims takes the move back.
    A DTensor goes from ``Shard(concat_dim)`` to ``Shard(split_dim)`` on the mesh axis named ``axis``.
    """
    if is_dtensor(x):
        return reshard_dtensor(x, _dim(x.ndim, split_dim), _dim(x.ndim, concat_dim), axis)
    if axis is not None:
        raise ValueError("axis= is for a DTensor; for a plain tensor, pass group=mesh[axis]")
    (source,) = _layouts([x], concat_dim, _group(group))
    if (split_dim := _dim(x.ndim, split_dim)) == source.dim:
        raise ValueError(f"split_dim and concat_dim are both dim {split_dim}")
    target = Layout.even(source.group, split_dim, x.size(split_dim))
    return move(x, source.moving_to(target), source.group)


@overload
def all_gather(x: Tensor, dim: int = 0, separate: Literal[False] = False, *, group: Any = None) -> Tensor: ...
@overload
def all_gather(x: Tensor, dim: int = 0, *, separate: Literal[True], group: Any = None) -> list[Tensor]: ...
@uncompiled
def all_gather(
    x: Tensor, dim: int = 0, separate: bool = False, *, group: Any = None
) -> Tensor | list[Tensor]:
    """All ranks' tensors joined along ``dim``, or with ``separate`` as a list.

    It is for a result that each rank uses in its own way, such as keys: the gradients are summed.
    """
    (layout,) = _layouts([x], dim, _group(group))
    joined = move(x, layout.gathering, layout.group)
    if layout.holders in ([], [layout.group.rank]):
        joined = joined.clone()  # it would alias x on this rank only
    return list(joined.split(layout.lengths, layout.dim)) if separate else joined


@uncompiled
def split_sequence(tree: T, dim: int = 1, *, group: Any = None) -> T:
    """This rank's shard along ``dim`` of a tensor, or of each one in nested dicts, lists and tuples.

    Every rank gives the whole tensors, and gets their whole gradients.
    """
    ranks = _group(group)
    _agreed_shapes(list(find(Tensor, tree)), None, ranks)

    def split(x: Tensor) -> Tensor:
        return local_shard(x, Layout.even(ranks, _dim(x.ndim, dim), x.size(dim))).clone()

    result: T = replace(Tensor, split, tree)
    return result


@uncompiled
def gather_sequence(tree: T, dim: int = 1, *, group: Any = None) -> T:
    """The inverse of ``split_sequence``, for a result from which every rank computes the same loss."""
    layouts = iter(_layouts(list(find(Tensor, tree)), dim, _group(group)))

    def gather(x: Tensor) -> Tensor:
        layout = next(layouts)
        like = torch.empty((*x.shape[: layout.dim], layout.size, *x.shape[layout.dim + 1 :]), device="meta")
        return full_tensor(wrap(x, layout, like, Context()))

    result: T = replace(Tensor, gather, tree)
    return result


class ReshardLayer(nn.Module):
    """``all_to_all`` as a module. For (batch, tokens, heads, features), ``ReshardLayer(2, 1)`` goes from
    sharded tokens to sharded heads, and ``ReshardLayer(1, 2)`` goes back.
    """

    def __init__(
        self, split_dim: int, concat_dim: int, *, group: Any = None, axis: str | None = None
    ) -> None:
        super().__init__()
        self.split_dim, self.concat_dim, self.axis = split_dim, concat_dim, axis
        self.group = None if group is None else Group.of(group)

    def forward(self, x: Tensor) -> Tensor:
        return all_to_all(x, self.split_dim, self.concat_dim, group=self.group, axis=self.axis)

    def extra_repr(self) -> str:
        return f"split_dim={self.split_dim}, concat_dim={self.concat_dim}"


def _group(group: Any) -> Group:
    return Group.world() if group is None else Group.of(group)


def _dim(ndim: int, dim: int) -> int:
    if not -ndim <= dim < ndim:
        raise ValueError(f"a tensor with {ndim} dims has no dim {dim}")
    return dim % ndim


def _layouts(tensors: list[Tensor], dim: int, group: Group) -> list[Layout]:
    """How the ranks' shards of each tensor follow one another along ``dim``."""
    by_tensor = zip(*_agreed_shapes(tensors, dim, group))
    return [
        Layout(
            group, _dim(len(shapes[0]), dim), tuple(accumulate((shape[dim] for shape in shapes), initial=0))
        )
        for shapes in by_tensor
    ]


def _agreed_shapes(tensors: list[Tensor], dim: int | None, group: Group) -> list[list[list[int]]]:
    """Each rank's shapes. They may differ only along ``dim``."""
    if any(isinstance(tensor, DistributedTensor) or is_dtensor(tensor) for tensor in tensors):
        raise TypeError("this takes each rank's plain shard, not a tensor that is sharded already")
    mine = [(str(t.dtype), list(t.shape), tracks_grad(t)) for t in tensors]
    everyone = [json.loads(text) for text in gather_text(json.dumps(mine), group)]

    def fixed(entries: list[Any]) -> list[Any]:
        return [
            (dtype, [n for at, n in enumerate(shape) if dim is None or at != _dim(len(shape), dim)], grad)
            for dtype, shape, grad in entries
        ]

    if any(fixed(entries) != fixed(everyone[0]) for entries in everyone):
        lines = [f"rank {rank}: {entries}" for rank, entries in zip(group.ranks, everyone)]
        where = "" if dim is None else f" outside dim {dim}"
        raise RuntimeError(
            "\n  ".join([f"the ranks' dtypes, shapes{where} or needs for a gradient differ:", *lines])
        )
    return [[shape for _, shape, _ in entries] for entries in everyone]
