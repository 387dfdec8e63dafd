"""Running consecutive calls of a model on different ranks, as the branches of guidance allow.

The ranks that skip a call go on with tensors that have no values yet, and so reach the next call while
the first still runs. That is done only for a kind of call that has been seen to be followed by another
on the very same latents, and to do nothing that the other ranks can't take over.
"""

import json
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, ClassVar, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn

from surgery._digest import digest
from surgery._snapshot import Snapshot
from surgery._torch.compiler import uncompiled
from surgery._tree import find, map_operands
from surgery.comm.consistency import consistency_check, one_thread
from surgery.comm.failure import raise_together
from surgery.comm.group import Group
from surgery.comm.objects import pack
from surgery.layers.batch import AXIS, Batch
from surgery.layers.branches import CHANGED, Branch, Traces
from surgery.layers.rounds import OUT_OF_STEP, Round
from surgery.layers.turns import Setback, Team
from surgery.rewrite.report import PassReport
from surgery.sharding.region import Boundary, open_regions
from surgery.state.habits import Habits
from surgery.state.pending import Outline, Pending, arrived, kept_among, outline_of, share_all
from surgery.state.updates import ALL, Addresses, Update, updates_since
from surgery.state.watch import Watch, root_of

_MOST_KINDS = 16
# So many calls may fill caches before they count as a failure to share the work.
_WARMING_CALLS = 2
# If a result is used before the next branch is called, so many steps pass before the next attempt.
_DOUBTS = 8
# After so many rounds without a change, the state is not trapped any more.
_QUIET_ROUNDS = 16
# A round that is repeated, with nothing to learn from it, counts as so many good ones. At the limit, the
# calls of a pause are made by all ranks.
_COST_OF_A_SETBACK, _MOST_DEBT, _PAUSE = 3, 6, 64


@dataclass
class _Memory:
    """What the calls so far have shown. It is the same on all ranks."""

    outlines: dict[Hashable, Outline] = field(default_factory=dict)
    #: How many more times another call must follow one of that kind before it counts as a first branch.
    doubts: dict[Hashable, int] = field(default_factory=dict)
    #: How many calls of that kind in a row have left a trace.
    traces: dict[Hashable, int] = field(default_factory=dict)
    #: For each place in a round.
    habits: list[Habits] = field(default_factory=list)
    #: Those of the objects that the calls could reach.
    classes: set[type] = field(default_factory=set)
    quiet_rounds: int = _QUIET_ROUNDS
    rounds: int = 0
    #: The latest round in which a branch needed a tensor that another one keeps.
    lacked_in: int = -_PAUSE
    #: Up to this round, each begins by giving all ranks the kept tensors.
    shares_until: int = 0
    debt: int = 0
    #: How many more calls all ranks make, and why.
    pause: tuple[int, str] = (0, "")

    def leads(self, kind: Hashable) -> bool:
        return self.doubts.get(kind) == 0

    def meet(self, state: Watch) -> None:
        self.classes.update(map(type, state.objects_with_attributes()))

    def note_lack(self) -> bool:
        """A branch has needed another one's tensor. Whether there is something new to try."""
        was_sharing, recurs = self.rounds <= self.shares_until, self.rounds - self.lacked_in < _QUIET_ROUNDS
        self.lacked_in = self.rounds
        if recurs:
            self.shares_until = self.rounds + _PAUSE
        for habits in self.habits:
            habits.forget_writes()
        return not was_sharing


class _Latest(NamedTuple):
    """The call before, with weak references to its tensors."""

    latents: ref[Tensor]
    tensors: list[ref[Tensor]]
    kind: Hashable
    place: int
    was_spread: bool = False


