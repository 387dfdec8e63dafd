"""A gradient that is still to be summed, and the collective that sums several."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from surgery._meta import Geometry, dense_like
from surgery._torch import without_torch_function
from surgery.comm import wire
from surgery.comm.collectives import all_reduce
from surgery.comm.group import Group
from surgery.comm.lockstep import meet
from surgery.sharding.context import Context
from surgery.sharding.fully_sharded import is_fully_sharded
from surgery.sharding.layout import Partial
from surgery.sharding.packing import Packing
from surgery.sharding.spec import Spec
from surgery.sharding.subclass import PartialTensor, ShardedTensor, attach, new_tensor
from surgery.sharding.weights import holding

#: No rule takes this for a sum over its own group, to be reduce-scattered.
_ALONE = Partial(Group((-1,), 0))


class Sum:
    """The gradient of a weight. It is the source of a ``PartialTensor`` in ``.grad``, and goes with it.

    Attributes:
        like: An alias of the weight. The weight itself would close a cycle that the collector can't see.
        total: What has been summed so far, with any gradient from before.
        term: This rank's, once it is multiplied by ``scale``. For a fully sharded weight it is whole, and
            otherwise as large as what this rank holds.
        buckets: Those that have set out with earlier terms.
    """

    __slots__ = ("buckets", "dtype", "group", "like", "name", "owns_term", "scale", "term", "total")

    def __init__(self, weight: Tensor, name: str, group: Group, dtype: torch.dtype) -> None:
        self.like = (
            attach(weight.local, weight.spec) if isinstance(weight, ShardedTensor) else weight.detach()
        )
        self.name, self.group, self.dtype = name, group, dtype
        self.total: Tensor | None = None
        self.term: Tensor | None = None
        self.scale, self.owns_term = 1, False
        self.buckets: list[Bucket] = []

    def tensor(self, context: Context) -> PartialTensor:
        like = self.like
        geometry = Geometry.of(like if like.is_contiguous() else dense_like(like))._replace(offset=0)
        pending = new_tensor(PartialTensor, Spec.of(geometry, like.device, _ALONE, context))
        pending.term, pending.source = None, self
        return pending

    def add_term(self, term: Tensor, scale: int) -> None:
        if self.term is None:
            self.term, self.scale, self.owns_term = term, scale, False
        else:
            self.own_term().add_(term, alpha=scale / self.scale)

    def own_term(self) -> Tensor:
        assert self.term is not None
        if not self.owns_term:
            self.term, self.owns_term = self.term.to(self.precise_dtype, copy=True), True
        return self.term

    def add_total(self, total: Tensor) -> None:
        """It takes ``total`` over."""
        self.total = total if self.total is None else self.total.add_(total)

    @property
    def precise_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, self.like.dtype)

    def __call__(self) -> Tensor:
        """The gradient, for a reader who does not wait for a backward pass to sum it. Collective."""
        with torch.no_grad(), without_torch_function():
            doing = f"summing the gradient of {self.name}, which is being read"
            if meet(self.group.ranks, doing, self.term is not None):
                Bucket([self])
            while self.buckets:
                self.buckets[0].finish()
            return torch.zeros_like(self.like) if self.total is None else self.total


def pending_in(grad: Any) -> Sum | None:
    """The sum that a ``.grad`` stands for, until it has been read."""
    is_pending = type(grad) is PartialTensor and "total" not in vars(grad)
    return grad.source if is_pending and isinstance(grad.source, Sum) else None


def innermost(tensor: Tensor) -> Tensor:
    while isinstance(tensor, ShardedTensor):
        tensor = tensor.local
    return tensor


class Bucket:
    """Takes the terms of ``sums`` and starts to sum them. All have one group, one dtype and one device."""

    def __init__(self, sums: Sequence[Sum]) -> None:
        self.sums, first = sums, sums[0]
        self._results = (_scattered if is_fully_sharded(first.like) else _summed)(sums, first.group)
        for each in sums:
            each.term = None
            each.buckets.append(self)

    def finish(self) -> None:
        """Wait, and add to the totals. A second call does nothing."""
        sums, self.sums = self.sums, ()
        for each, local in zip(sums, self._results() if sums else ()):
            each.buckets.remove(self)
            each.add_total(holding(local.to(each.like.dtype).detach(), each.like))
        self._results = list


def _summed(sums: Sequence[Sum], group: Group) -> Callable[[], list[Tensor]]:
    """The gradients will be views of the buffer, so nothing is copied back."""
    likes = [innermost(each.like) for each in sums]
    *starts, size = accumulate(map(Tensor.numel, likes), initial=0)
    buffer = likes[0].new_empty(size, dtype=sums[0].dtype)
    views = [
        buffer.as_strided(x.shape, (x if x.is_contiguous() else dense_like(x)).stride(), start)
        for x, start in zip(likes, starts)
    ]
    for each, view in zip(sums, views):
        _write(view, each.term, each.scale / group.size)
    if not group.can_sum(buffer):
        buffer.copy_(all_reduce(buffer, group))
    elif size:
        return _after(wire.all_reduce(buffer, group, waits=False), views)
    return lambda: views


def _scattered(sums: Sequence[Sum], group: Group) -> Callable[[], list[Tensor]]:
    packing = Packing([each.like.spec for each in sums])  # type: ignore[attr-defined]
    like = innermost(sums[0].like)
    is_full = all(each.term is not None for each in sums) and packing.is_full
    buffer = (like.new_empty if is_full else like.new_zeros)(
        (packing.rows, packing.width), dtype=sums[0].dtype
    )
    for index, each in enumerate(sums):
        for target, source in () if each.term is None else packing.pairs(buffer, index, each.term):
            _write(target, source, each.scale / group.size)
    row = buffer.new_empty(packing.width)
    views = [packing.shard(row, index) for index in range(len(sums))]
    if group.can_sum(buffer):
        return _after(wire.reduce_scatter(row, buffer, group, waits=False), views)
    row.copy_(all_reduce(buffer, group)[group.rank])
    return lambda: views


def _write(target: Tensor, term: Tensor | None, factor: float) -> None:
    if term is None:
        target.zero_()
    elif factor == 1:
        target.copy_(term)
    elif term.element_size() < target.element_size():  # the product would be rounded to the narrower type
        target.copy_(term).mul_(factor)
    else:
        torch.mul(term, factor, out=target)


def _after(wait: Callable[[], None], views: list[Tensor]) -> Callable[[], list[Tensor]]:
    def results() -> list[Tensor]:
        wait()
        return views

    return results
