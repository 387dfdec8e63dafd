"""Whether the engine may look at a tensor's values to choose its way."""

from collections.abc import Callable
from contextvars import ContextVar

from torch import Tensor

#: While a call is recorded, this tells which tensors will have other values when its graph runs.
variables: ContextVar[Callable[[Tensor], bool] | None] = ContextVar("variables", default=None)


def may_read(tensor: Tensor) -> bool:
    return (varies := variables.get()) is None or not varies(tensor)
