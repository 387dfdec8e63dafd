"""Giving all ranks of a call the first one's random numbers."""

import pickle
import random
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, compress
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from surgery._digest import digest
from surgery._rng import RNG, is_generator, set_state, state_of
from surgery._torch import forward_hooks
from surgery._tree import ATOMS, contents
from surgery.comm.host import HostGroup, all_equal

#: Counts the calls that used the first rank's RNG state, after which this rank got its own back.
_hidden_uses = Counter[str]()


def generator_classes() -> tuple[type, ...]:
    """This loads NumPy's. If the model did, each rank would seed its own in the middle of a call."""
    numpy = getattr(sys.modules.get("numpy"), "random", None)
    return torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ())


def is_source(value: object) -> bool:
    """Whether it is a generator whose state can be read and set."""
    return is_generator(type(value))


class KeptGenerators:
    """Those that a model holds. It is searched again when the ones among its modules' attributes change."""

    def __init__(self) -> None:
        self._key: Any = None
        self._found: dict[str, Any] = {}

    def of(self, modules: Sequence[nn.Module]) -> dict[str, Any]:
        def values() -> Iterator[Any]:
            return chain.from_iterable(map(dict.values, map(vars, modules)))

        kinds = set(filter(is_generator, set(map(type, values()))))
        direct = compress(values(), map(kinds.__contains__, map(type, values()))) if kinds else ()
        if modules and (key := (len(modules), *map(id, direct))) != self._key:
            self._key, self._found = key, _generators_in(modules[0])
        return self._found


def _generators_in(model: nn.Module) -> dict[str, Any]:
    """By path, so that ranks can match them even if one holds more."""
    found: dict[str, Any] = {}
    seen: dict[int, Any] = {}
    stack: list[tuple[str, Any]] = [("model", model)]
    while stack:
        path, node = stack.pop()
        if id(node) in seen:
            continue
        seen[id(node)] = node
        if is_source(node):
            found[path] = node
        else:
            stack += [
                (f"{path}.{key}", x) for key, x in _references(node) if not isinstance(x, (*ATOMS, Tensor))
            ]
    return found


def _references(node: Any) -> Iterator[tuple[Any, Any]]:
    """Its contents, and of the code that it runs the closures and the generators in the same file."""
    if isinstance(node, (BuiltinMethodType, MethodType)):
        yield "self", node.__self__
    elif isinstance(node, FunctionType) and not str(node.__module__).startswith(("torch.", "surgery.")):
        for name, cell in zip(node.__code__.co_freevars, node.__closure__ or ()):
            with suppress(ValueError):  # it is empty
                yield name, cell.cell_contents
        yield from ((name, x) for name, x in list(node.__globals__.items()) if is_source(x))
    elif isinstance(node, nn.Module):
        yield "forward()", getattr(type(node), "forward", None)  # a scripted class has none
        yield from enumerate(forward_hooks(node).values())
    yield from contents(node)


class SharedRNG:
    """The generators of one call, in two families that are compared apart.

    Most jobs seed torch alike on all ranks and use it. They leave the others unseeded and unused, and then
    the first rank's states of those travel once.
    """

    def __init__(self, of_torch: Sequence[torch.Generator], others: dict[str, Any]) -> None:
        rng = RNG(others.values())
        names = [*(source.__name__ for source in rng.sources[: len(rng.sources) - len(others)]), *others]
        self._sources: dict[Any, Any] = dict(enumerate(of_torch)) | dict(zip(names, rng.sources))
        self._families: list[dict[Any, bytes]] = [
            dict(enumerate(map(state_of, of_torch))),
            dict(zip(names, rng.states)),
        ]
        self._message = pickle.dumps(self._families)
        #: What a handshake carries: the length of that message, and a checksum of each family.
        self.numbers = len(self._message), *(digest(b"".join(each.values())) for each in self._families)

    def first_states(
        self, numbers: Sequence[Any], host: HostGroup, known: dict[int, Any]
    ) -> dict[Any, bytes]:
        """Those of the first rank that are not this rank's. ``known`` has the latest that it has sent."""
        lengths, *checksums = numbers
        wanted = [each[0] for each in checksums if not all_equal(each)]
        if not known.keys() >= {*wanted}:
            data = bytearray(lengths[0] if host.rank else self._message)
            host.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0)
            known.clear()
            known.update(zip((each[0] for each in checksums), pickle.loads(data)))
        own = self._families[0] | self._families[1]
        states = (item for checksum in wanted for item in known[checksum].items())
        return {name: state for name, state in states if own.get(name, state) != state}

    @contextmanager
    def continuing_from(self, states: dict[Any, bytes]) -> Iterator[None]:
        """Inside, the generators go on from ``states``. Afterwards they get their own back."""
        for name, state in states.items():
            set_state(self._sources[name], state)
        try:
            yield
        finally:
            own = self._families[0] | self._families[1]
            _hidden_uses["calls"] += any(state_of(self._sources[name]) != states[name] for name in states)
            for name in states:
                set_state(self._sources[name], own[name])


def rng_mark(generators: Sequence[Any]) -> tuple[int, int]:
    """Changes with any use of the generators, also with one that a consistency check has taken back."""
    return RNG(generators).digest(), _hidden_uses["calls"]
