"""Tensors that stand for values which are on another rank, or not there yet."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from surgery._torch import make_wrapper, without_torch_function
from surgery._torch.compiler import uncompiled
from surgery.sharding.dispatch import QUERIES
from surgery.sharding.subclass import Proxy

P = TypeVar("P", bound="Placeholder")


class Placeholder(Proxy):
    """It tells its shape, dtype and device. Whatever else is asked of it goes to ``operate``."""

    #: The tensor that it stands for, on a rank that has it.
    value: Tensor | None = None

    @classmethod
    def like(
        cls: type[P], like: Tensor, device: torch.device, requires_grad: bool = False, **fields: Any
    ) -> P:
        self = make_wrapper(cls, like, like.dtype, device)
        vars(self).update(fields)
        if requires_grad:
            with without_torch_function():
                self.requires_grad_()
        return self

    @classmethod
    def operate(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in QUERIES:
            return cls.operate(func, args, kwargs or {})
        with without_torch_function():
            return func(*args, **(kwargs or {}))

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.operate(func, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        if self.value is not None:
            return repr(self.value)
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"
