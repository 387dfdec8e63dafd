"""Linear layers whose weights are split, by columns or by rows as the data that reaches them says."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surgery._torch import backward_id
from surgery._torch.compiler import uncompiled
from surgery._tree import operands
from surgery.rewrite.report import PassReport
from surgery.sharding.advice import Advice
from surgery.sharding.layout import Layout
from surgery.sharding.region import Boundary, active_group
from surgery.sharding.tensor import ShardedTensor, cuts_of
from surgery.sharding.weights import recut

AXIS = "tensor"

COLUMNS = "column layer: its outputs are split"
ROWS = "row layer: its inputs are split and its outputs summed"

# A layer that is used in several ways would never settle.
_MOST_CHANGES = 4


@dataclass(eq=False)
class SplitLinear:
    """Wraps the ``forward`` of ``linear``, whose weight has the output features along ``outputs``.

    Any cut of the weight gives the same result, so the cut only decides what travels. A layer starts as a
    column. It becomes a row when split features reach it, and otherwise follows the advice that its output
    has collected. Once autograd has recorded a call, which may be recomputed, the cut stays.
    """

    linear: nn.Module
    outputs: int
    boundary: Boundary
    report: PassReport
    path: str
    changes_left: int = _MOST_CHANGES
    advice: Advice | None = None

    @uncompiled
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if active_group(AXIS) is None:
            return self.boundary(partial(self, method), *args, **kwargs)
        weight, x = self.linear.weight, next(operands(args, kwargs), None)
        is_split = isinstance(weight, ShardedTensor) and weight.cut.group == self.boundary.group
        if self.changes_left and is_split and x is not None and x.numel() and backward_id() == -1:
            self._fit(weight, x)  # type: ignore[arg-type]
        return method(*args, **kwargs)

    def _fit(self, weight: ShardedTensor, x: Tensor) -> None:
        group, inputs, wanted = weight.cut.group, 1 - self.outputs, weight.cut
        arriving = next((cut for cut in cuts_of(x) if (cut.group, cut.dim) == (group, x.ndim - 1)), None)
        if arriving is not None and arriving.size == weight.size(inputs):
            wanted = Layout(group, inputs, arriving.bounds, arriving.outer)
            if len(wanted.holders) < group.size:
                wanted = Layout.even(group, inputs, wanted.size)
            self.report.matched[self.path] = ROWS
        elif wanted.dim == self.outputs and self.advice is not None:
            wanted = self.advice.layout(wanted)

        if wanted != weight.cut:
            recut(weight, wanted)
            self.changes_left -= 1
        if torch.is_grad_enabled():
            self.changes_left = 0
        if wanted.dim == self.outputs:
            self.advice = Advice.following(wanted, self.advice.unit if self.advice else 1)
            weight.cut = replace(wanted, advice=self.advice if self.changes_left else None)
