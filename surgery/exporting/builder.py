"""Building a graph from the operations of one call.

A tensor is known by its storage and its geometry, not by its identity. So ``detach``, ``.data`` and whatever
else gives the same view again need no node.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import getitem
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn

from surgery._meta import Geometry
from surgery._torch import OpOverload, storage_id
from surgery._torch.exporting import fake_tensor_maker
from surgery.exporting.origins import Origin
from surgery.exporting.weights import Weight, Weights, as_attribute, attribute_name

aten = torch.ops.aten


@dataclass(eq=False)
class Storage:
    """What is known of one."""

    #: Whether its values can differ from call to call.
    varies: bool
    #: Whether it was there before the call.
    is_given: bool
    is_written: bool = False
    #: The latest node for each view of it.
    views: dict[Hashable, fx.Node] = field(default_factory=dict)


class _Value(NamedTuple):
    storage: Storage
    geometry: Geometry | None
    device: torch.device


class Builder:
    """It keeps no tensor of the call alive.

    Args:
        state: The ids of other storages than the weights' that vary.

    Attributes:
        attributes: By name, the tensors that the graph holds.
        shared: Those of them that are the model's.
        given: The tensors from outside the call that it has used, inputs apart.
    """

    def __init__(self, weights: Weights, state: Collection[int]) -> None:
        self.graph, self.weights = fx.Graph(), weights
        self.attributes: dict[str, Tensor] = {}
        self.shared: dict[str, list[Weight]] = {}
        self.given: list[Tensor] = []
        registered = (weight.tensor for weight in weights.all if weight.is_registered)
        self._variables = {*state, *map(storage_id, filter(is_dense, registered))}
        self._storages: WeakKeyDictionary[Any, Storage] = WeakKeyDictionary()
        self._others: dict[int, tuple[Tensor, Storage]] = {}
        self._values: dict[fx.Node, _Value] = {}
        self._writes: dict[fx.Node, list[Storage]] = {}
        self._effects: set[fx.Node] = set()
        self._copies: list[fx.Node] = []

    @property
    def writes_outside(self) -> bool:
        return any(storage.is_given for storages in self._writes.values() for storage in storages)

    def known(self, tensor: Tensor) -> Storage | None:
        if is_dense(tensor):
            return self._storages.get(Tensor.untyped_storage(tensor))
        return self._others.get(id(tensor), (None, None))[1]

    def varies(self, tensor: Tensor) -> bool:
        if storage := self.known(tensor):
            return storage.varies
        return (
            isinstance(tensor, nn.Parameter) or not is_dense(tensor) or storage_id(tensor) in self._variables
        )

    def add_input(self, name: str, tensor: Tensor) -> None:
        node = self.graph.placeholder(name)
        node.target = node.name
        self._assign(tensor, node, varies=True, is_given=True)

    def node_of(self, tensor: Tensor) -> fx.Node | None:
        """None for a view of the call's own memory that no recorded operation has made."""
        storage = self.known(tensor)
        if storage and (_view(tensor) in storage.views or not storage.is_given):
            return storage.views.get(_view(tensor))
        if storage and any(node.op == "placeholder" for node in storage.views.values()):
            return None
        self.given.append(tensor)
        if tied := self.weights.find(tensor):
            node = self._hold(attribute_name(tied[0].path), as_attribute(tied[0]))
            self.shared[str(node.target)] = tied
        else:
            node = self.constant(tensor)
        self._assign(tensor, node, varies=self.varies(tensor), is_given=True)
        return node

    def constant(self, tensor: Tensor) -> fx.Node:
        node = self._hold(f"_constant{len(self.attributes) - len(self.shared)}", tensor)
        self._values[node] = _value(tensor, Storage(varies=False, is_given=True))
        return node

    def fold(self, result: Tensor, origin: Origin) -> None:
        """Have the graph hold ``result`` as it is now, instead of computing it."""
        node = self._call(aten.clone.default, (self.constant(result.clone()),), {}, origin)
        self._copies.append(node)
        self._assign(result, node, varies=False)

    def is_redundant(self, result: Any) -> bool:
        storage = self.known(result) if isinstance(result, Tensor) else None
        return storage is not None and _view(result) in storage.views

    def add_call(
        self,
        op: OpOverload,
        arguments: tuple[Any, Any],
        result: Any,
        origin: Origin,
        *,
        varies: bool,
        written: Iterable[Tensor] = (),
        has_effect: bool = False,
    ) -> None:
        """``arguments`` have nodes in place of tensors."""
        node = self._call(op, *arguments, origin)
        self._writes[node] = [storage for storage in map(self.known, written) if storage]
        for storage in self._writes[node]:
            storage.varies, storage.is_written = storage.varies or varies, True
        if has_effect:
            self._effects.add(node)
        self._add_results(node, result, varies, origin)

    def finish(self, outputs: Sequence[fx.Node]) -> None:
        """Return ``outputs``, and drop what they don't need."""
        returned = {self._values[node].storage for node in outputs}
        self.graph.output(tuple(outputs))
        for node in self._copies:
            if not (storage := self._values[node].storage).is_written and storage not in returned:
                node.replace_all_uses_with(node.all_input_nodes[0])
        self._drop_dead_nodes()
        used = {node.target for node in self.graph.find_nodes(op="get_attr", sort=False)}
        self.attributes = {name: x for name, x in self.attributes.items() if name in used}
        self.shared = {name: x for name, x in self.shared.items() if name in used}
        self._describe_values()

    def _hold(self, name: str, tensor: Tensor) -> fx.Node:
        self.attributes[name] = tensor
        return self.graph.create_node("get_attr", name)

    def _call(self, target: Callable[..., Any], args: Any, kwargs: Any, origin: Origin) -> fx.Node:
        name = getattr(target, "overloadpacket", target).__name__
        node = self.graph.create_node("call_function", target, args, kwargs, name)
        node.meta.update(origin.meta())
        return node

    def _add_results(self, node: fx.Node, result: Any, varies: bool, origin: Origin) -> None:
        if isinstance(result, Tensor):
            self._assign(result, node, varies)
        elif isinstance(result, (list, tuple)):
            node.meta["val"] = items = [
                self._call(getitem, (node, at), {}, origin) for at in range(len(result))
            ]
            for item, value in zip(items, result):
                self._add_results(item, value, varies, origin)

    def _assign(self, tensor: Tensor, node: fx.Node, varies: bool, is_given: bool = False) -> None:
        if (storage := self.known(tensor)) is None:
            storage = Storage(varies or not is_dense(tensor), is_given)
            if is_dense(tensor):
                self._storages[Tensor.untyped_storage(tensor)] = storage
            else:
                self._others[id(tensor)] = tensor, storage
        storage.views[_view(tensor)], self._values[node] = node, _value(tensor, storage)

    def _drop_dead_nodes(self) -> None:
        """A write counts if a later node uses any view of that storage, or if it outlasts the call."""
        needed: set[Storage] = set()
        for node in reversed(self.graph.nodes):
            is_seen = any(storage.is_given or storage in needed for storage in self._writes.get(node, ()))
            if node.users or is_seen or node in self._effects or node.op in ("placeholder", "output"):
                needed.update(self._values[x].storage for x in node.all_input_nodes if x in self._values)
            else:
                self.graph.erase_node(node)

    def _describe_values(self) -> None:
        """Give each node its ``val``: fake tensors, which share a storage where the real ones do."""
        make_fake, extents = fake_tensor_maker(), dict[Storage, int]()
        for storage, geometry, _ in self._values.values():
            if geometry:
                extents[storage] = max(extents.get(storage, 0), geometry.extent * geometry.dtype.itemsize)
        memory = {storage: torch.UntypedStorage(size, device="meta") for storage, size in extents.items()}

        def fake(node: fx.Node) -> Any:
            if node not in self._values:
                return [fake(item) for item in node.meta["val"]] if "val" in node.meta else None
            storage, geometry, device = self._values[node]
            if geometry is None:
                return None
            shape, stride, offset, dtype = geometry
            meta = torch.empty(0, dtype=dtype, device="meta").set_(memory[storage], offset, shape, stride)
            return make_fake(meta, device)

        for node, value in {node: fake(node) for node in self.graph.nodes}.items():
            if value is not None:
                node.meta["val"] = value


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _view(tensor: Tensor) -> Hashable:
    return (Geometry.of(tensor), tensor.is_conj(), tensor.is_neg()) if is_dense(tensor) else None


def _value(tensor: Tensor, storage: Storage) -> _Value:
    return _Value(storage, Geometry.of(tensor) if is_dense(tensor) else None, tensor.device)