@dataclass(eq=False)
class TakeTurns:
    """A wrapper for a method of ``model``, whose calls the ranks of ``group`` take in turn.

    ``within`` is for the ranks that make one call together, and ``everyone`` spans both.
    """

    wrap_priority: ClassVar[int] = 2

    model: nn.Module
    batch: Batch
    group: Group
    within: Boundary
    everyone: Group
    report: PassReport

    def __post_init__(self) -> None:
        self._known = _Memory(habits=[Habits() for _ in range(self.group.size)])
        self._round: Round | None = None
        self._latest: _Latest | None = None
        self._numbers: Iterator[int] = count()
        self._may_keep = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @uncompiled
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.group.size == 1 or AXIS in open_regions():
            return method(*args, **kwargs)
        with one_thread(self.within.name, self.everyone, self.model):
            return self._call(method, args, kwargs)

    def _call(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if next(find(Pending, (args, kwargs)), None) is not None:
            args, kwargs = map_operands(arrived, args, kwargs)
            self.finish()
        latents, samples = self.batch.latents(args, kwargs)
        is_inference = not (torch.is_grad_enabled() or self.model.training)
        if latents is None or samples > self.within.group.size or not is_inference or open_regions():
            self.finish()
            self._share_state((args, kwargs))
            result = method(*args, **kwargs)  # which reports a batch that can't be split
            if self.batch.obstacle(args, kwargs) is None:
                self.report.shared_work("the batch was split")
            return result

        known, device_type = self._known, latents.device.type
        kind = Snapshot((args, kwargs)).signature, torch.is_autocast_enabled(device_type)
        branch = Branch(method, args, kwargs, device_type, kind, self._place(kind, latents, (args, kwargs)))
        if not (branch.place and kind in known.outlines):
            self.finish(early=not branch.place)
        if self._round:  # a check with the ranks of the earlier turns would wait for them
            return self._take_turn(branch)
        with consistency_check(self.within.name, branch.inputs, self.everyone, self.model) as check:
            if not branch.place and known.leads(kind) and kind in known.outlines and not known.pause[0]:
                check.postpone()
                self._latest = self._latest and self._latest._replace(was_spread=True)
                return self._take_turn(branch)
            if known.pause[0]:
                known.pause = known.pause[0] - 1, (reason := known.pause[1])
            elif not branch.place and known.doubts.get(kind):
                reason = "the caller uses the result or the changes of a call before it makes the next one"
            elif kind in known.traces and not branch.place and not known.leads(kind):
                reason = "the call has one sample, and no other follows on the same latents"
            else:
                return self._together(branch)
            self.report.shared_no_work(reason)
            self._share_state(branch.inputs)
            return method(*args, **kwargs)

    def _place(self, kind: Hashable, latents: Tensor, inputs: Any) -> int:
        """How many calls in a row before this one had the same latents, and something else that differs."""
        before, tensors, place = self._latest, list(find(Tensor, inputs)), 0
        if (
            before
            and before.latents() is latents
            and [id(x()) for x in before.tensors] != [*map(id, tensors)]
        ):
            place, doubts = before.place + 1, self._known.doubts
            if not self._round and place == 1:
                left = _DOUBTS if before.was_spread else max(doubts.get(before.kind, 0) - 1, 0)
                _remember(doubts, before.kind, left)
        self._latest = _Latest(ref(latents), list(map(ref, tensors)), kind, place)
        return place

    def _share_state(self, inputs: Any) -> None:
        """Before a call that all ranks make, give them the tensors that the branches keep."""
        if self._may_keep:
            share_all(kept_among(Watch(root_of(self.model, inputs)).tensors))
            self._may_keep = False

    def _together(self, branch: Branch) -> Any:
        """Make the call on every rank, and learn whether a single one could make the next of its kind."""
        known, kind = self._known, branch.kind
        is_first, earlier = kind not in known.traces, known.traces.get(kind, 0)
        _remember(known.traces, kind, earlier)
        self._share_state(branch.inputs)
        before = Watch(root_of(self.model, branch.inputs))
        state, traces = Addresses(before), Traces(before, branch)
        known.meet(before)
        try:
            result = branch.method(*branch.args, **branch.kwargs)
        except Exception as error:
            raise_together(error, self.everyone)
        updates, written = updates_since(before), before.written()
        trace, outline = traces.first(updates, written), None
        try:
            outline = outline_of(pack(result))
        except TypeError:
            trace = "its result can't be pickled"
        updates, written = traces.portable(updates), [] if trace else written
        changes = state.outline([*updates, *(Update(x, ALL, None) for x in written)])
        summary = json.dumps([trace or "", digest(changes.encode()), traces.aliased(updates) or ""])
        heard = raise_together(None, self.everyone, "a call under cfg_parallel", summary=summary)
        reasons, digests, aliases = zip(*map(json.loads, heard))
        trace = max(reasons)
        if len(set(digests)) > 1:  # a hook may be there on one rank only
            trace = trace or f"{CHANGED}, and not alike on all ranks"
        elif (updates or written) and branch.place < self.group.size:
            known.habits[branch.place].note(state, updates, written)
            if branch.place or not is_first:  # the very first call may fill a table for good
                known.quiet_rounds = 0
        trace = trace or max(aliases)

        known.outlines.pop(kind, None)
        known.traces[kind] = earlier + 1 if trace else 0
        if not trace:
            _remember(known.outlines, kind, outline)
        elif earlier >= _WARMING_CALLS:
            self.report.shared_no_work(trace)
        self.report.last_call = "on every rank alike" + (f", because {trace}" if trace else "")
        return result

    def _take_turn(self, branch: Branch) -> Any:
        known = self._known
        team = Team(self.model, self.group, self.within, self.everyone)
        self._round = current = self._round or Round(team, self.finish, self._numbers, known.classes)
        index = len(current.turns)
        result = current.take_turn(
            branch,
            known.outlines[branch.kind],
            known.habits[index],
            traps=known.quiet_rounds < _QUIET_ROUNDS,
            share=known.rounds < known.shares_until,
        )
        self.report.last_call = f"branch {index + 1} of consecutive calls, on ranks of its own"
        if len(current.turns) == self.group.size:
            self.finish()
        return result

    def finish(self, early: bool = True) -> None:
        """End the open round. A lone call that is needed ``early`` was no branch."""
        known, current, self._round = self._known, self._round, None
        if current is None:
            return
        if early and len(current.turns) == 1:
            known.doubts.pop(current.turns[0].branch.kind, None)
        if current.has_met_a_stranger:  # which says nothing about the caller's next steps
            known.meet(current.turns[-1].before)
            self._latest = self._latest and self._latest._replace(was_spread=False)
        known.rounds += 1
        self._may_keep |= any(turn.kept for turn in current.turns)
        if setback := current.meet():
            self._recover(current, setback)
            return
        has_changed = any(turn.updates or turn.written for turn in current.turns)
        known.quiet_rounds = 0 if has_changed else known.quiet_rounds + 1
        known.debt = max(known.debt - 1, 0)
        self._may_keep |= has_changed
        current.apply()

    def _recover(self, current: Round, setback: Setback) -> None:
        known = self._known
        if setback.reason == OUT_OF_STEP:  # the ranks have learned different things
            self.__post_init__()
            self._numbers, self._may_keep = current.numbers, True
        if setback.is_final:
            known.outlines.clear()
            for index, address, key, _ in setback.mistakes:
                turn = current.turns[index]
                turn.habits.note(turn.state, [Update(turn.state.at(address), key, ())])
            known.quiet_rounds = 0
            raise setback.error()
        lessons = [setback.lacks_tensors and known.note_lack()]
        for index, address, key, is_counter in setback.mistakes:
            turn = current.turns[index]
            node = turn.state.at(address)
            is_news = id(node) not in turn.expected  # the repetition will show it
            lessons.append(is_news or turn.habits.correct(turn.state, node, key, is_counter))
        if not any(lessons):
            known.debt += _COST_OF_A_SETBACK
        if known.debt >= _MOST_DEBT:
            known.debt, known.pause = _MOST_DEBT - 1, (_PAUSE, setback.reason)
        current.repeat(self._again)
        self.report.last_call = f"again on every rank, because {setback.reason}"
        self.report.unshared[f"a round was made again, because {setback.reason}"] += 1

    def _again(self, branch: Branch) -> Any:
        with consistency_check(self.within.name, branch.inputs, self.everyone, self.model):
            return self._together(branch)


def _remember(table: dict[Hashable, Any], kind: Hashable, value: Any) -> None:
    table[kind] = value
    if len(table) > _MOST_KINDS:
        del table[next(iter(table))]
