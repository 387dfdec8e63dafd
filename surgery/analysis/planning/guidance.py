"""The branches of guidance in a simulation: calls in a row on the same latents.

``cfg_parallel`` learns that pattern in a job's first step. A plan is for the steps after that.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

from torch import Tensor

from surgery._torch import storage_id, without_any_torch_function
from surgery._tree import find
from surgery.analysis.planning.meter import Meter
from surgery.layers.guidance import TakeTurns
from surgery.rewrite import history
from surgery.rewrite.edits import Wrap


class Branches:
    """Tells whether a call could run beside the one before it."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._inputs: list[ref[Tensor]] = []
        self._results: set[int] = set()

    def follows(self, inputs: Any) -> bool:
        """Whether the latents are the same, something else differs, and the last result is still unused."""
        before, now = [tensor() for tensor in self._inputs], list(find(Tensor, inputs))
        self._inputs = list(map(ref, now))
        latents = next((x for x in now if x.ndim > 1), None)
        if latents is None or not self._results or not self._results <= self._meter.unread:
            return False
        return any(x is latents for x in before) and [*map(id, before)] != [*map(id, now)]

    def returned(self, result: Any) -> None:
        with without_any_torch_function():
            self._results = {storage_id(x) for x in find(Tensor, result) if type(x) is Tensor}
        self._meter.unread |= self._results


@dataclass
class _InTurns:
    """Stands in for ``turns``. The rank makes every call, and pays for one in each round of branches."""

    turns: TakeTurns
    branches: Branches
    counts: Counter[str]
    #: The bytes of each result in this round.
    _round: list[int] = field(default_factory=list)

    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        turns = self.turns
        found = turns.batch.find(args, kwargs)
        if not found or found[0].size(turns.batch.dim) > turns.within.group.size or turns.model.training:
            return turns(method, *args, **kwargs)
        if not self.branches.follows((args, kwargs)) or len(self._round) == turns.group.size:
            self._round.clear()
        before = self.counts.copy()
        result = turns.within(method, *args, **kwargs)
        self.branches.returned(result)
        self._round.append(sum(x.nbytes for x in find(Tensor, result)))
        if self._round[1:]:
            self.counts.subtract(self.counts - before)
            self.counts.update(collectives=1, messages_received=1, bytes_received=self._round[-1])
            turns.report.shared_work(f"branch {len(self._round)} of consecutive calls, on ranks of its own")
        if len(self._round) == 2:
            self.counts.update(collectives=1, messages_sent=1, bytes_sent=self._round[0])
        return result


def credit_guidance(model: Any, meter: Meter) -> None:
    """Have the simulated rank take its turns under ``cfg_parallel``, in a rewritten fake ``model``."""
    for edit in (edit for _, step in history.all_steps(model) for edit in step.edits):
        if isinstance(edit, Wrap) and isinstance(edit.wrapper, TakeTurns) and edit.wrapper.group.size > 1:
            edit.wrapper = _InTurns(edit.wrapper, Branches(meter), meter.counts)
