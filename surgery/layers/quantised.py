"""Fully sharding frozen weights of other libraries' classes, such as quantised ones.

Only the class knows what its bytes mean, and its kernels may read them directly. So they are stored in
shards, and the weight is whole again, still quantised, for the length of its module's ``forward``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surgery._torch import tensor_tables, without_any_torch_function
from surgery._torch.compiler import uncompiled
from surgery._torch.memory import is_sharded_by_torch
from surgery._torch.subclasses import is_foreign, is_foreign_wrapper
from surgery.comm.group import Group
from surgery.sharding.context import Context
from surgery.sharding.foreign import groups_beneath, keeping_class, replace_inside
from surgery.sharding.fully_sharded import in_step
from surgery.sharding.layout import Layout
from surgery.sharding.subclass import ForeignView, ShardedTensor
from surgery.sharding.tensor import distribute, full_tensor


def is_quantised(weight: Tensor) -> bool:
    """Whether it is a frozen weight of another library's class, whose values this rank has whole."""
    if not is_foreign(type(weight)) or nn.parameter.is_lazy(weight) or is_sharded_by_torch(weight):
        return False
    return not weight.requires_grad and not weight.is_meta and weight.ndim > 1 and not groups_beneath(weight)


@dataclass(eq=False)
class SplitQuantised:
    """The edit that shards the parameter ``name`` of ``module``. Taking it back is collective."""

    module: nn.Module
    name: str
    group: Group
    context: Context

    def apply(self) -> None:
        parts: list[Tensor] = []

        def shard(x: Tensor) -> Tensor:
            parts.append(self._sharded(x))
            return parts[-1]

        self._change(shard)
        vars(getattr(self.module, self.name))["to_local"] = partial(_stored_bytes, parts)

    def revert(self) -> None:
        self._change(self._gathered)
        vars(getattr(self.module, self.name)).pop("to_local", None)

    @uncompiled
    def while_whole(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A wrapper for the module's ``forward``."""
        stored, shards = getattr(self.module, self.name), {}

        def gather(x: Tensor) -> Tensor:
            shards[id(full := self._gathered(x))] = x
            return full

        self._change(gather)
        try:
            return method(*args, **kwargs)
        finally:
            if is_foreign_wrapper(type(stored)):
                self._change(lambda x: shards.get(id(x), x))
            else:
                tensor_tables(self.module)[0][self.name] = stored
            shards.clear()

    def _sharded(self, x: Tensor) -> Tensor:
        if type(x) is not Tensor or x.layout is not torch.strided or not x.numel() or x.ndim < 2:
            return x
        return distribute(x, Layout.of_weight(self.group, x.shape), self.context)

    def _gathered(self, x: Tensor) -> Tensor:
        return full_tensor(in_step(x)) if isinstance(x, ShardedTensor) and x.group == self.group else x

    def _change(self, function: Callable[[Tensor], Tensor]) -> None:
        weight = getattr(self.module, self.name)
        with torch.inference_mode(False), torch.no_grad(), without_any_torch_function():
            if is_foreign_wrapper(type(weight)):
                replace_inside(function, weight, Tensor)
            elif is_foreign(type(weight)) or isinstance(weight, ForeignView):
                tensor_tables(self.module)[0][self.name] = keeping_class(function, weight)


def _stored_bytes(parts: list[Tensor]) -> Tensor:
    """The weight's ``to_local``, which split weights have: what this rank holds, with its scales."""
    own = (x.to_local() if isinstance(x, ShardedTensor) else x for x in parts)
    return torch.cat([x.flatten().view(torch.uint8) for x in own])
