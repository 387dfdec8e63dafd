"""One form for every spelling of a call, and what can be told of a node's effect on memory."""

import inspect
import operator
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.operator_schemas import get_signature_for_torch_op

from surgery.rewrite.graphs import operation

_NAMES = {
    "self": "input",
    "tensor": "input",
    "train": "training",
    "axis": "dim",
    "keepdims": "keepdim",
    "split_size_or_sections": "split_size",
}
_WITHOUT_EFFECT = ("inplace", "_stacklevel")
#: Methods that take a list as separate arguments too.
_VARIADIC = ("view", "reshape", "permute", "expand", "repeat", "tile", "flip")
#: Arguments for which ``2`` is short for ``(2, 2)``.
_PER_DIM = ("dim", "dims", "kernel_size", "stride", "padding", "dilation", "output_padding")
_ALLOCATING = ("conv1d", "conv2d", "conv3d", "linear", "matmul", "bmm", "mm", "cat", "stack", "softmax")


class Spelling(NamedTuple):
    """A call with its arguments by name. An operation has the same ``name`` in place and out of place."""

    name: Any
    given: dict[Any, Any]
    defaults: dict[Any, Any]

    def variants(self) -> Iterator["Spelling"]:
        """Itself, and the same with its operands swapped if that changes nothing."""
        yield self
        if self.name in ("add", "mul") and self.given.keys() == {"input", "other"}:
            yield self._replace(given={"input": self.given["other"], "other": self.given["input"]})


def spelling(node: fx.Node) -> Spelling:
    """For a call of a function or a method. Without a known signature, positions stand for names."""
    args = node.args
    kwargs = {_NAMES.get(key, key): x for key, x in node.kwargs.items() if key not in _WITHOUT_EFFECT}
    if (name := operation(node)) is not None:
        name = name.removesuffix("_")
    if node.op == "call_method" and name in _VARIADIC and args[1:] and not isinstance(args[1], (list, tuple)):
        args = args[0], args[1:]
    if node.op == "call_method" and name == "where" and len(args) > 1:
        args = args[1], args[0], *args[2:]
    signatures = *_own_signature(node.target), *_aten_signatures(name)
    for is_exact, signature in product((True, False), signatures):  # a number may stand for a tensor
        with suppress(TypeError):
            given = signature.bind(*args, **kwargs).arguments
            parameters = {k: p for k, p in signature.parameters.items() if k not in _WITHOUT_EFFECT}
            if not is_exact or all(
                _suits(given[key], p.annotation) for key, p in parameters.items() if key in given
            ):
                return Spelling(
                    name or node.target,
                    {key: _short(key, x) for key, x in given.items() if key in parameters},
                    {k: _short(k, p.default) for k, p in parameters.items() if p.default is not p.empty},
                )
    return Spelling(name or node.target, dict[Any, Any](enumerate(args)) | kwargs, {})


def _own_signature(target: Any) -> list[inspect.Signature]:
    if not inspect.isfunction(target) or target.__code__.co_flags & inspect.CO_VARARGS:
        return []
    parameters = inspect.signature(target).parameters.values()
    return _renamed(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


@cache
def _aten_signatures(name: str | None) -> list[inspect.Signature]:
    packet: Any = getattr(torch.ops.aten, name or "", None)
    signatures = get_signature_for_torch_op(packet) if hasattr(packet, "overloads") else None
    on_tensors = (signature for signature in signatures or () if "Tensor" in str(signature))
    return [new for signature in on_tensors for new in _renamed(signature)]


def _renamed(signature: inspect.Signature) -> list[inspect.Signature]:
    with suppress(ValueError):  # two would have the same name
        parameters = [p.replace(name=_NAMES.get(p.name, p.name)) for p in signature.parameters.values()]
        return [inspect.Signature(parameters)]
    return []


def _suits(value: Any, annotation: Any) -> bool:
    """Enough to tell overloads apart, as those of ``x.std(1)`` and ``x.std(True)``."""
    if isinstance(value, fx.Node):
        return True
    return isinstance(value, bool) if annotation is bool else annotation is not Tensor


def _short(name: str, value: Any) -> Any:
    is_repeated = name in _PER_DIM and isinstance(value, (list, tuple)) and len(set(value)) == 1
    return value[0] if is_repeated else value


def writes(node: fx.Node) -> bool:
    return (operation(node) or "").endswith("_") or node.kwargs.get("out") is not None


def allocates(node: fx.Node) -> bool:
    """Whether its result is known to share no memory with its arguments."""
    if (name := operation(node)) is None or writes(node):
        return False
    if name in _ALLOCATING or name.startswith("conv_transpose") or name.endswith("_norm"):
        return True
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []
    return name != "positive" and any(torch.Tag.pointwise in overload.tags for overload in overloads)


def is_size(node: fx.Node) -> bool:
    """Whether it is a tensor's shape, or is computed from shapes alone."""
    if node.target is getattr:
        return node.args[1] in ("shape", "ndim")
    if operation(node) in ("size", "dim", "numel"):
        return True
    is_python = getattr(node.target, "__module__", None) in (operator.add.__module__, "math")
    return is_python and all(map(is_size, node.all_input_nodes))
