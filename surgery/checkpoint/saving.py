"""Writing one ordinary safetensors file from weights that no rank holds all of."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from surgery._files import PathLike, replacing
from surgery.checkpoint.state import gather_digests, listed, ranks_sharing, state_of
from surgery.comm.dtensor import is_dtensor
from surgery.comm.failure import failing_together
from surgery.comm.group import Group
from surgery.sharding.tensor import full_tensor

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def save_checkpoint(model: nn.Module, path: PathLike) -> None:
    """Write the ``state_dict`` of ``model`` to one safetensors file, which the untouched model loads.

    Every rank calls this, and each path is written by the first rank that names it. Split weights are
    gathered one at a time. The file appears when it is complete, so a failure leaves an earlier one intact.
    """
    world = Group.world()
    with failing_together(world):
        # The widest dtypes come first, so that each tensor is aligned.
        state = dict(sorted(state_of(model).items(), key=lambda item: -item[1].element_size()))
        header, target = _header(state), Path(path).expanduser().absolute()
    targets = gather_digests(target, world)
    same_file = [rank for rank, named in enumerate(targets) if named == targets[world.rank]]
    _check_same_model(state, ranks_sharing(model).union(same_file), world)

    tensors = _gathered(state.values())
    with failing_together(world):
        try:
            if world.rank == same_file[0]:
                _write(target, header, tensors)
        finally:
            for _ in tensors:  # even after a failed write, the other ranks need this one in each gather
                pass


def _check_same_model(state: Mapping[str, Tensor], ranks: set[int], world: Group) -> None:
    outline = [(name, tuple(tensor.shape), tensor.dtype) for name, tensor in state.items()]
    digests, first = gather_digests(outline, world), min(ranks)
    with failing_together(world):
        if others := [rank for rank in sorted(ranks) if digests[rank] != digests[first]]:
            raise ValueError(
                f"the keys, shapes or dtypes of the model on ranks {others} differ from those on rank {first}"
            )


def _header(state: Mapping[str, Tensor]) -> bytes:
    """The start of a safetensors file. That library's own writer would need all tensors at once."""
    if sys.byteorder != "little":
        raise RuntimeError("save_checkpoint needs a little-endian machine")
    if empty := [name for name, tensor in state.items() if tensor.is_meta]:
        raise ValueError(f"these tensors are on meta, and have no values to save: {listed(empty)}")
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in state.items():
        if tensor.dtype not in _DTYPES or tensor.layout is not torch.strided:
            raise TypeError(f"safetensors can't hold {name}, a {tensor.layout} tensor of {tensor.dtype}")
        start, offset = offset, offset + tensor.numel() * tensor.element_size()
        entries[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [start, offset],
        }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _gathered(weights: Iterable[Tensor]) -> Iterator[Tensor]:
    for weight in weights:
        detached = weight.detach()
        yield detached.full_tensor() if is_dtensor(weight) else full_tensor(detached)  # type: ignore[attr-defined]


def _write(path: Path, header: bytes, tensors: Iterator[Tensor]) -> None:
    with replacing(path) as file:
        file.write(header)
        for tensor in tensors:
            if data := bytearray(tensor.numel() * tensor.element_size()):
                torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
                file.write(data)
