"""A call's arguments from shapes, files and values."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from surgery.analysis.planning.memory import is_small
from surgery.cli import syntax
from surgery.demo import InputError

# Small enough to be a token of any vocabulary, or a timestep.
_INTEGERS_BELOW = 100


def read_inputs(
    items: Sequence[str], dtype: torch.dtype, *, for_planning: bool = False
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments. Floating-point tensors are in ``dtype`` unless they name theirs.

    ``for_planning``, those whose values a plan would not keep are on the meta device.
    """
    generator = torch.Generator().manual_seed(0)
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for item in items:
        name, equals, text = (part.strip() for part in item.partition("="))
        if not (equals and name.isidentifier()):
            name, text = "", item.strip()
        if text.lower().endswith(".safetensors"):
            values = _from_file(Path(text).expanduser(), name, dtype, for_planning)
        else:
            values = {name: _from_text(text, dtype, generator, for_planning)}
        for key, value in values.items():
            if key in kwargs:
                raise InputError(f"the input {key!r} is given twice")
            if key:
                kwargs[key] = value
            else:
                args.append(value)
    return tuple(args), kwargs


def _from_text(text: str, dtype: torch.dtype, generator: torch.Generator, for_planning: bool) -> Any:
    if not isinstance(value := syntax.value(text), (str, list)):
        return value
    sizes, colon, kind = text.partition(":")
    if (shape := syntax.shape(sizes)) is None or 0 in shape:
        raise InputError(
            f"can't read the input {text!r}: expected a shape such as 1x16x2x8x8 or 1x32:int64, "
            "a .safetensors file, a number, true, false or none"
        )
    dtype = syntax.dtype(kind) if colon else dtype
    try:
        if for_planning and not is_small(fake := torch.empty(shape, dtype=dtype, device="meta")):
            return fake
        if dtype == torch.bool:
            return torch.ones(shape, dtype=dtype)
        if dtype.is_floating_point or dtype.is_complex:
            return torch.randn(shape, generator=generator).to(dtype)
        return torch.randint(_INTEGERS_BELOW, shape, generator=generator).to(dtype)
    except RuntimeError as error:
        raise InputError(f"can't make the input {text!r}: {error}") from error


def _from_file(path: Path, name: str, dtype: torch.dtype, for_planning: bool) -> dict[str, Tensor]:
    """A file's only tensor is one argument. Several are keyword arguments, unless ``name`` picks one."""
    try:
        saved = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"can't read {str(path)!r} as a safetensors file: {error}") from error
    if for_planning:  # the file is only mapped so far
        saved = {key: x if is_small(x) else x.to("meta") for key, x in saved.items()}
    tensors = {key: x.to(dtype) if x.is_floating_point() else x for key, x in saved.items()}
    if len(tensors) == 1:
        return {name: next(iter(tensors.values()))}
    if not tensors or (name and name not in tensors):
        raise InputError(f"{path} has no tensor for {name or 'the input'}; it holds {sorted(tensors)}")
    return {name: tensors[name]} if name else tensors
