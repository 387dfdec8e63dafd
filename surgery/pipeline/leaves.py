"""The tensors that one call computes gradients for, and what each stage has in their place."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from surgery import _tree
from surgery._meta import dense_like
from surgery._torch import PARAMETER_FLAG, make_wrapper, tensor_tables, without_torch_function
from surgery._torch.compiler import uncompiled
from surgery.comm.group import Group
from surgery.comm.messages import gather_numbers
from surgery.rewrite.paths import join
from surgery.sharding.dispatch import QUERIES
from surgery.sharding.tensor import Proxy, ShardedTensor, reduced, whole, wrap
from surgery.sharding.weights import cut_like


class Absent(Proxy):
    """A weight of another stage, which tells only its shape, dtype and device."""

    path: str

    @classmethod
    @uncompiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in QUERIES:
            cls.__torch_dispatch__(func, types, args, kwargs)
        with without_torch_function():
            return func(*args, **(kwargs or {}))

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            f"{next(_tree.find(Absent, (args, kwargs))).path} is used outside its block, on a stage that "
            "does not hold it. Name that block in pipeline_parallel's exclude=."
        )


class Leaves:
    """The weights of ``model``, and the inputs that require a gradient.

    While they are ``replaced``, a stage's own weights are ordinary tensors, and gradients collect in
    stand-ins. Each stage has only a part of the gradient of whatever is outside the blocks.
    """

    def __init__(self, model: nn.Module, inputs: Any, group: Group) -> None:
        self.group = group
        self._slots = [
            (table, name, join(path, name))
            for path, module in model.named_modules()
            for table in tensor_tables(module)
            for name, tensor in table.items()
            if tensor is not None
        ]
        tensors = {id(x): x for x in (*(t[name] for t, name, _ in self._slots), *_tree.find(Tensor, inputs))}
        self.tracked = [x for x in tensors.values() if x.requires_grad and torch.is_grad_enabled()]
        self._stand_ins = {id(x): _detached(x) for x in self.tracked if not self._is_placed(x)}
        self._own = []
        for table, name, path in self._slots:
            if self._is_placed(weight := table[name]):
                self._own += [(table, name, path, weight)] * self._is_here(weight)
                self._stand_ins[id(weight)] = weight.local if self._is_here(weight) else _absent(weight, path)

    @property
    def stand_ins(self) -> list[Tensor]:
        """Those that may get a gradient on this rank."""
        return [x for weight in self.tracked if not isinstance(x := self._stand_ins[id(weight)], Absent)]

    def swap_inputs(self, inputs: Any, back: bool = False) -> Any:
        """Containers stay the same objects, since they may be caches."""
        pairs = [(x, self._stand_ins[id(x)]) for x in self.tracked]
        swaps = {id(b): a for a, b in pairs} if back else {id(a): b for a, b in pairs}
        return (
            _tree.replace(Tensor, lambda x: swaps.get(id(x), x), inputs, in_place=True) if swaps else inputs
        )

    @contextmanager
    def replaced(self) -> Iterator[None]:
        originals = [
            (table, name, table[name]) for table, name, _ in self._slots if id(table[name]) in self._stand_ins
        ]
        own = [weight for *_, weight in self._own]
        try:
            for table, name, weight in originals:
                table[name] = self._stand_ins[id(weight)]
            for weight in own:  # the piece itself stands in, so that a change of its cut lasts
                setattr(weight.local.requires_grad_(weight.requires_grad), PARAMETER_FLAG, True)
            yield
        finally:
            for table, name, weight in originals:
                if table.get(name) is self._stand_ins[id(weight)]:
                    table[name] = weight
            for weight in own:
                vars(weight.local.requires_grad_(False)).pop(PARAMETER_FLAG, None)

    def adopt_rebound(self) -> None:
        """A block may assign a new tensor to one of its buffers, which has to stay placed."""
        for table, name, path, weight in self._own:
            if (new := table[name]) is not weight.local:
                table[name] = weight.local
                if new is None or (new.shape, new.dtype) != (weight.shape, weight.dtype):
                    raise RuntimeError(f"{path} is placed on a stage, and can't change its shape or dtype")
                with torch.no_grad():
                    weight.held = table[name] = self._stand_ins[id(weight)] = whole(new).detach().contiguous()

    def drop_gradients(self) -> None:
        for x in self.stand_ins:
            x.grad = None

    def gradients(self) -> list[Tensor | None]:
        """Take the gradient of each tracked tensor from the stand-ins. Collective."""
        parts: list[Any] = []
        for x in (self._stand_ins[id(weight)] for weight in self.tracked):
            parts.append(None if isinstance(x, Absent) or x.grad is None else cut_like(x.grad, x))
        self.drop_gradients()
        found = gather_numbers([part is not None for part in parts] or [0], self.group)
        return [
            self._whole_gradient(x, part) if any(flags) else None
            for x, part, flags in zip(self.tracked, parts, zip(*found))
        ]

    def _whole_gradient(self, x: Any, part: Tensor | None) -> Tensor:
        if not self._is_placed(x):
            return cut_like(reduced(torch.zeros_like(x) if part is None else part, self.group), x)
        return wrap(torch.zeros_like(x.local) if part is None else part, x.cut, dense_like(x), x.context)

    def _is_placed(self, x: Tensor) -> bool:
        return isinstance(x, ShardedTensor) and x.cut.group == self.group

    def _is_here(self, weight: ShardedTensor) -> bool:
        return weight.cut.holders == [self.group.rank]


def check_reach(roots: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
    """Refuse a graph with other leaves, whose gradients would stay on one stage."""
    known, pending, seen = set(map(id, leaves)), [root.grad_fn for root in roots], set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if (leaf := getattr(node, "variable", None)) is not None and id(leaf) not in known:
            raise RuntimeError(
                f"a tensor of shape {tuple(leaf.shape)} needs a gradient, but it is neither a "
                "parameter of the model nor an input, or it went through an autograd.Function between blocks"
            )
        pending += [following for following, _ in node.next_functions]


def _detached(x: Tensor) -> Tensor:
    return nn.Parameter(x.detach()) if isinstance(x, nn.Parameter) else x.detach().requires_grad_()


def _absent(weight: Tensor, path: str) -> Absent:
    absent = make_wrapper(Absent, weight, weight.dtype, weight.device)
    absent.path = path
    with without_torch_function():
        absent.requires_grad_(weight.requires_grad)
    return absent
