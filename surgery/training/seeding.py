"""Random numbers that depend on a sample's place in the run, and not on the rank or worker that loads it."""

import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, islice
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch

from surgery._digest import digest
from surgery._rng import RNG, is_generator
from surgery._tree import ATOMS, contents

T = TypeVar("T")

#: A longer container holds samples and not transforms.
_LONGEST_SEARCHED = 256


def seed_from(*key: object) -> int:
    """32 bits, which is all that NumPy's global generator takes."""
    return digest(repr(key).encode()) % 2**32


def reseed(*key: object, held: Sequence[Any] = ()) -> None:
    """Seed the host's global generators, and the ``held`` ones, each differently."""
    sources: list[Any] = [torch.default_generator, random, sys.modules.get("numpy.random"), *held]
    for number, source in enumerate(sources):
        seed = seed_from(*key, number)
        if isinstance(source, torch.Generator):
            source.manual_seed(seed)
        elif hasattr(source, "seed"):
            source.seed(seed)
        elif source is not None:
            source.bit_generator.state = type(source.bit_generator)(seed).state


@contextmanager
def keeping_rng() -> Iterator[None]:
    """Afterwards the host's global generators are as they were, so that loading does not affect dropout."""
    getattr(sys.modules.get("numpy"), "random", None)  # load it now: a transform would load it unseeded
    before = RNG([torch.default_generator])
    try:
        yield
    finally:
        before.restore()


def drawn(source: Iterable[T], *key: object, at_once: int) -> Iterator[T]:
    """The items of ``source``, which may be endless, taken under seeds that come from ``key``."""
    items = None
    for turn in count():
        with keeping_rng():
            reseed(*key, turn)
            items = iter(source) if items is None else items
            taken = list(islice(items, at_once))
        yield from taken
        if len(taken) < at_once:
            return


def generators_in(*roots: Any) -> list[Any]:
    """Those that a data set's transforms keep for themselves, as MONAI's do."""
    found, seen, stack = [], {}, list(roots)
    while stack:
        node = stack.pop()
        if id(node) in seen or isinstance(node, (*ATOMS, torch.Tensor, type, ModuleType, FunctionType)):
            continue
        seen[id(node)] = node
        if is_generator(type(node)):
            found.append(node)
        elif not _is_bulk(node):
            stack += [value for _, value in contents(node)]
    return found


def _is_bulk(node: Any) -> bool:
    return isinstance(node, (list, tuple, dict)) and len(node) > _LONGEST_SEARCHED
