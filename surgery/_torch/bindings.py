"""Calling operators for less than ``torch.ops`` costs, which is several times a small kernel's launch."""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from surgery._torch import OpOverload

#: Inside, operators skip autograd's kernels, which under ``no_grad`` only pass them on.
below_autograd: Callable[[], Any] = torch._C._AutoDispatchBelowAutograd
#: And those that count writes and link views to their bases.
below_view_tracking: Callable[[], Any] = torch._C._AutoDispatchBelowADInplaceOrView

# The operators whose Python bindings take the very arguments of their schemas, by where the bindings are.
_BOUND = {
    torch: "add.Tensor sub.Tensor mul.Tensor div.Tensor neg rsqrt sqrt square sigmoid tanh sin cos exp "
    "pow.Tensor_Scalar clamp_min mean.dim sum.dim_IntList cat stack permute transpose.int narrow select.int "
    "unsqueeze squeeze.dim flatten.using_ints unflatten.int movedim.int movedim.intlist reshape chunk "
    "split_with_sizes unbind.int layer_norm group_norm rms_norm conv1d conv2d conv3d matmul clone empty_like",
    Tensor: "view expand contiguous copy_ zero_ add_.Tensor mul_.Tensor new_empty new_zeros "
    "new_empty_strided",
    torch._C._nn: "linear silu gelu scaled_dot_product_attention",
}


@cache
def bindings() -> dict[OpOverload, Callable[..., Any]]:
    found = {torch.ops.aten.linalg_vector_norm.default: torch.linalg.vector_norm}
    for holder, names in _BOUND.items():
        for name, _, overload in (each.partition(".") for each in names.split()):
            found[getattr(getattr(torch.ops.aten, name), overload or "default")] = getattr(holder, name)
    return found


class Cached(SimpleNamespace):
    """An object that gets each attribute from ``fetch(name)``, once."""

    def __init__(self, fetch: Callable[[str], Any]) -> None:
        self.__fetch = fetch

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, self.__fetch(name))


@cache
def torch_with_bindings() -> Any:
    """In place of ``torch`` for generated code: its ``ops.aten.add.Tensor`` is ``torch.add``."""
    return Cached(lambda name: Cached(partial(_member, torch.ops)) if name == "ops" else getattr(torch, name))


def _member(holder: Any, name: str) -> Any:
    member = getattr(holder, name)
    if isinstance(member, OpOverload):
        return bindings().get(member, member._op)
    return (
        _Operators(member)
        if isinstance(member, (torch._ops._OpNamespace, torch._ops.OpOverloadPacket))
        else member
    )


class _Operators(Cached):
    """A namespace, or an operator with its overloads."""

    def __init__(self, operators: Any) -> None:
        super().__init__(partial(_member, operators))
        self.__operators = operators

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__operators(*args, **kwargs)
