"""Telling other libraries' tensor subclasses apart, and taking their class off and putting it on."""

from collections.abc import Callable
from functools import cache
from inspect import ismemberdescriptor
from typing import Any

import torch
from torch import Tensor, nn

from surgery._classes import per_class
from surgery._torch.compiler import TRACED_TYPES

#: False where a subclass's ``__torch_function__`` calls the function that it was asked about.
subclasses_see_functions: Callable[[], bool] = torch._C._is_torch_function_enabled

#: These ask for a tensor's place in autograd's graph, and read no values.
GRAPH_QUERIES = frozenset(
    getattr(Tensor, name).__get__ for name in ("grad_fn", "is_leaf", "retains_grad", "_base")
)


@per_class
def is_foreign(cls: type) -> bool:
    """Whether it is a tensor subclass that is neither plain to torch nor derived from one of ours."""
    is_plain = cls in (Tensor, nn.Parameter) or issubclass(cls, TRACED_TYPES)
    return issubclass(cls, Tensor) and not is_plain and not _is_ours(cls)


def _is_ours(cls: type) -> bool:
    return any(base.__module__.startswith("surgery.") for base in cls.__mro__)


@per_class
def is_foreign_wrapper(cls: Any) -> bool:
    """Whether it also defines the aten operators, so that only it knows where its values are."""
    return is_foreign(cls) and cls.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def slot_values(tensor: Tensor, cls: type) -> dict[str, Any]:
    """The attributes that ``cls`` keeps in ``__slots__``."""
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {
        name: getattr(tensor, name) for name, x in members if ismemberdescriptor(x) and hasattr(tensor, name)
    }


def set_attributes(tensor: Tensor, attributes: tuple[dict[str, Any], dict[str, Any]]) -> None:
    """Give it a ``__dict__``, which is not copied, and the values of its slots."""
    for name, value in {"__dict__": attributes[0], **attributes[1]}.items():
        object.__setattr__(tensor, name, value)


@cache
def guard_data_assignment() -> object:
    """Make ``plain.data = x`` raise if ``x`` is one of ours. The next use of ``plain`` would crash.

    Torch tells no subclass of that, but first asks an operator whether the two are compatible. The guard is
    reached only for tensors that define operators, and lasts as long as the result.
    """
    op, key = torch.ops.aten._has_compatible_shallow_copy_type.default, torch._C.DispatchKey.PythonTLSSnapshot

    def are_compatible(keys: Any, target: Tensor, source: Tensor) -> Any:
        if _is_ours(type(source)) and not _is_ours(type(target)):
            raise RuntimeError("assigning to .data can't involve a sharded tensor: use copy_()")
        with torch._C.DisableTorchFunction():
            # Under inference mode Python's key would come next, and it needs the one that this replaces.
            return op.redispatch(keys.remove(key).remove(torch._C.DispatchKey.Python), target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, are_compatible, key.name, with_keyset=True)
    return library
