"""How a library lays its models out in a folder. ``surgery.integrations`` knows the libraries."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from surgery.checkpoint.sources import Convert, Source


class Conversion(NamedTuple):
    """What is stored for some ``keys`` of a state dict. By default, the tensors themselves."""

    keys: Sequence[str]
    convert: Convert = dict


class Convention:
    """That of a plain module: the keys of its ``state_dict``, and no other files.

    A subclass names the ``base`` class of the models that it is for, as in ``"package.module.Class"``.
    """

    #: How the names of the files of weights begin.
    stem = "model"
    _by_base: ClassVar[dict[str, type["Convention"]]] = {}

    def __init_subclass__(cls, base: str | None = None) -> None:
        if base is not None:
            Convention._by_base[base] = cls

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model

    @staticmethod
    def of(model: nn.Module) -> "Convention":
        bases = (f"{cls.__module__}.{cls.__qualname__}" for cls in type(model).__mro__)
        return next(filter(None, map(Convention._by_base.get, bases)), Convention)(model)

    def describe(self, folder: Path) -> None:
        """Write the files that go with the weights, such as a config."""

    def is_described(self, folder: Path) -> bool:
        """Whether ``folder`` has those files, so that the library would read it."""
        return False

    def to_stored(self, state: Mapping[str, Tensor]) -> Iterable[Conversion]:
        """What the library stores for a state dict. No values are read."""
        return (Conversion([key]) for key in state)

    def from_stored(
        self, stored: Mapping[str, Source], state: Mapping[str, Tensor]
    ) -> Iterable[tuple[str, Source]]:
        """The tensors that the library makes of stored ones, each with its key in the model's ``state``."""
        return stored.items()

    def is_never_stored(self, key: str) -> bool:
        """Whether the library leaves this tensor to the model's constructor."""
        return False
