"""The random number generators that a call may use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from surgery._device import default_generators
from surgery._digest import bytes_of, digest
from surgery._tree import find


def generators_of(inputs: Any) -> list[torch.Generator]:
    """The default generators of the host and of the devices of ``inputs``, then those among ``inputs``."""
    defaults = default_generators(tensor.device for tensor in find(Tensor, inputs))
    return [*defaults, *find(torch.Generator, inputs)]


def rng_digest(generators: Sequence[torch.Generator]) -> int:
    """A checksum of the generators' states."""
    return digest(b"".join(bytes_of(generator.get_state()) for generator in generators))
