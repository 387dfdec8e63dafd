"""The states of all that a call may draw random numbers from."""

import pickle
import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from surgery._digest import bytes_of

#: Pickled states by the name of their source.
States = dict[str, bytes]


class RNGSources:
    """Python's and NumPy's global generators, and some of torch's."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self._sources: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
            f"torch {index}": (partial(_get, generator), partial(_set, generator))
            for index, generator in enumerate(generators)
        }
        self._sources["python"] = random.getstate, random.setstate
        if numpy := sys.modules.get("numpy.random"):
            self._sources["numpy"] = numpy.get_state, numpy.set_state

    def states(self) -> States:
        return {name: pickle.dumps(get()) for name, (get, _) in self._sources.items()}

    def changed_since(self, before: States) -> States:
        return {name: state for name, state in self.states().items() if state != before[name]}

    def set(self, states: States) -> None:
        for name in states.keys() & self._sources.keys():
            self._sources[name][1](pickle.loads(states[name]))


def _get(generator: torch.Generator) -> bytearray:
    return bytes_of(generator.get_state())


def _set(generator: torch.Generator, state: bytearray) -> None:
    generator.set_state(torch.frombuffer(state, dtype=torch.uint8))
