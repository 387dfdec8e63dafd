"""One micro-batch on one stage, forward and backward.

A stage reads the replay log of the stages before it, computes its own blocks, and leaves ``forward`` by an
exception when a later stage's block is called. So it is free for the next micro-batch. Only the last stage
gets to the end. Whatever happens, a run sends one message in each direction, so no stage waits for ever.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import ref

import torch
from torch import Tensor, nn

from surgery import _tree
from surgery._scopes import setting
from surgery._torch import storage_id
from surgery._torch.compiler import uncompiled
from surgery.comm.failure import Declined
from surgery.comm.objects import Link, pack, unpack
from surgery.pipeline.activations import StageActivation
from surgery.pipeline.leaves import check_reach
from surgery.pipeline.placement import Placement, Stage
from surgery.pipeline.replay import ReplayLog, Staged, value_of
from surgery.pipeline.result import CallState
from surgery.sharding.gradients.reducer import Reducer
from surgery.sharding.region import Region, open_regions, regions

current: ContextVar["MicrobatchRun | None"] = ContextVar("pipeline_run", default=None)


class _HandedOn(BaseException):
    """Ends a stage's ``forward``. A model's ``except Exception`` lets it pass."""


@dataclass(frozen=True)
class StagedBlock:
    """Wraps the ``forward`` of a module that only ``stage`` computes."""

    wrap_priority: ClassVar[int] = 1

    module: nn.Module
    path: str
    placement: Placement

    @property
    def stage(self) -> Stage:
        return self.placement.stage_of(self.module)

    @uncompiled
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.placement.group.size == 1:
            return method(*args, **kwargs)
        if (run := current.get()) is None:
            raise RuntimeError(
                f"{self.path} is on one pipeline stage, and can't be called by itself. "
                "Name the method that calls it in pipeline_parallel's methods=."
            )
        return run.block(self, method, args, kwargs)


class MicrobatchRun:
    """One micro-batch on this stage. ``down`` leads to the next stage, ``up`` back, and ``turn`` numbers it.

    Attributes:
        called: The blocks that the model has called, as far as this stage got.
        error: What was raised here.
        failed: Whether anything was raised for this micro-batch, as far as this stage has heard.
    """

    def __init__(
        self, down: Link, up: Link, log: ReplayLog, state: CallState, turn: Region, leaves: Sequence[Tensor]
    ) -> None:
        self.stage, self.is_last = down.group.rank, down.group.rank == down.group.size - 1
        self.log, self._state, self._leaves = log, state, leaves
        self._down, self._up = down, up
        self._regions = {"turn": turn}
        self._has_begun = False
        self.called: list[nn.Module] = []
        self.error: Exception | None = None
        self.failed = False
        self._sent: list[Tensor] | None = None
        self._received: list[Tensor] = []
        self.arrived: list[ref[Tensor]] = []
        self._computing = False

    def forward(self, call: Callable[[], Any]) -> Any:
        """The call's result, on the last stage."""
        result = None
        with setting(current, self), self.reporting():
            try:
                result = call()
                self._begin()
                self._hand_on()
            except _HandedOn:
                pass
        if not self._has_begun:  # it failed before the first block
            self._state.at_first_block()
            if self.stage:
                self._down.receive(self.stage - 1)
        if self._sent is None and not self.is_last:
            self._down.send(pack(None), self.stage + 1)
        self.log.close()
        self._computing = True  # blocks that a checkpoint recomputes
        return result

    def backward(
        self, roots: Sequence[Tensor], grads: Sequence[Tensor | None], reducer: Reducer | None
    ) -> None:
        """Add to the gradients of the leaves. The last stage gives the ``roots`` and their ``grads``."""
        if not self.is_last:
            roots, grads = self._sent or (), unpack(self._up.receive(self.stage + 1))
            self.failed |= grads is None
        pairs = (
            [] if self.failed else [(x, g) for x, g in zip(roots, grads) if g is not None and x.requires_grad]
        )
        if pairs:
            outputs, gradients = zip(*pairs)
            for node in filter(None, (x.grad_fn for x in outputs)) if reducer else ():
                node.register_prehook(reducer.enter)  # type: ignore[union-attr]
            # Recomputations need the regions, which autograd's own threads would not see.
            one_thread = torch.autograd.set_multithreading_enabled(False)
            with one_thread, setting(current, self), regions(self._regions), self.reporting():
                torch.autograd.backward(outputs, gradients)
        if self.stage:
            self._up.send(pack(None if self.failed else [x.grad for x in self._received]), self.stage - 1)
        self._sent, self._received = [], []

    def check(self, roots: Sequence[Tensor]) -> None:
        check_reach(roots, [*self._leaves, *self._received])

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Keep an error until all stages can raise it."""
        try:
            yield
        except Exception as error:
            self.error, self.failed = self.error or error, True

    def block(
        self, block: StagedBlock, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._computing:
            args, kwargs = _tree.replace(Staged, value_of, (args, kwargs))
            return method(*args, **kwargs)
        self._begin()
        is_repeat = block.module in self.called
        self.called.append(block.module)
        if not self.log.is_reading and (stage := block.stage.number) != self.stage:
            if stage > self.stage:
                self._hand_on()
                raise _HandedOn
            raise (RuntimeError if is_repeat else Declined)(
                f"{block.path} is on stage {stage}, but is called{' again' * is_repeat} after a block of a "
                "later stage. Name it in pipeline_parallel's exclude=."
            )
        return self.log.call(block.path, method, args, kwargs, block.module)

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._state.at_first_block()
        self._has_begun, self._regions = True, {**open_regions(), **self._regions}
        if not self.stage:
            return
        if (message := unpack(self._down.receive(self.stage - 1))) is None:
            self.failed = True
            raise _HandedOn
        handover, activations = message
        self._received = [item.local for item in activations.values() if item.requires_grad]
        values = {n: item.tensor(self._regions) for n, item in activations.items()}
        self.arrived = list(map(ref, values.values()))
        self.log.resume(handover, values)

    def _hand_on(self) -> None:
        if self.log.is_reading:
            raise RuntimeError("the pipeline stages disagree: an earlier one got further than this one")
        if self.is_last:
            return
        activations = {
            n: StageActivation.of(value, self._regions) for n, value in self.log.live_values().items()
        }
        activations = {
            n: item._replace(local=item.local.view_as(item.local)) for n, item in activations.items()
        }
        sent = [item.local for item in activations.values() if item.requires_grad]
        self.check(sent)
        memory = {n: storage_id(item.local) for n, item in activations.items() if item.local.numel()}
        users = Counter(memory.values())
        unaliased = {n for n, storage in memory.items() if users[storage] > 1}
        self._down.send(pack((self.log.handover(unaliased), activations)), self.stage + 1)
        self._sent = sent
