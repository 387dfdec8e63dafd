"""The torch functions that give a formula from formulas.

Each builder takes the function, its result on meta tensors, and its arguments with a formula for each tensor.
None declines.
"""

from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from surgery.local.formula import Formula, Leaf, Step, Trend, without_repeats
from surgery.sharding.plan import spellings

Builder = Callable[..., Formula | None]

#: For new tensors, and for views.
BUILDERS: dict[Any, Builder] = {}
VIEWS: dict[Any, Builder] = {}
#: In-place functions, each with its other form.
OUT_OF_PLACE: dict[Any, Any] = {}


def _builds(table: dict[Any, Builder], names: str, **options: Any) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        table.update(dict.fromkeys(spellings(names), partial(builder, **options)))
        for name in names.split() if table is BUILDERS else ():
            in_place = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
            if hasattr(Tensor, in_place) and hasattr(Tensor, name):
                OUT_OF_PLACE[getattr(Tensor, in_place)] = getattr(Tensor, name)
        return builder

    return register


@_builds(BUILDERS, "lt le gt ge __lt__ __le__ __gt__ __ge__ less greater less_equal greater_equal")
@_builds(BUILDERS, "add sub mul neg abs rsub __rsub__ __neg__ __abs__ minimum maximum where masked_fill")
@_builds(BUILDERS, "logical_and logical_or logical_not logical_xor clamp")
@_builds(BUILDERS, "eq __eq__", trend=Trend.EQUAL)
@_builds(BUILDERS, "ne __ne__", trend=Trend.UNEQUAL)
def pointwise(
    func: Any, out: Tensor, /, *args: Any, trend: Trend = Trend.ENDS, **kwargs: Any
) -> Formula | None:
    values = [*args, *kwargs.values()]
    formulas = [x for x in values if isinstance(x, Formula)]
    if len(devices := {x.device for x in formulas if x.shape or x.device.type != "cpu"}) != 1:
        return None
    count, names = len(args), list(kwargs)

    def function(*values: Any) -> Tensor:
        result: Tensor = func(*values[:count], **dict(zip(names, values[count:])))
        return result

    # The kernel itself says what it accepts, and which dtype it gives.
    dtype = function(*(_sample(x) if isinstance(x, Formula) else x for x in values)).dtype
    nodes = tuple(x.with_dims(out.ndim).root if isinstance(x, Formula) else x for x in values)
    return Formula(tuple(out.shape), dtype, devices.pop(), Step(function, nodes, trend))


@_builds(BUILDERS, "bitwise_and bitwise_or bitwise_xor bitwise_not __and__ __or__ __xor__ __invert__")
def bitwise(func: Any, out: Tensor, /, *args: Any, **kwargs: Any) -> Formula | None:
    return pointwise(func, out, *args, trend=Trend.ENDS if out.dtype == torch.bool else Trend.ANY, **kwargs)


@_builds(BUILDERS, "remainder floor_divide __mod__ __floordiv__")
def by_a_number(func: Any, out: Tensor, x: Formula, divisor: Any) -> Formula | None:
    is_number = isinstance(divisor, Number) and divisor
    return pointwise(func, out, x, divisor, trend=Trend.ANY) if is_number else None


@_builds(BUILDERS, "tril", compare=torch.le)
@_builds(BUILDERS, "triu", compare=torch.ge)
def triangle(func: Any, out: Tensor, x: Formula, diagonal: int = 0, *, compare: Any) -> Formula:
    rows, columns = (positions(x, dim) for dim in (len(x.shape) - 2, len(x.shape) - 1))
    kept = Step(compare, (columns, Step(torch.add, (rows, diagonal))))
    zero = Leaf(torch.zeros((), dtype=x.dtype, device=x.device))
    return Formula(x.shape, x.dtype, x.device, Step(torch.where, (kept, x.root, zero)))


@_builds(BUILDERS, "clone contiguous")
def copy(func: Any, out: Tensor, x: Formula, **_: Any) -> Formula:
    return x


@_builds(BUILDERS, "zeros_like ones_like full_like empty_like")
def constant_like(func: Any, out: Tensor, x: Formula, /, *args: Any, **kwargs: Any) -> Formula | None:
    if any(isinstance(value, Formula) for value in (*args, *kwargs.values())) or kwargs.get("requires_grad"):
        return None
    element = func(torch.zeros([1] * len(x.shape), dtype=x.dtype, device=x.device), *args, **kwargs)
    return Formula.of(element.expand(x.shape))


@_builds(BUILDERS, "repeat")
def repeat(func: Any, out: Tensor, x: Formula, /, *_: Any, **__: Any) -> Formula:
    x = x.with_dims(out.ndim)
    times = [new // old for new, old in zip(out.shape, x.shape)]
    return x.map(
        lambda leaf: leaf.repeat([n if size > 1 else 1 for n, size in zip(times, leaf.shape)]), out.shape
    )


@_builds(BUILDERS, "repeat_interleave")
def repeat_interleave(
    func: Any, out: Tensor, x: Formula, repeats: Any, dim: Any = None, **_: Any
) -> Formula | None:
    if type(repeats) is not int or dim is None:
        return None
    return x.along(dim % out.ndim, lambda leaf: leaf.repeat_interleave(repeats, dim), out.size(dim))


@_builds(VIEWS, "__getitem__ narrow select unsqueeze squeeze expand broadcast_to")
@_builds(VIEWS, "transpose permute movedim t detach")
def view(func: Any, out: Tensor, x: Formula, /, *args: Any, **kwargs: Any) -> Formula:
    shape = x.shape
    return x.map(lambda leaf: without_repeats(func(leaf.expand(shape), *args, **kwargs)), out.shape)


@_builds(VIEWS, "view reshape flatten unflatten")
def regroup(func: Any, out: Tensor, x: Formula, /, *_: Any, **__: Any) -> Formula | None:
    """Only of the dims before the last two."""
    if out.ndim < 2 or out.shape[-2:] != x.shape[-2:] or out.dtype != x.dtype:
        return None
    old, new = x.shape[:-2], out.shape[:-2]

    def regrouped(leaf: Tensor) -> Tensor:
        return without_repeats(leaf.expand(*old, -1, -1).reshape(*new, *leaf.shape[-2:]))

    return x.map(regrouped, out.shape)


VIEWS.update(dict.fromkeys([Tensor.T.__get__, Tensor.mT.__get__], view))  # type: ignore[attr-defined]


def positions(x: Formula, dim: int) -> Leaf:
    """Each element's index along ``dim``."""
    size, shape = x.shape[dim], [-1 if other == dim else 1 for other in range(len(x.shape))]
    return Leaf(
        torch.arange(size, device=x.device).view(shape), lambda: torch.arange(size, device="cpu").view(shape)
    )


def _sample(x: Formula) -> Tensor:
    return torch.ones([1] * len(x.shape), dtype=x.dtype, device="cpu")
