"""Questions about all of a model's modules or tensors, for code that has to ask them in every call.

Their loops are ``map`` and ``itertools``, which run no Python for each item.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress, filterfalse, repeat
from operator import attrgetter, contains, is_, is_not, itemgetter, methodcaller, not_
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class Slots(NamedTuple):
    """Where modules keep tensors: ``tables[i][names[i]]`` is ``tensors[i]``."""

    tables: list[dict[str, Any]]
    names: list[str]
    tensors: list[Any]

    def where(self, flags: Iterable[Any]) -> "Slots":
        flags = list(flags)
        return Slots(*(list(compress(column, flags)) for column in self))  # type: ignore[arg-type]


def for_each(function: Callable[..., Any], *arguments: Iterable[Any]) -> None:
    list(map(function, *arguments))


def distinct(items: Sequence[T]) -> dict[int, T]:
    """By id, in order."""
    return dict(zip(map(id, items), items))


def modules_in(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """The roots and the modules inside them, breadth first."""
    found: dict[int, Any] = {id(None): None}
    level = list(roots)
    while level:
        by_id = distinct(level)
        new = list(map(by_id.__getitem__, filterfalse(found.__contains__, by_id)))
        found |= by_id
        tables = filter(None, map(attrgetter("_modules"), new))
        level = list(map(itemgetter(1), chain.from_iterable(map(methodcaller("items"), tables))))
    return list(found.values())[1:]


def slots_of(modules: Sequence[nn.Module], parameters: bool = True) -> Slots:
    """Those of the modules' own buffers, and by default of their parameters."""
    kinds = ("_parameters", "_buffers") if parameters else ("_buffers",)
    tables = list(filter(None, chain.from_iterable(map(attrgetter(kind), modules) for kind in kinds)))
    slots = Slots(
        list(chain.from_iterable(map(repeat, tables, map(len, tables)))),
        list(chain.from_iterable(map(methodcaller("keys"), tables))),
        list(chain.from_iterable(map(methodcaller("values"), tables))),
    )
    return slots.where(map(is_not, slots.tensors, repeat(None)))


def parameters_of(modules: Sequence[nn.Module]) -> list[Tensor]:
    """The modules' own."""
    values = list(
        chain.from_iterable(
            map(methodcaller("values"), filter(None, map(attrgetter("_parameters"), modules)))
        )
    )
    return list(compress(values, map(is_not, values, repeat(None))))


def with_forward_hooks(modules: Sequence[nn.Module]) -> list[nn.Module]:
    return list(compress(modules, map(attrgetter("_forward_hooks"), modules)))


def hook_tables(modules: Sequence[nn.Module]) -> list[dict[int, Any]]:
    """For each module, the live tables of its hooks before and after ``forward``."""
    return list(chain.from_iterable(map(attrgetter("_forward_pre_hooks", "_forward_hooks"), modules)))


def running_statistics(modules: Sequence[nn.Module]) -> list[Tensor]:
    """Those of the norms in training mode."""
    tables = list(map(attrgetter("_buffers"), filter(attrgetter("training"), modules)))
    norms = compress(tables, map(contains, tables, repeat("running_mean")))
    return [buffer for table in norms for buffer in table.values() if buffer is not None]


def write_counts(tensors: Sequence[Tensor]) -> list[int]:
    """How often each has been modified in place. None may be an inference tensor."""
    return list(map(attrgetter("_version"), tensors))


def detached_leaves(tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    """By the id of each tensor, a new one on the same memory that collects a gradient of its own."""
    is_plain = list(map(is_, map(type, tensors), repeat(nn.Parameter)))
    plain, others = list(compress(tensors, is_plain)), compress(tensors, map(not_, is_plain))
    leaves = map(Tensor._make_subclass, repeat(nn.Parameter), map(Tensor.detach, plain), repeat(True))
    return dict(zip(map(id, plain), leaves)) | {
        id(x): nn.Parameter(x.detach()) if isinstance(x, nn.Parameter) else x.detach().requires_grad_()
        for x in others
    }


def apply_to_many(function: type[torch.autograd.Function], *args: Any) -> Any:
    """``function.apply``, without its look at each argument for the sake of ``torch.func``."""
    if torch._C._are_functorch_transforms_active():
        return function.apply(*args)
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]
