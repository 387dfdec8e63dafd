"""Calls, inputs and weights as texts that ranks can compare. The keys say what each text is about."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from surgery._digest import bytes_of, digest
from surgery._tree import ATOMS, Attribute, entries
from surgery.comm.group import Group, Ranks


def call_text(name: str, tensors: Sequence[Tensor], generators: Sequence[torch.Generator]) -> str:
    """The method, its inputs' shapes and dtypes, and the modes. With the model, they decide what is sent."""
    grad = torch.is_grad_enabled()
    parts = [
        f"{_form(tensor)} on {tensor.device.type}" + " requiring grad" * (grad and tensor.requires_grad)
        for tensor in tensors
    ]
    parts += [f"a generator on {generator.device.type}" for generator in generators]
    devices = sorted(filter(torch.amp.is_autocast_available, {tensor.device.type for tensor in tensors}))
    casts = (torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device))
    modes = [f"with autograd {'on' if grad else 'off'}", *(f"autocast to {dtype}" for dtype in casts)]
    return f"{name}({', '.join(parts)}) {', '.join(modes)}"


def weight_forms(model: nn.Module) -> dict[str, str]:
    return {
        f"the parameter {name}": "lazy" if nn.parameter.is_lazy(parameter) else _form(parameter)
        for name, parameter in model.named_parameters()
    }


def weight_values(model: nn.Module, ranks: Ranks) -> dict[str, str]:
    """Parameters and buffers, as far as all of ``ranks`` hold them, and the modules' modes."""
    tensors = chain(model.named_parameters(), model.named_buffers())
    return {f"the values of {name}": _values(tensor, ranks) for name, tensor in tensors} | {
        f"the mode of {path or 'the model'}": "train" if module.training else "eval"
        for path, module in model.named_modules()
    }


def input_values(name: str, args: Any, kwargs: Any, ranks: Ranks) -> dict[str, str]:
    seen: set[int] = set()

    def leaves(path: str, node: Any) -> Iterator[tuple[str, str]]:
        if isinstance(node, (Tensor, *ATOMS)):
            text = _values(node, ranks) if isinstance(node, Tensor) else repr(node)
            yield f"argument {path} of {name}", node.type if isinstance(node, torch.device) else text
        elif id(node) not in seen:
            seen.add(id(node))
            for key, value in entries(node):
                yield from leaves(
                    path + (f".{key.name}" if isinstance(key, Attribute) else f"[{key!r}]"), value
                )

    return dict(chain.from_iterable(leaves(str(key), x) for key, x in [*enumerate(args), *kwargs.items()]))


def _form(tensor: Tensor) -> str:
    shape = "[nested]" if tensor.is_nested else list(tensor.shape)
    return f"{str(tensor.dtype).removeprefix('torch.')}{shape}"


def _values(tensor: Any, ranks: Ranks) -> str:
    while isinstance(group := getattr(tensor, "group", None), Group) and len({*group.ranks} & {*ranks}) == 1:
        tensor = tensor.local  # it is sharded over other ranks, so these all hold the same shard
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    if not is_plain or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return "not at hand"
    return f"{_form(tensor)} with the checksum {digest(bytes_of(tensor)):014x}"
