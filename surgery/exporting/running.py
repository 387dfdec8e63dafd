"""Running the code that fx has generated, at the least cost to the host.

It is the same code, with other objects behind the names ``torch`` and ``self``. Most of its time would go
into parsing the arguments of ``torch.ops``, ``nn.Module.__getattr__``, and autograd's layers of dispatch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import is_
from types import FunctionType
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, proxy

from torch import Tensor, nn

from surgery._torch import children, tensor_tables
from surgery._torch.bindings import Cached, below_autograd, below_view_tracking, torch_with_bindings
from surgery.rewrite.drawn import DrawnGraphModule


class ExportedGraph(DrawnGraphModule):
    """What ``export`` returns."""

    def recompile(self) -> Any:
        code = super().recompile()
        del type(self).__call__  # fx's own formats each error, which fails under fullgraph=True and hides it
        return code

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an exported graph can't be pickled, since it belongs to one model and one job: "
            "save the model, and export it again"
        )


class _Attributes:
    """Those that the code has read from a graph module, on plain objects."""

    def __init__(self, graph: nn.Module) -> None:
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self.root = Cached(partial(self._fetch, proxy(graph)))

    def are_current(self) -> bool:
        return all(map(is_, map(dict.get, self._tables, self._names), self._values))

    def _fetch(self, module: Any, name: str) -> Any:
        value = getattr(module, name)
        tables = children(module), *tensor_tables(module)
        self._tables.append(next((table for table in tables if name in table), vars(module)))
        self._names.append(name)
        self._values.append(value)
        return Cached(partial(self._fetch, value)) if type(value) is nn.Module else value


class Runner:
    """Runs a graph module's ``program``.

    Args:
        writes_outside: Whether it writes to its inputs or buffers, which autograd must then learn of.
    """

    def __init__(self, program: Callable[..., Any], writes_outside: bool) -> None:
        scope = program.__globals__ | {"torch": torch_with_bindings()}
        self._program = FunctionType(program.__code__, scope, program.__name__, program.__defaults__)
        self._dispatch = below_autograd if writes_outside else below_view_tracking
        self._attributes = WeakKeyDictionary[nn.Module, _Attributes]()

    def __call__(self, graph: nn.Module, tensors: Sequence[Tensor]) -> Any:
        if (attributes := self._attributes.get(graph)) is None or not attributes.are_current():
            attributes = self._attributes[graph] = _Attributes(graph)
        with self._dispatch():
            return self._program(attributes.root, *tensors)
