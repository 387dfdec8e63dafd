"""Folded and transformed weights, kept from call to call within a budget."""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from surgery._device import is_capturing
from surgery.comm.functional import is_recording
from surgery.local.device import kept_bytes

# A weight is admitted only while there is room for its copy and for its largest form.
_GROWTH = 9

#: Makes a form of the weight that it is given.
Maker = Callable[[Tensor], Tensor]


@dataclass
class _Entry:
    """``forms`` were made from ``copy``, and may be views of it."""

    copy: Tensor | None = None
    forms: dict[Hashable, Tensor] = field(default_factory=dict)
    #: Whether a form has not fitted, so that no more are tried.
    is_full: bool = False

    @property
    def nbytes(self) -> int:
        return 0 if self.copy is None else self.copy.nbytes + sum(x.nbytes for x in self.forms.values())


class KeptWeights:
    """The first to come stay: a model uses its weights in a cycle, so evicting the oldest would keep none.

    An entry lasts as long as its weight's storage. A weak reference to the parameter itself would make
    ``swap_tensors`` refuse it.

    Args:
        counts: Gets the bytes that are kept.
    """

    def __init__(self, budget: float | None, counts: dict[str, int]) -> None:
        self.budget, self.counts, self._lock = budget, counts, threading.Lock()
        self._entries = WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, _Entry]]()

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptWeights, (self.budget, self.counts)

    def admits(self, weight: Tensor) -> bool:
        """Once it has said yes for a weight, it does so again."""
        with self._lock:
            return self._entry(weight) is not None

    def forms(self, weight: Tensor, makers: Mapping[Hashable, Maker]) -> dict[Hashable, Tensor]:
        """Those that are kept, or now fit.

        No counter tells of a write through ``.data``, as merging a LoRA does. So it compares the values.
        """
        with self._lock:
            if not makers or (entry := self._entry(weight)) is None:
                return {}
            if entry.copy is None or not torch.equal(entry.copy, weight):
                entry.copy, entry.forms, entry.is_full = None, {}, False
                if self._room(weight) < 2 * weight.nbytes:
                    return {}
                entry.copy = weight.detach().clone()
            for key, make in makers.items():
                if key not in entry.forms and not entry.is_full:
                    form = make(entry.copy)
                    entry.is_full = form.nbytes > self._room(weight)
                    entry.forms |= {} if entry.is_full else {key: form}
            self._count()
            return dict(entry.forms)

    def _entry(self, weight: Tensor) -> _Entry | None:
        if not isinstance(weight, nn.Parameter) or is_capturing(weight.device) or is_recording():
            return None
        entries = self._entries.setdefault(weight.untyped_storage(), {})
        key = weight.storage_offset(), weight.shape, weight.dtype
        if key not in entries and self._room(weight) >= _GROWTH * weight.nbytes:
            entries[key] = _Entry()
        return entries.get(key)

    def _room(self, weight: Tensor) -> float:
        return (kept_bytes(weight.device) if self.budget is None else self.budget) - self._count()

    def _count(self) -> int:
        used = sum(entry.nbytes for entries in self._entries.values() for entry in entries.values())
        if used or self.counts:
            self.counts["transformed weights"] = used
        return used
