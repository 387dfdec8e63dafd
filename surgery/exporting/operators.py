"""What the recorder has to know of torch's operators and functions beyond their schemas."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from surgery._meta import infer
from surgery._torch import OpOverload, is_composite, named_arguments, written_tensors
from surgery._torch.exporting import FUNCTIONAL_COLLECTIVES, has_results
from surgery._tree import operands

aten = torch.ops.aten

_VALUE_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These read the memory of one argument, and call no operator on it.
_READ_DIRECTLY = {
    aten.tensor_split.tensor_indices_or_sections: "tensor_indices_or_sections",
    aten._pack_padded_sequence.default: "lengths",
}
_FILLS = ("empty", "zeros", "ones", "full")
_SHAPED_ONLY = {*(f"new_{x}" for x in _FILLS), *(f"{x}_like" for x in _FILLS), "new_empty_strided"}
_TRAINING_FLAGS = ("training", "use_input_stats")

_CONVERSIONS = ("tolist", "numpy", "item", "__array__", "__bool__", "__int__", "__float__", "__index__")
_ADDRESSES = ("data_ptr", "const_data_ptr", "__dlpack__")
_DIRECT_READS = {getattr(Tensor, name) for name in (*_CONVERSIONS, *_ADDRESSES) if hasattr(Tensor, name)}
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}

#: These may copy their first operand to another device.
TRANSFERS = {aten.to, aten._to_copy, aten.type_as}
#: These take a list of index tensors as their second argument.
INDEXED = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default}


def is_collective(op: OpOverload) -> bool:
    return bool(op.namespace == FUNCTIONAL_COLLECTIVES)


def sources(op: OpOverload, tensors: list[Tensor]) -> list[Tensor]:
    """The operands whose values go into the result, and not just their shape, dtype or device."""
    if op.namespace == "aten" and op.overloadpacket.__name__ in _SHAPED_ONLY:
        return []
    return tensors[:1] if op.overloadpacket in TRANSFERS else tensors


def may_draw(op: OpOverload) -> bool:
    return op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags


def needs_values(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether its result is a number, or has a shape that the operands' shapes don't tell.

    For a composite operator it may also be that one of its steps has no meta kernel.
    """
    return op in _READ_DIRECTLY or (_may_need_values(op) and infer(op, args, kwargs) is None)


@cache
def _may_need_values(op: OpOverload) -> bool:
    if op.namespace == "aten":
        return is_composite(op) or not _VALUE_TAGS.isdisjoint(op.tags)
    return has_results(op) and not is_collective(op)


def can_be_opened(op: OpOverload) -> bool:
    """Whether its steps show whose values it needs."""
    return is_composite(op) and op not in _READ_DIRECTLY


def deciding_operands(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """For an operator that needs values: whose."""
    if op in _READ_DIRECTLY:
        return [named_arguments(op, args, kwargs)[_READ_DIRECTLY[op]]]
    return list(filter(is_mask, args[1]) if op is aten.index.Tensor else operands(args, kwargs))


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def writes(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values a call changes. A norm's schema leaves out its running statistics."""
    if torch.Tag.inplace_view in op.tags:
        return []
    written = written_tensors(op, args, kwargs)
    named = named_arguments(op, args, kwargs) if "_norm" in op.name() else {}
    if (
        "running_mean" in named
        and "no_training" not in op.name()
        and all(named.get(x, True) for x in _TRAINING_FLAGS)
    ):
        written += operands((named["running_mean"], named["running_var"]), {})
    return written


def out_of_place(op: OpOverload) -> OpOverload | None:
    """The view that an operator such as ``squeeze_`` turns its operand into."""
    if op is aten.transpose_.default:
        return aten.transpose.int
    name, _, overload = op.__name__.partition(".")
    twin = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    return twin if isinstance(twin, OpOverload) and twin.is_view else None


def span_of_slice(
    args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor
) -> tuple[int, int, int] | None:
    """The arguments with which ``narrow`` gives the same, if it can. That is quicker to call."""
    named = named_arguments(aten.slice.Tensor, args, kwargs)
    dim, size = named["dim"], args[0].size(named["dim"])
    start = slice(named["start"], None).indices(size)[0]
    return (dim, start, result.size(dim)) if named["step"] == 1 else None


def read_by_function(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors whose values a torch function takes in a way that a dispatch mode may not see."""
    if func in _DIRECT_READS:
        yield args[0]
    elif func in _FROM_LISTS:
        yield from _in_lists((*args, *kwargs.values()))
    elif func in _INDEXING and isinstance(args[1], tuple):
        yield from _in_lists(args[1])


def takes_address(func: Any) -> bool:
    return func.__name__ in _ADDRESSES


def _in_lists(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from (item for item in value if isinstance(item, Tensor))
            yield from _in_lists(value)
