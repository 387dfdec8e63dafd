"""One call of a model, as the user described it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from surgery.rewrite.paths import resolve


@dataclass(frozen=True)
class ModelCall:
    """``method`` is a dotted path into the model. ``forward`` calls the model itself, hooks included."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(inputs: Any, kwargs: Mapping[str, Any] | None = None, method: str = "forward") -> "ModelCall":
        """``inputs`` is a tuple or a list of arguments, a dict of keyword arguments, or the one argument."""
        if isinstance(inputs, Mapping):
            return ModelCall(method, (), {**inputs, **(kwargs or {})})
        args = tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)
        return ModelCall(method, args, dict(kwargs or {}))

    def target(self, model: Any) -> Any:
        target = model if self.method == "forward" else resolve(model, self.method)
        if not callable(target):
            raise TypeError(f"a {type(target).__name__} can't be called: name a method of the model")
        return target

    def __call__(self, model: Any) -> Any:
        return self.target(model)(*self.args, **self.kwargs)
