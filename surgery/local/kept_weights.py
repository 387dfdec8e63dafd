"""Folded and transformed weights, kept from call to call within a budget."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from surgery._device import is_capturing
from surgery.local.device import kept_bytes

# A weight is taken in only while there is room for its copy and for its largest form.
_GROWTH = 9


@dataclass
class Forms:
    """What has been made from one weight, which then had the values of ``source``."""

    source: Tensor
    made: dict[Hashable, Tensor] = field(default_factory=dict)


class KeptWeights:
    """The first to come stay: a model uses its weights in a cycle, so evicting the oldest would keep none.

    No counter tells of a write through ``.data``, as merging a LoRA does. So each call compares the values.

    Args:
        counts: Gets the bytes that are kept.
    """

    def __init__(self, budget: int | None, counts: dict[str, int]) -> None:
        self.budget, self.counts, self._forms = budget, counts, WeakIdKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptWeights, (self.budget, self.counts)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for forms in self._forms.values() for x in (forms.source, *forms.made.values()))

    def forms_of(self, weight: Tensor) -> Forms | None:
        """None if nothing is kept for it."""
        if not self._limit(weight) or not isinstance(weight, nn.Parameter) or is_capturing(weight.device):
            return None
        forms: Forms | None = self._forms.get(weight)
        if forms is not None and _are_equal(forms.source, weight):
            return forms
        self._forms.pop(weight, None)
        if self.nbytes + _GROWTH * weight.nbytes > self._limit(weight):
            return None
        forms = self._forms[weight] = Forms(weight.detach().clone())
        return forms

    def get(self, forms: Forms, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if (form := forms.made.get(key)) is None:
            form = make()
            if self.nbytes + form.nbytes <= self._limit(form):
                forms.made[key] = form.detach()
                self.counts["transformed weights"] = self.nbytes
        return form

    def _limit(self, tensor: Tensor) -> int:
        return kept_bytes(tensor.device) if self.budget is None else self.budget


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)
