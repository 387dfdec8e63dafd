"""The model's tensors that a graph shares, and noticing when the model has replaced them."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import repeat
from operator import attrgetter, eq, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from surgery._meta import Geometry
from surgery._torch import children, storage_id, tensor_tables, without_any_torch_function
from surgery._torch.exporting import inner_tensors
from surgery._torch.subclasses import is_foreign_wrapper
from surgery.rewrite.paths import join, modules_in
from surgery.sharding.subclass import ForeignView, ShardedTensor

_PROPERTIES: list[Callable[[Tensor], Any]] = [
    type,
    *map(attrgetter, ("dtype", "device", "shape")),
    Tensor.stride,
    Tensor.storage_offset,
]


class Link(NamedTuple):
    """``holder`` has ``value`` under ``name``: as an item if it is a dict, and else as an attribute."""

    holder: Any
    name: str
    value: Any
    path: str


class Weight(NamedTuple):
    """A plain tensor that a module holds, or that one of its tensors keeps its values in."""

    path: str
    tensor: Tensor
    module: nn.Module
    links: tuple[Link, ...]
    #: Whether it is a parameter or a buffer, as opposed to a mere attribute.
    is_registered: bool


class Weights:
    """Those of a model as it is now."""

    def __init__(self, model: Any) -> None:
        self.paths: dict[nn.Module, str] = {}
        for prefix, root in modules_in(model).items():
            for path, module in root.named_modules():
                self.paths.setdefault(module, join(prefix, path))
        self._model = model
        self._by_place: dict[Hashable, list[Weight]] = {}
        self.all = [weight for module, path in self.paths.items() for weight in _weights_of(module, path)]
        for weight in self.all:
            self._by_place.setdefault(_place(weight.tensor), []).append(weight)

    def find(self, tensor: Tensor) -> list[Weight]:
        """Several if they are tied."""
        return self._by_place.get(_place(tensor), [])

    def links_to(self, weights: Iterable[Weight], modules: Iterable[nn.Module]) -> list[Link]:
        """All that leads from the model to these."""
        weights = list(weights)
        wanted = {*modules, *(weight.module for weight in weights)}
        wanted |= {module for module in self.paths if not wanted.isdisjoint(module.modules())}
        tables = [(children(module), module, self.paths[module]) for module in wanted]
        if not isinstance(self._model, nn.Module):
            tables.append((getattr(self._model, "__dict__", {}), self._model, ""))
        members = (
            Link(_holder(table, owner), name, x, join(path, name))
            for table, owner, path in tables
            for name, x in table.items()
        )
        inner = [link for link in members if isinstance(link.value, nn.Module) and link.value in wanted]
        return [*inner, *(link for weight in weights for link in weight.links)]


def _holder(table: Any, owner: Any) -> Any:
    """The table is quicker to ask, but a scripted module's is no dict."""
    return table if isinstance(table, dict) else owner


def _weights_of(module: nn.Module, path: str) -> Iterator[Weight]:
    for table in *tensor_tables(module), vars(module):
        for name, value in table.items():
            if isinstance(value, Tensor):
                is_registered = table is not vars(module)
                link = Link(
                    _holder(table, module) if is_registered else module, name, value, join(path, name)
                )
                for own, tensor, links in _plain_parts(link.path, (link,)):
                    yield Weight(own, tensor, module, links, is_registered)


def _plain_parts(path: str, links: tuple[Link, ...]) -> Iterator[tuple[str, Tensor, tuple[Link, ...]]]:
    """A local shard goes by the name of its weight."""
    tensor = links[-1].value
    if isinstance(tensor, (ShardedTensor, ForeignView)):
        names = {"local" if isinstance(tensor, ShardedTensor) else "viewed": path}
    elif is_foreign_wrapper(type(tensor)):
        names = {name: f"{path}_{name}" for name in inner_tensors(tensor)}
    else:
        names = {}
        yield path, tensor, links
    for name, inner in names.items():
        yield from _plain_parts(inner, (*links, Link(tensor, name, getattr(tensor, name), links[0].path)))


def _place(tensor: Tensor) -> Hashable:
    with without_any_torch_function():
        if tensor.layout is not torch.strided or tensor.is_nested:
            return id(tensor)
        return storage_id(tensor), Geometry.of(tensor)


def as_attribute(weight: Weight) -> Tensor:
    """What a graph holds for it: the very tensor, or a parameter on the memory of a parameter's shard."""
    tensor, is_parameter = weight.tensor, isinstance(weight.links[0].value, nn.Parameter)
    if type(tensor) is nn.Parameter or (type(tensor) is Tensor and not is_parameter):
        return tensor
    with without_any_torch_function(), torch.inference_mode(tensor.is_inference()):
        plain = Tensor.detach(tensor)
        return nn.Parameter(plain, requires_grad=False) if is_parameter else plain


def attribute_name(path: str) -> str:
    """A graph module has attributes of its own, such as ``graph`` and ``code``."""
    first, dot, rest = path.partition(".")
    return f"{first}_{dot}{rest}" if first == "meta" or hasattr(fx.GraphModule, first) else path


class Sharing:
    """Checks, at the cost of a few loops in C, that a graph and its model still have the same weights.

    Args:
        held: By name, the graph's tensor and the model's that it stands for.
    """

    def __init__(self, links: list[Link], held: dict[str, tuple[Tensor, Tensor]]) -> None:
        self._items = _columns([link for link in links if isinstance(link.holder, dict)])
        self._attributes = _columns([link for link in links if not isinstance(link.holder, dict)])
        self._held = {name: pair for name, pair in held.items() if pair[0].layout is torch.strided}
        self._tensors = [own for own, _ in self._held.values()]
        self._stand_ins = {name: pair for name, pair in self._held.items() if pair[0] is not pair[1]}
        self._aliases = [[pair[side] for pair in self._stand_ins.values()] for side in (0, 1)]
        self._properties = [list(map(get, self._tensors)) for get in _PROPERTIES]

    def check(self, graph: nn.Module) -> None:
        with without_any_torch_function():
            change = self._change()
        if change and self._is_shared_by(graph):
            raise RuntimeError(
                f"{change} since this graph was exported, as by undo(), to() or another pass. Export it again"
            )

    def _change(self) -> str | None:
        for get, (holders, names, values, paths) in (dict.get, self._items), (getattr, self._attributes):
            if not all(same := list(map(is_, map(get, holders, names, repeat(None)), values))):
                return f"{paths[same.index(False)]} has been replaced"
        for read, before in zip(_PROPERTIES, self._properties):
            if not all(same := list(map(eq, map(read, self._tensors), before))):
                return f"{list(self._held)[same.index(False)]} has changed its dtype, device or layout"
        ours, theirs = (list(map(Tensor.data_ptr, side)) for side in self._aliases)
        if ours != theirs:
            return next(f"{name} has moved" for name, a, b in zip(self._stand_ins, ours, theirs) if a != b)
        return None

    def _is_shared_by(self, graph: nn.Module) -> bool:
        """A deep copy has weights of its own."""
        own = {*map(id, graph.parameters()), *map(id, graph.buffers())}
        return not own or not own.isdisjoint(map(id, self._tensors))


def _columns(links: list[Link]) -> list[list[Any]]:
    return [[link[index] for link in links] for index in range(len(Link._fields))]
