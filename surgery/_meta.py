"""The shapes and strides that an operation gives, worked out without data and remembered."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surgery._symbols import numbers, remembered, simplified
from surgery._torch import grouped_mm, without_dispatch_modes
from surgery._torch.compiler import is_tracing
from surgery._torch.modes import GROUPED_MM
from surgery._torch.symbols import with_symbols

_META = torch.device("meta")
_SCALARS = frozenset({type(None), bool, int, float, str})


class Geometry(NamedTuple):
    """All that there is to a tensor apart from its values and its device."""

    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        values: Any = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
        return cls(*(simplified(values) if is_tracing() else values))

    @classmethod
    def dense(
        cls, shape: Sequence[int], dtype: torch.dtype, order: Iterable[int] | None = None
    ) -> "Geometry":
        return cls(torch.Size(shape), dense_strides(shape, order or range(len(shape))), 0, dtype)

    @property
    def extent(self) -> int:
        """The elements of a storage that is large enough."""
        return self.offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(self.shape, self.stride))

    def on_meta(self) -> Tensor:
        with without_dispatch_modes():
            storage = torch.empty(self.extent, dtype=self.dtype, device=_META)
            return storage.as_strided(self.shape, self.stride, self.offset)


def infer(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a call as meta tensors, or None if the call is invalid or needs values.

    A ``Geometry`` may stand for a tensor. Results are shared between callers, who must not modify them.
    """
    key = _freeze(args), tuple(kwargs), *map(_freeze, kwargs.values())
    if not is_tracing():
        return _infer(func, *key)
    with with_symbols():
        result = _infer(func, *simplified(key))
    return _infer(func, *numbers(key)) if result is None else result  # not all meta kernels take symbols


def dense_like(tensor: Tensor | Geometry) -> Tensor:
    """A meta tensor with the shape and the stride order of ``tensor``, and no gaps or overlaps."""
    dense: Tensor = infer(torch.empty_like, (tensor,), {})
    return dense


def blank(like: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """``empty_like`` for a meta tensor, which the compiler would not take as an operand."""
    return torch.empty_strided(
        like.shape, dense_like(like).stride(), dtype=dtype or like.dtype, device=device
    )


def stride_order(tensor: Tensor) -> list[int]:
    """The dims from the outermost in memory to the innermost."""
    stride = tensor.stride()
    return sorted(range(len(stride)), key=lambda dim: -stride[dim])


def dense_strides(shape: Sequence[int], order: Iterable[int]) -> tuple[int, ...]:
    """The strides of a tensor without gaps, whose dims lie in ``order`` from the outermost in memory."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(list(order)):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


@remembered(1024)
def dense_meta(shape: tuple[int, ...], dtype: torch.dtype, order: tuple[int, ...] | None = None) -> Tensor:
    return Geometry.dense(shape, dtype, order).on_meta()


@remembered(8192)
def _infer(func: Callable[..., Any], args: Hashable, names: tuple[str, ...], *values: Hashable) -> Any:
    func = _META_KERNELS.get(func, func)
    # A user's dispatch mode, such as a FLOP counter, must not see this as work.
    with without_dispatch_modes():
        try:
            return func(*_thaw(args), **dict(zip(names, map(_thaw, values))))
        except Exception:
            return None


def _grouped_mm_of_any_dtype(a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Its meta kernel takes only bfloat16, and the strides that suit that, unlike the real ones."""
    if a.ndim == 2 and b.ndim == 3 and a.size(1) == b.size(1):
        return a.new_empty(a.size(0), b.size(2))
    if a.ndim == b.ndim == 2 and a.size(1) == b.size(0) and args:  # the gradient of the weights
        return a.new_empty(len(args[0]), a.size(0), b.size(1))
    return grouped_mm(a.bfloat16(), b.bfloat16(), *args, **kwargs).to(a.dtype)


def _channel_statistics(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    mean = x.new_empty(x.size(1), dtype=torch.promote_types(x.dtype, torch.float32))
    return mean, mean.clone()


# For operators whose own meta kernel is missing, or refuses what some device accepts.
_META_KERNELS: dict[Any, Callable[..., Any]] = {
    grouped_mm: _grouped_mm_of_any_dtype,
    GROUPED_MM: _grouped_mm_of_any_dtype,
    torch.ops.aten.batch_norm_update_stats.default: _channel_statistics,
    torch.ops.aten.native_dropout_backward.default: lambda grad, mask, scale: torch.empty_like(grad),
}


def _freeze(value: Any) -> Any:
    if (kind := type(value)) in _SCALARS:
        return kind, value  # 1, 1.0 and True are equal, but promote differently
    if kind is Geometry:
        return tuple(value)
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple, tuple(map(_freeze, value))
    if kind is torch.device:
        return kind, _META
    return kind, None if kind is torch.Generator else value


def _thaw(frozen: Any) -> Any:
    if isinstance(frozen[0], torch.Size):
        return Geometry(*frozen).on_meta()
    kind, value = frozen
    return [_thaw(item) for item in value] if kind is tuple else value
