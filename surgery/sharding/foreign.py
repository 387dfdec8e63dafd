"""Other libraries' tensor subclasses, such as quantised weights and images with metadata.

Such a class sees each operation first, as on one device, and takes a distributed operand for a plain one.
What it then calls meets the rules. So it computes on whole tensors, and is right whatever it does with them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from surgery._classes import per_class
from surgery._torch import with_torch_function, without_any_torch_function
from surgery._torch.subclasses import (
    is_foreign,
    is_foreign_wrapper,
    set_attributes,
    slot_values,
    subclasses_see_functions,
)
from surgery._tree import map_operands, map_result, operands, replace
from surgery.comm.group import Group, Role
from surgery.sharding.subclass import DistributedTensor, ForeignView, layouts_of
from surgery.sharding.tensor import full_tensor

_WRITING_OPERATORS = frozenset(
    {"__setitem__", "__iand__", "__ior__", "__ixor__", "__ipow__", "__imod__", "__ifloordiv__", "__idiv__"}
)
# These are about the very tensors that they are given, so a view won't do.
_ABOUT_THE_OBJECT = frozenset(
    {"__get__", "__set__", "__delete__", "__hash__", "backward", "grad", "retain_grad", "register_hook"}
    | {"register_post_accumulate_grad_hook"}
)
_NEED_NO_VALUES = _ABOUT_THE_OBJECT | {
    *("size", "dim", "numel", "stride", "element_size", "is_floating_point", "is_complex", "is_contiguous"),
    *("__len__", "storage_offset", "is_inference", "_has_compatible_shallow_copy_type"),
}
_MOVES = frozenset({"to", "cpu", "cuda", "npu"})


@per_class
def has_foreign_class(kind: type) -> bool:
    """Whether it is another library's class, or that of a distributed tensor that has taken one on."""
    return is_foreign(kind) or issubclass(kind, ForeignView)


def class_of(tensor: Tensor) -> Any:
    """The class that it has on one device, if that is another library's."""
    return tensor.foreign_class if isinstance(tensor, ForeignView) else type(tensor)


def without_class(tensor: Tensor) -> Tensor:
    """A plain or distributed view of a foreign tensor. A wrapper has none, and stays as it is."""
    if isinstance(tensor, ForeignView):
        return tensor.as_subclass(Tensor)
    is_bare = not is_foreign(type(tensor)) or is_foreign_wrapper(type(tensor))
    return tensor if is_bare else Tensor.as_subclass(tensor, Tensor)


def keeping_class(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Move the values of a foreign tensor with ``function``. The result has its class and its attributes."""
    return (
        tensor if (moved := function(bare := without_class(tensor))) is bare else with_class_of(tensor, moved)
    )


def with_class_of(tensor: Tensor, values: Tensor) -> Tensor:
    """A view of ``values`` with the class and the attributes of ``tensor``, if it is another library's."""
    if is_foreign(cls := class_of(tensor)):
        values = values.as_subclass(cls)
        set_attributes(values, (vars(tensor), slot_values(tensor, cls)))
    return values


def replace_inside(
    function: Callable[[Tensor], Tensor], tensor: Tensor, kind: type[Tensor] = DistributedTensor
) -> list[Tensor]:
    """Apply ``function`` in place to the tensors of that kind that a foreign one holds, and list those."""
    found, seen = [], {id(tensor)}

    def visit(x: Tensor) -> Tensor:
        if isinstance(x, kind) and not is_foreign(type(x)):
            found.append(x)
            return function(x)
        if is_foreign(type(x)) and id(x) not in seen:
            seen.add(id(x))
            enter(x)
        return x

    def enter(x: Tensor) -> None:
        set_attributes(x, replace(Tensor, visit, (vars(x), slot_values(x, class_of(x)))))

    enter(tensor)
    return found


def groups_beneath(tensor: Tensor) -> list[Group]:
    """Those over which the values of any tensor are sharded, whatever class it has."""
    held = replace_inside(lambda x: x, tensor) if is_foreign(type(tensor)) else [tensor]
    bare = (x.viewed if isinstance(x, ForeignView) else x for x in held)
    return [layout.group for x in bare for layout in layouts_of(x)]


def writes_first_argument(func: Any) -> bool:
    name = getattr(func, "__name__", "").split(".")[0]
    return name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def call_foreign(
    with_rules: Callable[..., Any], func: Any, types: Iterable[Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Hand a call to the foreign classes among ``types``, as torch does: subclasses first, then in order.

    ``with_rules(func, args, kwargs)`` makes the calls that they pass on to torch.
    """
    stored = {id(x): x for x in operands(args, kwargs) if _is_stored_in_shards(x)}
    if stored and args and id(args[0]) in stored and (func.__name__ in _MOVES or writes_first_argument(func)):
        return _call_on_shards(with_rules, func, args, kwargs)
    if stored and func.__name__ not in _NEED_NO_VALUES and not writes_first_argument(func):
        return _call_with_whole(stored, func, args, kwargs)
    classes: list[Any] = []
    for cls in dict.fromkeys(x.foreign_class if issubclass(x, ForeignView) else x for x in types):
        if is_foreign(cls):
            bases = (index for index, other in enumerate(classes) if issubclass(cls, other))
            classes.insert(next(bases, len(classes)), cls)
    with _PassedOn(with_rules):
        results = (cls.__torch_function__(func, tuple(classes), args, kwargs) for cls in classes)
        return next((result for result in results if result is not NotImplemented), NotImplemented)


def _is_stored_in_shards(x: Tensor) -> bool:
    if not isinstance(x, ForeignView) or x.spec.placement.group.role is not Role.WEIGHTS:
        return False
    return issubclass(x.foreign_class, nn.Parameter) and not x.viewed.requires_grad


def _call_on_shards(with_rules: Callable[..., Any], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Moving or overwriting a quantised weight's bytes leaves them in their shards."""
    with without_any_torch_function():
        bare, named = map_operands(without_class, args, kwargs)
    result = with_rules(func, bare, named)
    with without_any_torch_function():
        return args[0] if result is bare[0] else map_result(partial(with_class_of, args[0]), result)


def _call_with_whole(stored: dict[int, Tensor], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A quantised weight's class may build its results in ways that only a plain tensor allows."""
    with without_any_torch_function():
        whole = {key: keeping_class(full_tensor, x) for key, x in stored.items()}
    args, kwargs = map_operands(lambda x: whole.get(id(x), x), args, kwargs)
    return func(*args, **kwargs)


@dataclass
class _PassedOn(TorchFunctionMode):
    """A class passes a call on by turning all subclasses off, ours too. A mode still sees it."""

    with_rules: Callable[..., Any]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = {id(x): x for x in operands(args, kwargs)}
        if subclasses_see_functions() or not any(isinstance(x, DistributedTensor) for x in tensors.values()):
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") in _ABOUT_THE_OBJECT:
            tensors.clear()
        elif args and writes_first_argument(func):  # it may change its shape
            tensors.pop(id(args[0]), None)
        with without_any_torch_function():
            views = {key: without_class(x) for key, x in tensors.items()}
        with with_torch_function():
            result = self.with_rules(func, *map_operands(lambda x: views.get(id(x), x), args, kwargs))
        originals = {id(views[key]): x for key, x in tensors.items()}
        return map_result(lambda x: originals.get(id(x), x), result)
