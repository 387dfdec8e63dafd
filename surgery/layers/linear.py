"""Linear layers whose weights are split, by columns or by rows as the data that reaches them says."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surgery._torch import backward_id
from surgery._torch.compiler import (
    IdleInGraph,
    compiling_the_method,
    eagerly,
    excuse_from_compiling,
    has_compiled_part,
    without_compiler,
)
from surgery._tree import operands
from surgery.comm.group import Group
from surgery.comm.host import gather_numbers
from surgery.layers import batch
from surgery.rewrite.edits import wrapper_of
from surgery.rewrite.report import PassReport
from surgery.sharding.advice import Advice
from surgery.sharding.deferred.tensor import Deferred
from surgery.sharding.layout import Layout
from surgery.sharding.region import Boundary, active_group, open_regions
from surgery.sharding.subclass import ForeignView, ShardedTensor
from surgery.sharding.weights import relayout

AXIS = "tensor"

COLUMNS = "column layer: its outputs are split"
ROWS = "row layer: its inputs are split and its outputs summed"

# A layer that is used in several ways would never settle.
_MOST_CHANGES = 4


@dataclass(eq=False)
class SplitLinear:
    """Wraps the ``forward`` of ``linear``, whose weight has the output features along ``outputs``.

    Any layout of the weight gives the same result, and only decides what travels. A layer starts as a column.
    It becomes a row when split features reach it, and otherwise follows the advice that its output has
    collected, until that changes nothing. Once autograd has recorded a call, which may be recomputed, the
    layout stays. So it does under data parallelism once it has stopped changing, since the replicas need a
    handshake to agree on it.
    """

    linear: nn.Module
    outputs: int
    boundary: Boundary
    report: PassReport
    path: str
    changes_left: int = _MOST_CHANGES
    advice: Advice | None = None
    is_learning: bool = True
    has_run: bool = False
    has_replicas: bool = False
    #: The layout of the features that last reached it, if they were split.
    arrived: Layout | None = None

    @property
    def is_unsettled(self) -> bool:
        """Whether the next call may change the layout. All ranks give the same answer."""
        return self.has_run and self.changes_left > 0 and (self.is_learning or self.has_replicas)

    def _traced(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs) if AXIS in open_regions() else NotImplemented

    @compiling_the_method(_traced)
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if active_group(AXIS) is None:
            return self.boundary(partial(self, method), *args, **kwargs)
        if self.changes_left and isinstance(
            x := args[0] if args else next(operands(args, kwargs), None), Tensor
        ):
            x = x.viewed if isinstance(x, ForeignView) else x.sample() if isinstance(x, Deferred) else x
            arriving, replicas = self._split_features(x), active_group(batch.AXIS)
            if replicas or self.is_learning or arriving is not self.arrived or torch.is_grad_enabled():
                self._fit(x, arriving, replicas)
        return method(*args, **kwargs)

    def _split_features(self, x: Any) -> Layout | None:
        while isinstance(x, ShardedTensor) and x.group.level > self.boundary.group.level:
            x = x.local
        if not isinstance(x, ShardedTensor) or x.group != self.boundary.group:
            return None
        return x.spec.layout if x.spec.layout.dim == len(x.spec.geometry.shape) - 1 else None

    def _fit(self, x: Any, arriving: Layout | None, replicas: Group | None) -> None:
        weight, group, inputs = self.linear.weight, self.boundary.group, 1 - self.outputs
        if (
            not isinstance(weight, ShardedTensor)
            or weight.group != group
            or not x.numel()
            or backward_id() != -1
        ):
            return
        wanted, self.arrived = weight.spec.layout, arriving
        if arriving is not None and arriving.size == weight.size(inputs):
            wanted = Layout(group, inputs, arriving.bounds, arriving.outer)
            if len(wanted.holders) < group.size:
                wanted = Layout.even(group, inputs, wanted.size)
        elif wanted.dim == self.outputs and self.advice is not None:
            wanted = Layout.advised(group, wanted.dim, self.advice)
        if replicas:
            wanted = _agreed(wanted, x, replicas)
        if wanted.dim == inputs:
            self.report.matched[self.path] = ROWS

        if has_changed := wanted != weight.spec.layout:
            relayout(weight, wanted)
            self.changes_left -= 1
        if torch.is_grad_enabled() or (replicas and self.has_run and not has_changed):
            self.changes_left = 0
        self.has_run, self.has_replicas = True, replicas is not None
        is_new = self.is_learning and (has_changed or self.advice is None)
        self.is_learning = is_new and wanted.dim == self.outputs and self.changes_left > 0
        unit = self.advice.unit if self.advice else 1
        self.advice = Advice(wanted.size, wanted.period, wanted.period, unit) if self.is_learning else None
        weight.spec = weight.spec.replace(placement=replace(wanted, advice=self.advice))


@dataclass(eq=False)
class LearnEagerly(IdleInGraph):
    """A wrapper for a method of ``owner``. It keeps the compiler waiting until the layers have settled.

    They learn nothing inside a graph, where a layer that has stayed a column would gather its input.
    """

    owner: nn.Module
    layers: Sequence[SplitLinear]
    is_done: bool = False

    @compiling_the_method()
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_done:
            return method(*args, **kwargs)
        plain = without_compiler(method)
        is_held_back = plain is not method or has_compiled_part(self.owner)
        with eagerly() if is_held_back else nullcontext():
            result = plain(*args, **kwargs)
        excuse_from_compiling(method)
        self.is_done = not any(layer.is_unsettled for layer in self.layers)
        return result


def _split_linears(model: nn.Module) -> Iterator[SplitLinear]:
    found = (wrapper_of(vars(module).get("forward"), SplitLinear) for module in model.modules())
    return filter(None, found)


def is_learning(model: nn.Module) -> bool:
    """Whether a layer that has run may still change the layout of its weight in the next call."""
    return any(each.is_unsettled for each in _split_linears(model))


def stop_learning(model: nn.Module) -> None:
    """Keep the layouts of the weights as they are, for a graph that holds their shards."""
    for each in _split_linears(model):
        each.changes_left, each.is_learning = 0, False


def _agreed(layout: Layout, x: Tensor, replicas: Group) -> Layout:
    """That of the replica with the most data. One with little or none may have come to another."""
    while isinstance(x, ShardedTensor) and x.group.level >= replicas.level:
        x = x.local
    _, dim, outer, *bounds = max(
        gather_numbers([x.numel(), layout.dim, layout.outer, *layout.bounds], replicas)
    )
    return Layout(layout.group, dim, tuple(bounds), outer)
