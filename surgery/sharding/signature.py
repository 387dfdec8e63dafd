"""The part of a call that its plan depends on, and the cache of plans."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from numbers import Number
from types import EllipsisType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surgery._meta import Geometry
from surgery._stack import is_running
from surgery._torch import base_of
from surgery._tree import operands as operands_of
from surgery.comm.group import Role
from surgery.sharding.context import Context
from surgery.sharding.execution import Runner
from surgery.sharding.masks.tensor import LazyMask
from surgery.sharding.plan import Call, Operand, Scalar, Sharded, substituted, with_rules
from surgery.sharding.subclass import DistributedTensor, PartialTensor, ShardedTensor

T = TypeVar("T")

#: For each context. When there are more, the oldest go.
MOST_PLANS = 1 << 14

_ATOMS = frozenset(
    {
        int,
        str,
        type(None),
        EllipsisType,
        torch.Size,
        torch.dtype,
        torch.device,
        torch.memory_format,
        torch.layout,
    }
)
_PLAIN = frozenset({Tensor, nn.Parameter})

_observers: list[Callable[[Any, Any], None]] = []


def describe(
    args: Sequence[Any], kwargs: dict[str, Any] | None, key: list[Any], operands: list[Any], any_float: bool
) -> Context | None:
    """Add the signature of some arguments to ``key``, and their tensors to ``operands``.

    With ``any_float``, floats count as operands too, and their values are left out. An argument of an unknown
    kind makes the key unhashable. It returns the context of a distributed tensor among them.
    """
    context = None
    if kwargs:
        key += kwargs
        args = (*args, *kwargs.values())
    for value in args:
        kind = type(value)
        if kind is ShardedTensor:
            spec = value.spec
            if spec.lazy is not None and not value.is_lazy:
                spec = spec.written_out
            key.append(spec)
            operands.append(value)
            context = spec.context
        elif kind in _ATOMS:
            key.append(value)
        elif kind in _PLAIN:
            if value.is_sparse:  # the other layouts have no strides either, and say so themselves
                raise RuntimeError("a sparse tensor has no strides")
            key += value.shape, value.stride(), value.dtype, value.device
            operands.append(value)
        elif kind is float and any_float:
            key.append(float)
            operands.append(value)
        elif kind is tuple or kind is list:
            key += kind, len(value)
            context = describe(value, None, key, operands, any_float) or context
        elif kind is slice and _ATOMS.issuperset(map(type, ends := (value.start, value.stop, value.step))):
            key += slice, ends
        elif kind is PartialTensor:
            key.append(value.spec)
            operands.append(value)
            context = value.spec.context
        elif kind is bool or kind is float:  # 1, 1.0 and True are equal, and so are 0.0 and -0.0
            key += kind, repr(value)
        elif isinstance(value, Tensor):
            key += kind, value.shape, value.stride(), value.dtype, value.device
            operands.append(value)
            if isinstance(value, DistributedTensor):
                key.append(value.spec)
                context = value.context
        else:
            key += kind, value if isinstance(value, Number) else []
    return context


def cached(context: Context, key: tuple[Any, ...], make: Callable[..., T], *args: Any) -> T:
    """The runner, or other outcome of planning, for ``key``. It is ``make(*args)``."""
    plans = context.plans
    try:
        runner: T | None = plans.get(key)
    except TypeError:
        return make(*args)
    if runner is None:
        if len(plans) >= MOST_PLANS:
            del plans[next(iter(plans))]
        runner = plans[key] = make(*args)
    elif _observers:
        _observers[-1](runner, make(*args))
    return runner


@contextmanager
def replanning(observe: Callable[[Runner, Runner], None]) -> Iterator[None]:
    """Inside, each operation is planned again, and ``observe`` gets the cached runner and the fresh one."""
    _observers.append(observe)
    try:
        yield
    finally:
        _observers.pop()


def symbolic(
    func: Any, args: Any, kwargs: dict[str, Any], any_float: bool, differentiable: bool
) -> Call | None:
    """A call with an ``Operand`` for each tensor, or None if none of them is sharded."""
    operands: list[Any] = []
    indices = count()

    def operand(value: Any) -> Any:
        if isinstance(value, Tensor):
            operands.append(_operand(next(indices), value, differentiable and value.requires_grad))
        elif type(value) is float:
            operands.append(Scalar(value))
            operands[-1].index = next(indices)
        else:
            return value
        return operands[-1]

    args, kwargs = substituted((args, kwargs), operand, (Tensor, float) if any_float else Tensor)
    sharded = [x for x in operands if isinstance(x, Sharded)]
    leader = max(sharded, key=lambda x: precedence(x.spec), default=None)
    return None if leader is None else Call(func, args, kwargs, operands, leader)


def note_plain_operands(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Tell the report of those that are no weights. This is done once, as the call is planned."""
    if (call := symbolic(func, args, kwargs, False, False)) is None:
        return
    group = call.leader.group
    if group.size == 1 or group.takes_turns or call.context.replicated is None or is_running(with_rules):
        return
    kind = "a table" if group.role is Role.POSITIONS else "an activation"
    for x, tensor in zip(call.tensors, operands_of(args, kwargs)):
        if type(tensor) is Tensor and not isinstance(base_of(tensor), nn.Parameter):
            is_mask = call.func is F.scaled_dot_product_attention and x.index == 3
            shape = [size if step else 1 for size, step in zip(x.shape, x.geometry.stride)]
            call.context.note_whole("the attention mask" if is_mask else kind, shape, x.dtype)


def precedence(spec: Any) -> tuple[int, bool, bool]:
    """A call runs in the context of its first operand of the outermost level whose gathers count."""
    return spec.placement.group.level, spec.context.gathers is not None, not spec.context.is_provisional


def _operand(index: int, tensor: Tensor, tracked: bool) -> Operand:
    if type(tensor) is ShardedTensor:
        spec = tensor.spec if tensor.is_lazy else tensor.spec.written_out
        return Sharded(index, spec.geometry, spec.device, tracked, spec)
    geometry = Geometry.of(tensor)._replace(offset=0)
    return Operand(
        index,
        geometry,
        tensor.device,
        tracked,
        tensor.spec if isinstance(tensor, DistributedTensor) else None,
        is_formula=isinstance(tensor, LazyMask),
    )
