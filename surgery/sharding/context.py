"""What a sharded tensor knows of the model that it travels through."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakValueDictionary

from torch import nn

from surgery._stack import running_module

if TYPE_CHECKING:
    from surgery.sharding.attention.grid import AttentionGrid


@dataclass(eq=False)
class Context:
    """Counts fallback gathers by module path and operation, or refuses them if ``strict``."""

    model: nn.Module | None = None
    #: None for tensors of one rank, where a gather is only a copy.
    gathers: Counter[tuple[str, str]] | None = field(default_factory=Counter)
    strict: bool = False
    #: How to attend over sharded tokens. By default each rank fetches all keys and values.
    attention: "AttentionGrid | None" = None
    #: Whether pads, upsamples and concatenations are put off, in case a convolution follows.
    defers: bool = False

    #: A compiled graph can hold a number, but no object.
    by_id: ClassVar["WeakValueDictionary[int, Context]"] = WeakValueDictionary()

    def __new__(cls, *_: Any, **__: Any) -> "Context":
        self = super().__new__(cls)
        cls.by_id[id(self)] = self
        return self

    def record(self, operation: str) -> None:
        if self.strict:
            raise self.error(
                f"{operation} has no rule for this sharded input, and strict=True forbids a gather"
            )
        if self.gathers is not None:
            self.gathers[self._running_module(), operation] += 1

    def error(self, message: str) -> RuntimeError:
        return RuntimeError(f"in {self._running_module()}: {message}")

    def _running_module(self) -> str:
        path = None if self.model is None else running_module(self.model)
        return path or "the backward pass or outside the model"
