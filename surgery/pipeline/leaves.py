"""The tensors that one call computes gradients for, and what each stage has in their place."""

from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import compress, repeat
from operator import and_, attrgetter, is_, is_not, itemgetter, not_, setitem
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from surgery import _tree
from surgery._meta import dense_like
from surgery._torch import PARAMETER_FLAG, tensor_tables, without_torch_function
from surgery._torch.bulk import Slots, detached_leaves, distinct, for_each, modules_in, slots_of
from surgery.comm.failure import gather_json
from surgery.comm.group import Group
from surgery.rewrite.paths import join
from surgery.sharding.foreign import groups_beneath, has_foreign_class
from surgery.sharding.subclass import ShardedTensor, nesting_of
from surgery.sharding.tensor import all_reduced, full_tensor, wrap
from surgery.sharding.weights import shard_like
from surgery.state.placeholder import Placeholder

_requires_grad = attrgetter("requires_grad")
_layout, _local = attrgetter("spec.layout"), attrgetter("local")
# The kinds of gradient. A sum has the later one.
_SPARSE, _DENSE = 1, 2

#: A table, a name in it, the placed buffer that belongs there, and what a block has assigned.
Rebound = tuple[dict[str, Any], str, Any, Any]


class Absent(Placeholder):
    """A weight of another stage."""

    path: str

    @classmethod
    def operate(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
        raise RuntimeError(
            f"{next(_tree.find(Absent, (args, kwargs))).path} is used outside its block, on a stage that "
            "does not hold it. Name that block in pipeline_parallel's exclude=."
        )


class PlacementCache(dict[Hashable, tuple[Any, bool, Absent | None]]):
    """For each sharded weight: its layout, whether that places it on a stage, and if on another, its proxy.

    It lasts from call to call, and holds no weight. Its keys have all that the values depend on.
    """

    def __init__(self) -> None:
        super().__init__()
        #: For evaluation and for training, the addresses of the tensors that the last call has left alone.
        self.quiet: dict[bool, set[int]] = {}

    def clear(self) -> None:
        super().clear()
        self.quiet.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return PlacementCache, ()


class Leaves:
    """The weights of ``model``, and the inputs that require a gradient.

    While they are ``replaced``, a stage's own weights are ordinary tensors, and gradients collect in
    stand-ins. Each stage has only a part of the gradient of whatever is outside the blocks.

    No Python runs for a weight that the call leaves alone, hence the ``map`` in place of loops.
    """

    def __init__(self, model: nn.Module, inputs: Any, group: Group, cache: PlacementCache) -> None:
        self.model, self.group = model, group
        self._slots = slots_of(modules_in([model]))
        sharded = self._slots.where(map(issubclass, map(type, self._slots.tensors), repeat(ShardedTensor)))
        tensors = list(distinct([*self._slots.tensors, *_tree.find(Tensor, inputs)]).values())
        with without_torch_function():
            self.tracked = list(filter(_requires_grad, tensors)) if torch.is_grad_enabled() else []
            self.has_meta_shards = any(map(attrgetter("is_meta"), sharded.tensors))
        self._refuse_converted(self._slots.where(map(has_foreign_class, map(type, self._slots.tensors))))
        is_placed, proxies = self._placements(sharded, cache)
        self.quiet = cache.quiet.setdefault(model.training, set())
        #: The addresses of those that this call compares by value, to notice uncounted writes.
        self.doubtful: set[int] = set()
        self._own = sharded.where(map(and_, is_placed, map(is_, proxies, repeat(None))))
        self._absent = dict(
            compress(zip(map(id, sharded.tensors), proxies), map(is_not, proxies, repeat(None)))
        )
        placed = self._absent | dict(zip(map(id, self._own.tensors), map(_local, self._own.tensors)))
        self._stand_ins: dict[int, Any] = detached_leaves(_without(placed, self.tracked)) | placed

    def _refuse_converted(self, foreign: Slots) -> None:
        for table, name, weight in zip(*foreign):
            if self.group in groups_beneath(weight):
                raise RuntimeError(
                    f"{join(_paths_of(self.model)[id(table)], name)} was made a {type(weight).__name__} "
                    "after pipeline_parallel had placed it. Only plain weights can be placed: undo it"
                )

    def _placements(self, sharded: Slots, cache: PlacementCache) -> tuple[list[bool], list[Absent | None]]:
        weights = sharded.tensors
        with without_torch_function():
            forms = map(attrgetter("shape", "dtype", "device", "requires_grad"), weights)
            keys = list(zip(map(id, sharded.tables), sharded.names, map(id, map(_layout, weights)), forms))
        if not all(map(cache.__contains__, keys)):
            paths = _paths_of(self.model)
            cache.clear()
            for key, table, name, weight in zip(keys, *sharded):
                is_absent = self._is_placed(weight) and weight.spec.layout.holders != [self.group.rank]
                path = join(paths[id(table)], name)
                proxy = (
                    Absent.like(weight, weight.device, weight.requires_grad, path=path) if is_absent else None
                )
                cache[key] = _layout(weight), self._is_placed(weight), proxy
        found = list(map(cache.__getitem__, keys))
        return list(map(itemgetter(1), found)), list(map(itemgetter(2), found))

    @property
    def stand_ins(self) -> list[Tensor]:
        """Those that may get a gradient on this rank."""
        return self._stand_ins_of(_without(self._absent, self.tracked))

    def _stand_ins_of(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        return list(map(self._stand_ins.__getitem__, map(id, tensors)))

    def swap_inputs(self, inputs: Any, back: bool = False) -> Any:
        """Containers stay the same objects, since they may be caches."""
        old, new = self.tracked, self._stand_ins_of(self.tracked)
        swaps = dict(zip(map(id, new), old) if back else zip(map(id, old), new))
        return (
            _tree.replace(Tensor, lambda x: swaps.get(id(x), x), inputs, in_place=True) if swaps else inputs
        )

    @contextmanager
    def replaced(self) -> Iterator[None]:
        now = self._slots._replace(tensors=list(map(dict.get, self._slots.tables, self._slots.names)))
        slots, own = now.where(map(self._stand_ins.__contains__, map(id, now.tensors))), self._own.tensors
        try:
            for_each(setitem, slots.tables, slots.names, self._stand_ins_of(slots.tensors))
            with without_torch_function():  # the local shard itself stands in, so that a new layout lasts
                for_each(Tensor.requires_grad_, map(_local, own), map(_requires_grad, own))
            are_parameters = map(getattr, own, repeat(PARAMETER_FLAG), repeat(False))
            for_each(setattr, map(_local, own), repeat(PARAMETER_FLAG), are_parameters)
            yield
        finally:
            current = map(dict.get, slots.tables, slots.names)
            for_each(setitem, *slots.where(map(is_, current, self._stand_ins_of(slots.tensors))))
            with without_torch_function():
                for_each(Tensor.requires_grad_, map(_local, own), repeat(False))
            for_each(dict.pop, map(vars, map(_local, own)), repeat(PARAMETER_FLAG), repeat(None))

    def unplaced(self, tensors: list[Tensor]) -> list[Tensor]:
        """Those that are no weights of this stage alone."""
        return _without(self._local_ids, tensors) if tensors else []

    def places(self, table: Any, name: Any) -> bool:
        """Whether that is the slot of one of this stage's weights."""
        return (id(table), name) in self._own_slots

    @cached_property
    def _local_ids(self) -> set[int]:
        return set(map(id, map(_local, self._own.tensors)))

    @cached_property
    def _own_slots(self) -> set[tuple[int, str]]:
        return set(zip(map(id, self._own.tables), self._own.names))

    def rebound(self) -> list[Rebound]:
        """The placed buffers to which a block has assigned new tensors."""
        own = self._own
        current = list(map(dict.get, own.tables, own.names))
        return list(compress(zip(*own, current), map(is_not, current, map(_local, own.tensors))))

    def adopt(self, rebound: Iterable[Rebound]) -> None:
        """Make the new tensors the buffers' local shards, so that they stay placed."""
        for table, name, weight, new in rebound:
            if new is None or (new.shape, new.dtype) != (weight.shape, weight.dtype):
                path = join(_paths_of(self.model).get(id(table), ""), name)
                raise RuntimeError(f"{path} is placed on a stage, and can't change its shape or dtype")
            with torch.no_grad():
                local = full_tensor(new).detach().contiguous()
            weight.local = table[name] = self._stand_ins[id(weight)] = local

    def drop_gradients(self) -> None:
        for x in compress(stand_ins := self.stand_ins, _have_gradients(stand_ins)):
            x.grad = None

    def gradients(self) -> list[Tensor | None]:
        """Take the gradient of each tracked tensor from the stand-ins. Collective."""
        stand_ins = self._stand_ins_of(self.tracked)
        here = _have_gradients(stand_ins)
        kinds, parts = [0] * len(here), {}
        for index, x in compress(enumerate(stand_ins), here):
            grad: Any = x.grad
            is_sparse = type(grad) is Tensor and grad.is_sparse
            kinds[index] = _SPARSE if is_sparse else _DENSE
            parts[index] = shard_like(grad.to_dense() if is_sparse else grad, x)
        self.drop_gradients()
        kinds = list(map(max, zip(*gather_json(kinds, self.group))))
        gradients: list[Tensor | None] = [None] * len(here)
        for index, x in compress(enumerate(self.tracked), kinds):
            whole = self._whole_gradient(x, parts.get(index))
            gradients[index] = whole.to_sparse(1) if kinds[index] == _SPARSE else whole
        return gradients

    def _whole_gradient(self, x: Any, part: Tensor | None) -> Tensor:
        if not self._is_placed(x):
            return shard_like(
                all_reduced(torch.zeros_like(x) if part is None else part, self.group, nesting_of(x)), x
            )
        return wrap(
            torch.zeros_like(x.local) if part is None else part, x.spec.layout, dense_like(x), x.context
        )

    def _is_placed(self, x: Tensor) -> bool:
        return isinstance(x, ShardedTensor) and x.group == self.group


def check_reach(roots: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
    """Refuse a graph with other leaves, whose gradients would stay on one stage."""
    known, nodes = set(map(id, leaves)), [root.grad_fn for root in roots]
    for node, _ in edges_below(nodes):
        if (leaf := getattr(node, "variable", None)) is not None and id(leaf) not in known:
            raise RuntimeError(
                f"a tensor of shape {tuple(leaf.shape)} needs a gradient, but it is neither a "
                "parameter of the model nor an input, or it went through an autograd.Function between blocks"
            )


def edges_below(nodes: Iterable[Any]) -> set[tuple[Any, int]]:
    """All that autograd's graph has from ``nodes`` down: each a node, and which of its results was used."""
    found, seen = set(), {None, *nodes}
    pending: list[Any] = list(seen - {None})
    while pending:
        for edge in pending.pop().next_functions:
            found.add(edge)
            if edge[0] not in seen:
                seen.add(edge[0])
                pending.append(edge[0])
    return found


def _without(ids: Container[int], tensors: list[Tensor]) -> list[Tensor]:
    return list(compress(tensors, map(not_, map(ids.__contains__, map(id, tensors)))))


def _have_gradients(tensors: list[Tensor]) -> list[bool]:
    with without_torch_function():
        return list(map(is_not, map(attrgetter("grad"), tensors), repeat(None)))


def _paths_of(model: nn.Module) -> dict[int, str]:
    """By the id of each table of tensors, the path of its module."""
    return {id(table): path for path, module in model.named_modules() for table in tensor_tables(module)}
