"""Seeing the operators that one rank runs on its plain tensors."""

from typing import Any

from torch import Tensor, nn
from torch.overrides import enable_reentrant_dispatch

from surgery._torch import OpOverload, TorchDispatchMode, decompose, is_composite, without_any_torch_function
from surgery._torch.exporting import is_autocast_inside

_PLAIN = frozenset({Tensor, nn.Parameter})


class LocalMode(TorchDispatchMode):
    """A dispatch mode that lets tensor subclasses go first, and changes no result.

    Under inference mode a composite operator reaches it whole, and would then run without autocast.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Higher-order operators compile their functions even in eager code."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            self.note_higher_order(func)
            return func(*args, **kwargs)
        if is_composite(func) and not func.is_view and is_autocast_inside(func):
            with enable_reentrant_dispatch(), self:
                return decompose(func, args, kwargs)
        if not _PLAIN.issuperset(types):
            return NotImplemented
        with without_any_torch_function():
            return self.run(func, args, kwargs)

    def note_higher_order(self, operator: Any) -> None:
        """What it runs is not seen."""

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError
