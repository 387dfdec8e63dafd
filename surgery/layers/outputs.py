"""Handing a method's results to the caller in their shards, or without their values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from surgery._meta import dense_like
from surgery._stack import is_called_from_inside
from surgery._torch import without_torch_function
from surgery._torch.compiler import compiling_the_method
from surgery._tree import map_result, operands, replace
from surgery.comm.group import Group
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout
from surgery.sharding.region import keeping_shards
from surgery.sharding.tensor import wrap


class NotOnThisRank(Tensor):
    """A meta tensor for a result that ``place_output`` has left on the first rank.

    What is computed from it alone is one too, so a pipeline can run to its end. To ask for values raises.
    """

    #: For the message about ranks that pass different inputs.
    surgery_remark = ", which place_output has left on the first rank"

    @staticmethod
    def like(x: Tensor) -> "NotOnThisRank":
        return torch.empty(x.shape, dtype=x.dtype, device="meta").as_subclass(NotOnThisRank)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", str(func))
        message = (
            f"{name} needs the values of a result that place_output has left on the first rank only. "
            "Use the result on that rank alone (the others' is_meta), or give place_output on='all'"
        )
        try:
            result = super().__torch_function__(func, types, args, kwargs)
        except (RuntimeError, TypeError, BufferError, ValueError) as error:
            if "meta" not in str(error).lower() and func not in _READS:
                raise
            raise RuntimeError(message) from error
        # Beside a real tensor, some kernels return garbage, and those that work in place do nothing.
        with without_torch_function():
            is_real = any(not x.is_meta for x in operands((result,), {}))
            if is_real and any(not x.is_meta for x in operands(args, kwargs or {})):
                raise RuntimeError(message)
            if func is Tensor.__setitem__ and not args[0].is_meta:
                raise RuntimeError(message)
            return (
                map_result(lambda x: x if x.is_meta else x.as_subclass(Tensor), result) if is_real else result
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "NotOnThisRank":
        return self.like(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype}){self.surgery_remark}"


_READS = frozenset({Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__format__, Tensor.__dlpack__})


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
