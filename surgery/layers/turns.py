"""A call that one rank makes for all, and what it tells the others of it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from surgery._code import is_code
from surgery._torch import MEMBER_ATTRIBUTES
from surgery._tree import Attribute
from surgery.comm.consistency import consistency_check
from surgery.comm.failure import Failure
from surgery.comm.group import Group
from surgery.comm.isolation import apart_from
from surgery.comm.objects import Form, Link, Message, pack
from surgery.layers.branches import Branch, Traces
from surgery.sharding.region import Boundary
from surgery.state.foresight import Foresight, Receiver, Sender, progress_of, relayed_slots
from surgery.state.habits import Expected, Habits, stored_tensors
from surgery.state.pending import Kept, Outline, Pending, holding
from surgery.state.reach import callers_variables, within_reach
from surgery.state.traps import behind, is_container, trapping
from surgery.state.updates import ALL, Address, Addresses, Slot, Update, updates_since
from surgery.state.watch import Watch

# Before a call, a larger tensor is copied only if earlier calls have modified it in place.
_MOST_COPIED_BYTES = 1 << 20


class Team(NamedTuple):
    """The members of ``group`` take the turns. ``within`` is for the ranks that make one call together."""

    model: nn.Module
    group: Group
    within: Boundary
    everyone: Group

    def setback(self, reason: str, **details: Any) -> "Setback":
        return Setback(reason, self.group.ranks[self.group.rank], **details)


class Setback(NamedTuple):
    """Why the results of a round can't be used."""

    reason: str
    rank: int
    #: Whether the calls can't be made again either.
    is_final: bool = False
    #: Whether a branch has used a tensor that another one keeps.
    lacks_tensors: bool = False
    #: The turn, the node and the key of each change that was missed, and whether it is a counter's.
    mistakes: Sequence[tuple[int, Address, Any, bool]] = ()

    def error(self) -> RuntimeError:
        return RuntimeError(
            f"cfg_parallel ran a call on rank {self.rank} alone, but {self.reason}. Earlier calls had not "
            "shown that, and the result is lost"
        )


@dataclass
class Account:
    """What the rank that made a call tells the others."""

    result: Message | None = None
    failure: Failure | None = None
    setback: Setback | None = None
    updates: bytes = b""
    #: Those of the tensors in the updates.
    forms: Sequence[Form] = ()
    #: The tensors that it has modified in place, each with whether the rank has its earlier values.
    written: Sequence[tuple[Address, bool]] = ()
    #: The numbers of the relayed values that were final.
    stayed: set[int] = field(default_factory=set)


