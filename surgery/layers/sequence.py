"""Where a sequence gets sharded."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surgery._torch import without_torch_function
from surgery._torch.compiler import compiling_the_method, only_inlined
from surgery.comm.group import Group, Role
from surgery.sharding.context import Context
from surgery.sharding.entry import shard_evenly
from surgery.sharding.region import Boundary, active_group, open_regions
from surgery.sharding.stand_ins import call_with_stand_ins
from surgery.sharding.subclass import Proxy, ShardedTensor, layouts_of
from surgery.sharding.tensor import full_tensor

#: The region's name. Its group spans the mesh axes ``ring`` and ``ulysses``.
AXIS = "sequence"


@dataclass(frozen=True)
class ShardSequence:
    """A method wrapper that shards the method's hidden states along ``dim``, unless they are already.

    They are the first floating-point argument with two dims or more, in the order of ``parameters``.
    """

    dim: int
    context: Context
    boundary: Boundary
    parameters: tuple[str, ...]

    def _traced(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        from surgery.layers.in_graph import shard_evenly_in_graph

        if AXIS not in open_regions():
            return NotImplemented
        ranks = open_regions()[AXIS].group.ranks
        x = self._hidden_states(args, kwargs) if len(ranks) > 1 else None
        if x is None or not x.numel() or x.size(self.dim) == 1:
            return method(*args, **kwargs)
        stand_in = shard_evenly_in_graph(x, AXIS, self.dim % x.ndim, id(self.context), ranks)
        return call_with_stand_ins(method, args, kwargs, [(x, stand_in)], self.boundary.owner)

    @compiling_the_method(_traced)
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if AXIS not in open_regions():
            return self.boundary(partial(self, method), *args, **kwargs)
        group = open_regions()[AXIS].group
        first = args[0] if args else kwargs.get(self.parameters[0]) if self.parameters else None
        if self._is_in_place(first, group):  # as for all blocks but the first
            self.context.entries.note()
            return method(*args, **kwargs)
        with without_torch_function():  # it only asks for shapes
            x = self._hidden_states(args, kwargs) if group.size > 1 else None
            dim = 0 if x is None else self.dim % x.ndim
            self.context.entries.note(_obstacle(x, dim, args, kwargs) if group.size > 1 else None)
        if x is None or (stand_in := shard_evenly(x, group, dim, self.context)) is x:
            return method(*args, **kwargs)
        return call_with_stand_ins(method, args, kwargs, [(x, stand_in)], self.boundary.owner)

    def _is_in_place(self, x: Any, group: Group) -> bool:
        if type(x) is not ShardedTensor or (spec := x.spec).context is not self.context:
            return False
        ndim, is_float = len(spec.geometry.shape), spec.geometry.dtype.is_floating_point
        return spec.layout.group is group and is_float and ndim > 1 and -ndim <= self.dim < ndim

    def _hidden_states(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """None if there are none that can be sharded."""
        for x in [*args, *(kwargs.get(name) for name in self.parameters), *kwargs.values()]:
            if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1:
                if isinstance(x, Proxy) or x.is_nested:
                    return None
                if not -x.ndim <= self.dim < x.ndim:
                    shape = tuple(x.shape)
                    raise self.context.error(
                        f"the sequence dim is {self.dim}, but the input has shape {shape}"
                    )
                return x
        return None


def _obstacle(x: Tensor | None, dim: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Why the hidden states ``x`` stay whole, if they do. A proxy's work is done elsewhere."""
    if x is not None:
        is_sharded = x.size(dim) > 1 or any(layout.group.role is Role.POSITIONS for layout in layouts_of(x))
        return None if is_sharded else "the sequence has one token; if its dim is another, give that as dim="
    if any(isinstance(value, Proxy) for value in (*args, *kwargs.values())):
        return None
    return (
        "no argument of the blocks is a dense floating-point tensor; name a module that takes one as entry="
    )


def parameter_names(method: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)


@only_inlined
def without_nesting(method: Callable[..., Any], src: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Wraps an encoder layer, which the encoder's fast path feeds nested tensors that can't be sharded."""
    if not src.is_nested or (group := active_group(AXIS)) is None or group.size == 1:
        return method(src, *args, **kwargs)
    lengths, padded = [len(row) for row in src.unbind()], src.to_padded_tensor(0.0)
    padding = padded.new_ones(padded.shape[:2], dtype=torch.bool)
    for row, length in zip(padding, lengths):  # a tensor of the lengths would be a blocking copy
        row[:length].zero_()
    out = full_tensor(method(padded, src_key_padding_mask=padding))
    return torch.nested.as_nested_tensor([row[:length] for row, length in zip(out, lengths)])
