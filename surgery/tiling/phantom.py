"""Phantoms: fake tensors, with a shape and no values, that track which calls they came from."""

from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from surgery._meta import infer
from surgery._scopes import setting
from surgery._torch import OpOverload, decompose, is_composite, set_geometry, written_tensors
from surgery._tree import map_result, operands
from surgery.comm.failure import Declined
from surgery.state.placeholder import Placeholder

_allowed = ContextVar("phantoms_allowed", default=False)


class NotParallel(Declined):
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


class Phantom(Placeholder):
    """Stands for a result that this rank does not compute. Operators give phantoms for it."""

    origin: Origin
    __torch_function__ = nn.Parameter.__torch_function__  # which is none

    @classmethod
    def operate(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _allowed.get():
            raise NotParallel(
                f"{func} met a placeholder for a tile, which was kept where vae_tile can't follow it: "
                "in a library's global, or in a library's object that a closure or a hook refers to"
            )
        if is_composite(func):
            return decompose(func, args, kwargs)
        return imagine(func, args, kwargs, Origin())

    def as_subclass(self, cls: Any) -> Any:
        return Tensor.as_subclass(self, cls)

    def tolist(self) -> NoReturn:
        raise NeedsValues("tolist")

    def numpy(self, *, force: bool = False) -> NoReturn:
        raise NeedsValues("numpy")

    def data_ptr(self) -> NoReturn:
        raise NeedsValues("data_ptr")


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
        return map_result(lambda like: Phantom.like(like, device, origin=origin), out)