@dataclass
class Turn:
    """All ranks have one for each call of a round. ``before`` is the state that the call was given."""

    branch: Branch
    outline: Outline
    pending: list[Pending]
    before: Watch
    state: Addresses
    habits: Habits
    expected: Expected
    kept: list[Kept]
    receiver: Receiver | None = None
    #: The slots that the caller's code has used since the call, each with its node.
    used: dict[Slot, Any] = field(default_factory=dict)
    #: The ids of the nodes whose every use it has seen.
    trapped: set[int] = field(default_factory=set)
    account: Account = field(default_factory=Account)
    #: What the account names, in this rank's objects.
    updates: list[Update] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)
    #: From here on, they are there on the rank that made the call.
    foresight: Foresight | None = None
    #: The tensors in the updates.
    held: Sequence[Tensor] = ()
    _overwritten: Sequence[tuple[Tensor, Tensor]] = ()

    def make(self, team: Team, earlier: Sequence["Turn"], link: Link) -> None:
        """Make the call, write the account, and take back the call's updates."""
        self.foresight = foresight = Foresight([(x.expected, x.receiver) for x in earlier], self.before)
        later = range(team.group.rank + 1, team.group.size)
        sender = Sender(self.expected, self.state, link, later) if relayed_slots(self.expected) else None
        with holding(self.kept) as missed, apart_from(team.group) as refused:
            self._call(team, foresight, sender, any(turn.receiver for turn in earlier))
        if self.account.setback and self.account.setback.is_final:
            return
        if missed:
            reason = f"it needs {self.state.name(missed[0])}, which another branch keeps"
            self.account.setback = team.setback(reason, lacks_tensors=True)
        elif refused:
            self.account.setback = team.setback(f"it runs a collective of its own, {refused[0]}")

    def take_back_writes(self) -> None:
        for tensor, value in self._overwritten:
            tensor.data.copy_(value)

    def used_too_early(self, updates: Sequence[Update], written: Sequence[Any] = ()) -> Update | None:
        """A change by the call that the caller's code, which has gone on without it, may have depended on."""
        as_a_whole = {node for node, key in self.used if key is ALL}
        in_part = {node for node, key in self.used if not isinstance(key, Attribute)}
        for update in updates:
            if update.slot in self.used or id(update.node) in (in_part if update.key is ALL else as_a_whole):
                return update
        changes = [*updates, *(Update(x, ALL, None) for x in written)]
        changes = [x for x in changes if is_container(x.node) or id(x.node) not in self.trapped]
        if not changes:
            return None
        state = self.before.paths
        roots = [*callers_variables(state), *(x for x in self._handed_out() if id(x) not in self.trapped)]
        exposed = within_reach(roots, state, self.trapped)
        return next((x for x in changes if id(x.node) in exposed or is_code(type(x.node))), None)

    def _handed_out(self) -> Iterator[Any]:
        """What the slots that the caller has used may have given it."""
        for (_, key), node in self.used.items():
            table = self.state.table(node)
            if key is ALL:
                yield from table.values()
            elif key in table:
                yield table[key]
            elif isinstance(key, Attribute):
                yield from (vars(cls).get(key.name) for cls in type(node).__mro__)
                members = (table.get(Attribute(name), ()) for name in MEMBER_ATTRIBUTES)
                yield from (each for each in members if key.name in each)

    def _call(self, team: Team, foresight: Foresight, sender: Sender | None, receives: bool) -> None:
        """No tensor that the call has made outlives this, except as a detached alias."""
        branch, before, account, within = self.branch, self.before, self.account, team.within
        traces = Traces(before, branch)
        before.keep_copies(self._worth_a_copy(), compare=False)
        try:
            with (
                self._foreseeing(team.model, foresight, sender, receives),
                consistency_check(within.name, branch.inputs, within.group, team.model, one_branch=True),
            ):
                data, tensors = pack(within(branch.method, *branch.args, **branch.kwargs))
            account.result = Message(data, [x.detach() for x in tensors])
        except Exception as error:  # all ranks raise it, when they next meet
            account.failure = Failure.of(error)

        updates, written, copies = updates_since(before), before.written(), before.take_copies()
        trace, kept = traces.first(updates, written), set(map(id, self.kept))
        if replicated := [x for x in written if id(x) not in kept]:
            trace = trace or f"it has modified {self.state.name(replicated[0])} in place"
        self._overwritten = [(x.detach(), copies[id(x)]) for x in written if id(x) in copies]
        account.written = [(self.state.of(x), id(x) in copies) for x in written]
        updates = foresight.completed(updates)
        try:
            account.updates, tensors = self.state.pack(updates, behind) if updates else (b"", ())
            account.forms, self.held = list(map(Form.of, tensors)), [x.detach() for x in tensors]
        except TypeError:
            trace = trace or "it has left something in the model that can't be sent to another rank"
        if trace:
            account.setback = team.setback(trace, is_final=not traces.can_be_undone(written))
        if updates or trace:
            before.restore()

    def _worth_a_copy(self) -> list[Tensor]:
        """``Traces`` has copied the inference tensors."""
        stored = [x for x in (*self.kept, *stored_tensors(self.expected)) if type(x) is Tensor]
        small = [x for x in stored if x.numel() * x.itemsize <= _MOST_COPIED_BYTES]
        return list(
            {id(x): x for x in (*small, *self.habits.written(self.state)) if not x.is_inference()}.values()
        )

    @contextmanager
    def _foreseeing(
        self, model: nn.Module, foresight: Foresight, sender: Sender | None, receives: bool
    ) -> Iterator[None]:
        def entering(block: int) -> None:
            foresight.progress = max(foresight.progress, block)
            if sender:
                sender.report(block)

        with ExitStack() as stack:
            stack.enter_context(trapping(list(foresight.nodes.values()), self.before, foresight))
            if sender or receives:
                stack.enter_context(progress_of(model, entering))
            try:
                yield
                self.account.stayed = sender.end() if sender else set()
            except BaseException:
                if sender:
                    sender.abandon()
                raise
