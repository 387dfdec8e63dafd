"""Handing a method's results to the caller in their shards."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from surgery._meta import dense_like
from surgery._stack import is_called_from_inside
from surgery._torch.compiler import compiling_the_method
from surgery._tree import replace
from surgery.comm.group import Group
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout
from surgery.sharding.region import keeping_shards
from surgery.sharding.tensor import wrap


@dataclass(frozen=True)
class KeepShards:
    """A wrapper for a method of ``owner`` in ``model``. The regions that it opens gather no result."""

    wrap_priority: ClassVar[int] = 1  # around the boundaries of later passes too

    owner: Any
    model: nn.Module
    context: Context

    def _traced(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented

    @compiling_the_method(_traced)
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_called_from_inside(self.model, self.owner):
            return method(*args, **kwargs)
        with keeping_shards(self.owner):
            result = method(*args, **kwargs)
        whole = {id(x) for x in _listed(result) if _is_plain(x)}
        return replace(Tensor, lambda x: self._on_one_rank(x) if id(x) in whole else x, result)

    def _on_one_rank(self, x: Tensor) -> Tensor:
        """So that ``full_tensor`` and ``to_local`` are there for any input and any number of ranks."""
        sharded = wrap(x, Layout.even(Group.alone(), 0, len(x)), dense_like(x), self.context)
        sharded.memory.borrowed = True
        return sharded


def _listed(result: Any) -> Iterator[Any]:
    """What is inside other objects is left alone: they may be caches that the caller holds."""
    if isinstance(result, (tuple, list, dict)):
        for item in result.values() if isinstance(result, dict) else result:
            yield from _listed(item)
    else:
        yield result


def _is_plain(x: Any) -> bool:
    return (
        type(x) is Tensor and x.layout is torch.strided and not x.is_nested and x.ndim > 0 and x.numel() > 0
    )
