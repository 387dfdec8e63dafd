"""Short checksums of texts and tensors, which ranks can compare."""

from hashlib import blake2b

import torch
from torch import Tensor

from surgery._torch import without_dispatch_modes


def digest(data: bytes | bytearray) -> int:
    """A 56-bit hash that is the same in every process."""
    return int.from_bytes(blake2b(data, digest_size=7).digest(), "little")


def bytes_of(tensor: Tensor) -> bytearray:
    """The elements of ``tensor`` in row-major order."""
    if data := bytearray(tensor.nbytes):
        with without_dispatch_modes():  # this is no part of the model's work
            torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return data
