"""What a trace of a module depends on, beside the arguments of the call."""

from collections.abc import Hashable, Sequence
from itertools import compress, filterfalse, repeat
from operator import contains
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

from surgery._snapshot import Snapshot
from surgery._torch import write_count
from surgery._torch.bulk import distinct, modules_in, slots_of
from surgery._torch.tracers import call_hooks
from surgery.rewrite.edits import wraps_on

_known: "WeakValueDictionary[Hashable, Settings]" = WeakValueDictionary()


class Settings:
    """One object stands for all modules whose graphs are equal, so that compiled blocks share their code."""

    def __init__(self, held: Sequence[Any]) -> None:
        #: The objects that it knows by their ids, which must not be reused.
        self._held = held

    @staticmethod
    def of(module: nn.Module, transforms: Sequence[Any]) -> "Settings":
        """From the attributes, hooks and wrappers of ``module`` and of all inside it, but not the weights."""
        snapshot, modules = Snapshot(module), modules_in([module])
        attributes, tensors = list(map(vars, modules)), distinct(snapshot.tensors)
        weights = distinct(slots_of(modules).tensors)
        constants = list(map(tensors.get, filterfalse(weights.__contains__, tensors)))
        wrapped = compress(modules[1:], map(contains, attributes[1:], repeat("forward")))
        wrappers = [wrap.wrapper for inner in wrapped for wrap in wraps_on(inner)]
        held = [
            *transforms,
            *(getattr(wrapper, "transform", type(wrapper)) for wrapper in wrappers),
            *snapshot.functions(),
            *constants,
        ]
        writes = tuple(map(write_count, constants))  # type: ignore[arg-type]
        key = snapshot.signature, tuple(map(bool, call_hooks(modules))), tuple(map(id, held)), writes
        return _known.get(key) or _known.setdefault(key, Settings(held))
