"""What a sharded tensor knows of the model that it travels through."""

import inspect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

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
        """Found from the call stack, so that the sharded path pays nothing for it."""
        paths = {} if self.model is None else {id(m): path for path, m in self.model.named_modules()}
        for owner, _ in callers():
            if id(owner) in paths:
                return paths[id(owner)] or type(owner).__name__
        return "the backward pass or outside the model"


def callers() -> Iterator[tuple[Any, str]]:
    """For each method on the call stack, from the innermost: its object and its Python module."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self"), frame.f_globals.get("__name__", "")
        frame = frame.f_back
