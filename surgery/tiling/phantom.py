"""Phantoms: fake tensors, with a shape and no values, that track which calls they came from."""

from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from surgery._meta import infer
from surgery._scopes import setting
from surgery._torch import OpOverload, decompose, is_composite, make_wrapper, set_geometry, written_tensors
from surgery._torch.compiler import Flatten, uncompiled
from surgery._tree import map_result, operands

_allowed = ContextVar("phantoms_allowed", default=False)


class NotParallel(RuntimeError):
    """The calls can't be spread over ranks. The message says why."""


class NeedsValues(NotParallel):
    def __init__(self, operation: object) -> None:
        super().__init__(f"{operation} needs a tile's values while only its shape is known")


@dataclass(eq=False)
class Origin:
    """Where the values in one allocation would have come from. Its views share this."""

    #: The per-tile calls whose results it depends on.
    calls: frozenset[int] = frozenset()
    #: The call inside which it was allocated.
    owner: int | None = None
    #: Whether the outer method has used it.
    read: bool = False


class Phantom(Tensor):
    """Stands for a result that this rank does not compute. Operations on it give phantoms."""

    origin: Origin
    __tensor_flatten__ = Flatten()

    def __new__(cls, like: Tensor, device: torch.device, origin: Origin) -> "Phantom":
        self = make_wrapper(cls, like, like.dtype, device)
        self.origin = origin
        return self

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not _allowed.get():
            raise NotParallel(
                f"{func} met a placeholder for a tile. vae_tile follows tensors that are kept in the "
                "model's attributes or passed as arguments, but not in globals or closures"
            )
        if is_composite(func):
            return decompose(func, args, kwargs or {})
        return imagine(func, args, kwargs or {}, Origin())

    def tolist(self) -> NoReturn:
        raise NeedsValues("tolist")

    def numpy(self, *, force: bool = False) -> NoReturn:
        raise NeedsValues("numpy")

    def data_ptr(self) -> NoReturn:
        raise NeedsValues("data_ptr")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Phantom(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


def allowing_phantoms(allowed: bool = True) -> AbstractContextManager[None]:
    return setting(_allowed, allowed)


def imagine(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], origin: Origin) -> Any:
    """The result of ``op`` as phantoms. A write to a real tensor is left out."""
    out = infer(op, args, kwargs)
    if not isinstance(out, (Tensor, list, tuple)):
        raise NeedsValues(op)
    if written := written_tensors(op, args, kwargs):
        if torch.Tag.inplace_view in op.tags and isinstance(written[0], Phantom) and isinstance(out, Tensor):
            set_geometry(written[0], out)
        elif torch.Tag.inplace_view in op.tags or (isinstance(out, Tensor) and out.shape != written[0].shape):
            raise NotParallel(f"{op} reshapes a tensor in place")
        return written[0] if isinstance(out, Tensor) else tuple(written)
    devices = [tensor.device for tensor in operands(args, kwargs)] or [torch.device("cpu")]
    device = kwargs.get("device") or next((d for d in devices if d.type != "cpu"), devices[0])
    with torch.inference_mode(args[0].is_inference()) if op.is_view else nullcontext():
        return map_result(lambda like: Phantom(like, device, origin), out)
