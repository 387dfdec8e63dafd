"""The random number generators that a call may use: torch's, Python's and NumPy's."""

import pickle
import random
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from surgery._classes import per_class
from surgery._device import default_generators
from surgery._digest import bytes_of, digest
from surgery._tree import find


class RNG:
    """Python's and NumPy's global generators and ``generators``, with the states that they have now."""

    def __init__(self, generators: Iterable[Any] = ()) -> None:
        self.sources: list[Any] = [*filter(None, (random, sys.modules.get("numpy.random"))), *generators]
        self.states = list(map(state_of, self.sources))

    def digest(self) -> int:
        return digest(b"".join(self.states))

    def changes(self) -> list[tuple[Any, bytes]]:
        """The sources that have been used since, and their states."""
        pairs = zip(self.sources, map(state_of, self.sources), self.states)
        return [(source, now) for source, now, before in pairs if now != before]

    def restore(self) -> None:
        for source, state in zip(self.sources, self.states):
            set_state(source, state)


@per_class
def is_generator(cls: type) -> bool:
    """Whether ``RNG`` takes instances of ``cls``."""
    if cls.__module__.startswith("numpy.random"):
        return cls.__name__ in ("Generator", "RandomState")
    return issubclass(cls, (torch.Generator, random.Random)) and not issubclass(cls, random.SystemRandom)


def state_of(source: Any) -> bytes:
    """Equal for equal states, in any process."""
    if isinstance(source, torch.Generator):
        return bytes(bytes_of(source.get_state()))
    if hasattr(source, "getstate"):
        return pickle.dumps(source.getstate())
    return pickle.dumps(
        source.get_state(legacy=False) if hasattr(source, "get_state") else source.bit_generator.state
    )


def set_state(source: Any, state: bytes) -> None:
    if isinstance(source, torch.Generator):
        source.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif hasattr(source, "setstate"):
        source.setstate(pickle.loads(state))
    elif hasattr(source, "set_state"):
        source.set_state(pickle.loads(state))
    else:
        source.bit_generator.state = pickle.loads(state)


def generators_of(inputs: Any) -> list[torch.Generator]:
    """The default generators of the host and of the devices of ``inputs``, then those among ``inputs``."""
    defaults = default_generators(tensor.device for tensor in find(Tensor, inputs))
    return [*defaults, *find(torch.Generator, inputs)]
