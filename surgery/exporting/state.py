"""What a call changes in the model, which a graph would not."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surgery._code import Name
from surgery._meta import Geometry
from surgery._snapshot import Snapshot, describe
from surgery._torch import (
    MEMBER_ATTRIBUTES,
    OpOverload,
    storage_id,
    without_any_torch_function,
)
from surgery._torch.bulk import hook_tables
from surgery._tree import Attribute
from surgery.exporting import operators
from surgery.exporting.builder import is_dense
from surgery.exporting.mode import LocalMode
from surgery.exporting.weights import Weights
from surgery.rewrite.paths import modules_in
from surgery.state.watch import root_of

_PLAIN = frozenset({Tensor, nn.Parameter})


class State(Snapshot):
    """All that a call of ``model`` can reach, as it is now.

    Attributes:
        storages: The ids of its tensors' storages.
    """

    def __init__(self, model: Any, inputs: Any, generators: Sequence[torch.Generator]) -> None:
        parts = [root_of(module, None) | {"module": None} for module in modules_in(model).values()]
        super().__init__(
            {"model": model, "inputs": inputs, "generators": generators, "code": parts}, code=True
        )
        weights = Weights(model)
        with without_any_torch_function():
            found = [*(x for x in self.tensors if type(x) in _PLAIN), *(x.tensor for x in weights.all)]
            self._data = [(x, x.data) for x in found if is_dense(x)]
            self.storages = {storage_id(x) for x, _ in self._data}
        self._hooks = [(table, dict(table)) for table in hook_tables(list(weights.paths))]

    def restore(self) -> None:
        super().restore()
        for table, hooks in self._hooks:
            table.clear()
            table.update(hooks)
        for tensor, data in self._data:
            if storage_id(tensor) != storage_id(data):
                tensor.data = data

    def name_of(self, tensor: Tensor) -> str:
        """That of a tensor on the same storage."""
        sharing = (
            x for x, data in self._data if id(x) in self.paths and storage_id(data) == storage_id(tensor)
        )
        return next((_dotted(self.paths[id(x)]) for x in sharing), "a tensor")


def changed_names(before: Snapshot) -> Iterator[str]:
    """The entries that have changed since, those first that are not even like their old values."""
    alike = []
    for node, old, new in before.changes():
        was, now = dict(old), dict(new)
        for key in {**was, **now}:
            name = _dotted((*before.paths[id(node)], key))
            if (key in was) != (key in now) or describe(was[key]) != describe(now[key]):
                yield name
            elif was[key] is not now[key]:
                alike.append(name)
    yield from (_dotted(before.paths[id(node)]) for node in before.refilled())
    yield from alike


def _dotted(path: Iterable[Any]) -> str:
    names = []
    for key in path:
        if isinstance(key, Name):  # how the code was reached is of no interest
            names = [key.identifier]
        else:
            names.append(str(key.name if isinstance(key, Attribute) else key))
    return ".".join(name for name in names if name not in MEMBER_ATTRIBUTES)


class Undo(LocalMode):
    """Copies the tensors on some storages just before they are written to.

    Attributes:
        written: The ids of the storages that it has done so for.
    """

    def __init__(self, storages: set[int]) -> None:
        super().__init__()
        self.storages, self.written = storages, set[int]()
        self._copies: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def run(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in filter(is_dense, operators.writes(op, args, kwargs)):
            key = storage_id(tensor), Geometry.of(tensor)
            if key[0] in self.storages and key not in self._copies:
                self._copies[key] = tensor.data, tensor.clone()
                self.written.add(key[0])
        return op(*args, **kwargs)

    def restore(self) -> None:
        with torch.inference_mode():
            while self._copies:
                tensor, copy = self._copies.popitem()[1]
                tensor.copy_(copy)
