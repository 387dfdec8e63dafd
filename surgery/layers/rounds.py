"""A round of guidance: consecutive calls that run at the same time, each on ranks of its own.

A rank takes its call's changes back at once. So until the round ends all ranks have the same state, and the
caller's code does the same on all. Then every rank applies all calls' updates in order. The tensors in them
stay with the rank that made them. If a call has missed an earlier one's change, all ranks repeat the round.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from surgery._torch import become
from surgery.comm.consistency import finish_check
from surgery.comm.host import Topic, gather_bytes
from surgery.comm.objects import Form, Link, Message, broadcast_message, broadcast_tree, pack, unpack
from surgery.layers.branches import Branch
from surgery.layers.turns import Setback, Team, Turn
from surgery.state.effects import Diverged
from surgery.state.foresight import Receiver, relayed_slots
from surgery.state.habits import Habits
from surgery.state.pending import Kept, Outline, Pending, is_waiting, kept_among, outline_of, share_all
from surgery.state.traps import is_container, trappable_objects, trapping
from surgery.state.updates import Addresses, Update, updates_since
from surgery.state.watch import HOOKS, Watch, root_of

_MISSHAPEN = "its result is not shaped as in earlier calls"
OUT_OF_STEP = "only some ranks have used its result, or what it changes, before the next call"


class Round:
    """``wait`` must end it, and is called when the caller uses what one of its calls gives or changes.

    ``numbers`` are for the tensors that get kept. ``familiar`` has the classes of the objects that earlier
    calls could reach. Nothing is known of what a call does to others, so a caller that uses one waits.
    """

    def __init__(
        self, team: Team, wait: Callable[[], None], numbers: Iterator[int], familiar: set[type]
    ) -> None:
        self.team, self.turns = team, list[Turn]()
        self._wait, self.numbers, self._familiar = wait, numbers, familiar
        self.has_met_a_stranger = False
        self._link, self._traps = Link(team.group), ExitStack()
        #: One that this rank has found by itself, outside its call.
        self._trouble: Setback | None = None
        self._caller_has_written = False

    def take_turn(self, branch: Branch, outline: Outline, habits: Habits, *, traps: bool, share: bool) -> Any:
        """Make the call if it is this rank's turn, and return its pending result.

        Args:
            traps: Whether it is expected to change any slot.
            share: Whether all ranks get all kept tensors as the round begins.
        """
        group, index = self.team.group, len(self.turns)
        self._leave_the_caller()
        if group.rank == index:
            branch.count_writes()
        before = Watch(root_of(self.team.model, branch.inputs))
        state, kept = Addresses(before), kept_among(before.tensors)
        if share and not index:
            share_all(kept)
            kept = []
        kept = kept_among([*kept, *(self._claim(x, index) for x in habits.written(state))])
        pending = [Pending.of(form, self._wait) for form in outline[1]]
        expected = habits.expected(state) if traps else {}
        turn = Turn(branch, outline, pending, before, state, habits, expected, kept)
        if group.rank > index and relayed_slots(expected):
            turn.receiver = Receiver(state, self._link, index)
        if group.rank == index:
            turn.make(self.team, self.turns, self._link)
        self.turns.append(turn)
        if len(self.turns) < group.size:
            before.count_writes()
            nodes = trappable_objects(before)
            nodes.update((key, node) for each in self.turns for key, (node, _) in each.expected.items())
            turn.trapped = set(nodes)
            self._traps.enter_context(trapping(list(nodes.values()), before, self._caller_uses))
        return unpack(Message(outline[0], pending))

    def _kept(self, owner: int, form: Form, held: Tensor | None) -> Kept:
        fields = {"group": self.team.group, "owner": owner, "held": held, "wait": self._wait}
        return Kept.like(form.empty("meta"), form.device, False, number=next(self.numbers), **fields)

    def _claim(self, tensor: Tensor, owner: int) -> Tensor:
        """Leave a tensor that all ranks have to the one whose call will modify it."""
        kept = self._kept(owner, Form.of(tensor), tensor.detach() if self.team.group.rank == owner else None)
        try:
            become(tensor, kept)
        except RuntimeError:
            self._trouble = self.team.setback("it modifies a tensor of which there is a view")
            return kept
        return tensor

    def _caller_uses(self, node: Any, key: Any, *_: bool) -> None:
        is_strange = not (is_container(node) or type(node) in self._familiar)
        if is_strange and self.turns[-1].before.paths.get(id(node), (HOOKS,))[0] != HOOKS:
            self.has_met_a_stranger = True
        for turn in self.turns:
            if self.has_met_a_stranger or (
                id(node) in turn.expected and turn.expected[id(node)][1].covers(key)
            ):
                self._wait()
                break
            turn.used[id(node), key] = node

    def _leave_the_caller(self) -> None:
        self._traps.close()
        if 0 < len(self.turns) < self.team.group.size and self.turns[-1].before.written():
            self._caller_has_written = True

    def meet(self) -> Setback | None:
        """Exchange the accounts, and come to the same verdict on all ranks. Nothing is applied yet."""
        model, group, within, everyone = self.team
        self._leave_the_caller()
        for turn in self.turns:
            if turn.receiver:
                turn.receiver.drain()
        self._link.flush()
        is_in_step = self._exchange_accounts()
        finish_check(within.name, everyone, model)
        if not is_in_step:
            return self._worst(self.team.setback(OUT_OF_STEP, is_final=True))
        setback = self._judge() or self._trouble
        has_state = any(x.account.updates or x.account.written or x.expected or x.kept for x in self.turns)
        if has_state or everyone.size > group.size:
            setback = self._worst(setback)
        if setback and not setback.is_final:
            obstacle = self._obstacle()
            final = setback._replace(reason=f"{setback.reason}, and {obstacle}", is_final=True)
            setback = self._worst(final if obstacle else setback)
        return setback

    def _exchange_accounts(self) -> bool:
        """Whether all ranks have come to the same call."""
        group, counts = self.team.group, set()
        for owner in range(group.size):
            turn = self.turns[owner] if owner < len(self.turns) else None
            own = pack((len(self.turns), turn and turn.account)) if group.rank == owner else None
            count, account = unpack(broadcast_message(own, owner, group))
            counts.add(count)
            if turn and account:
                turn.account = account
        return len(counts) == 1

    def _worst(self, own: Setback | None) -> Setback | None:
        heard = gather_bytes(Topic.TEXT, pickle.dumps(own) if own else b"", self.team.everyone.ranks)
        setbacks: list[Setback] = [pickle.loads(data) for data in heard if data]
        return max(
            setbacks, key=lambda x: (x.reason == OUT_OF_STEP, x.is_final, bool(x.mistakes)), default=None
        )

    def _judge(self) -> Setback | None:
        """As far as this rank can tell. The calls after one that has failed don't count."""
        setbacks = (turn.account.setback for turn in self.turns)
        if final := next((each for each in setbacks if each and each.is_final), None):
            return final
        for owner, (turn, rank) in enumerate(zip(self.turns, self.team.group.ranks)):
            account = turn.account
            if setback := self._mistake(owner) or account.setback:
                return setback
            if account.failure and any(each.expected for each in self.turns[:owner]):
                return Setback(f"it raised {account.failure.name}", rank)  # perhaps for a proxy in the state
            try:
                self._read_account(owner)
            except Diverged as error:
                return Setback(str(error), rank)
            if turn.trapped and turn.updates:
                turn.used.update((update.slot, update.node) for update in updates_since(turn.before))
            if turn.trapped and (early := turn.used_too_early(turn.updates)):
                reason = _too_early(turn.state.name(*early[:2]))
                mistake = owner, turn.state.of(early.node), early.key, False
                return Setback(reason, rank, is_final=True, mistakes=[mistake])
            if account.failure:
                spoilers = (each.account.setback for each in self.turns[owner + 1 :] if each.account.written)
                return next(filter(None, spoilers), None)
            if account.result is None or outline_of(account.result) != turn.outline:
                return Setback(_MISSHAPEN, rank, is_final=True)
        return None

    def _mistake(self, owner: int) -> Setback | None:
        if (foresight := self.turns[owner].foresight) is None:
            return None
        earlier = self.turns[:owner]
        found = foresight.mistakes([x.updates for x in earlier], [x.account.stayed for x in earlier])
        if not found:
            return None
        name = earlier[found[0][0]].state.name(*found[0][1][:2])
        mistakes = [(i, earlier[i].state.of(x.node), x.key, type(x.value) in (int, bool)) for i, x in found]
        return self.team.setback(f"it depends on what an earlier branch leaves in {name}", mistakes=mistakes)

    def _read_account(self, owner: int) -> None:
        turn, account = self.turns[owner], self.turns[owner].account
        turn.written = [turn.state.at(address) for address, _ in account.written]
        if account.updates:
            held = turn.held if self.team.group.rank == owner else [None] * len(account.forms)
            kept = [self._kept(owner, form, value) for form, value in zip(account.forms, held)]
            turn.updates = turn.state.unpack(account.updates, kept)

    def _obstacle(self) -> str | None:
        """Why the calls can't be made again, if they can't."""
        if self._caller_has_written:
            return "the caller has modified its input or the model's tensors in place since"
        try:
            if all(intact for _, intact in self._spoiled()):
                return None
        except Diverged as error:
            return str(error)
        return "no rank has the earlier values of a tensor that was modified in place"

    def _spoiled(self) -> list[tuple[Tensor, list[int]]]:
        """Each tensor whose earlier values a rank has lost, with the ranks that still have them."""
        found: dict[int, tuple[Tensor, list[int]]] = {}
        for owner, turn in enumerate(self.turns):
            for x in (turn.state.at(address) for address, has_copy in turn.account.written if not has_copy):
                holders = [x.owner] if is_waiting(x) else range(self.team.group.size)
                holders = found[id(x)][1] if id(x) in found else holders
                found[id(x)] = x, [rank for rank in holders if rank != owner]
        return list(found.values())

    def apply(self) -> None:
        """Give all ranks the calls' changes and results, and raise the error of one that has failed."""
        for owner, (turn, rank) in enumerate(zip(self.turns, self.team.group.ranks)):
            turn.habits.note(turn.state, turn.updates, turn.written)
            for update in turn.updates:
                update.apply()
            if turn.account.failure:
                for later in self.turns[owner + 1 :]:
                    later.take_back_writes()
                raise turn.account.failure.error(rank, "its branch of cfg_parallel")
            assert turn.account.result is not None
            _fill(turn, turn.account.result)

    def repeat(self, call: Callable[[Branch], Any]) -> None:
        """Make the calls on all ranks, each from the state that the caller had given it."""
        for turn in self.turns:
            turn.take_back_writes()
        spoiled = self._spoiled()
        share_all([tensor for turn in self.turns for tensor in turn.kept])
        for tensor, intact in spoiled:
            tensor.data.copy_(broadcast_tree(tensor.detach(), intact[0], self.team.group))
        by_the_caller: list[list[Update]] = []
        for turn in reversed(self.turns):
            by_the_caller.insert(0, updates_since(turn.before))
            turn.before.restore_contents()
        try:
            for turn in self.turns:
                result = self._again(turn, call)
                for update in by_the_caller.pop(0):
                    update.apply()
                if outline_of(result) != turn.outline:
                    raise RuntimeError(f"cfg_parallel has made a call again, but {_MISSHAPEN}")
                _fill(turn, result)
        finally:
            for update in (update for updates in by_the_caller for update in updates):
                update.apply()

    def _again(self, turn: Turn, call: Callable[[Branch], Any]) -> Message:
        """Only now is it known what the call changes."""
        if not turn.trapped:
            return pack(turn.branch.again(call))
        before = Watch(root_of(self.team.model, turn.branch.inputs))
        before.copy_inference_tensors()
        result = pack(turn.branch.again(call))
        claimed = set(map(id, turn.kept))  # to use one of these is to wait
        written = [x for x in (*before.written(), *before.refilled()) if id(x) not in claimed]
        early = turn.used_too_early(updates_since(before), written)
        own = early and self.team.setback(_too_early(Addresses(before).name(*early[:2])), is_final=True)
        if setback := self._worst(own or None):
            raise setback.error()
        return result


def _fill(turn: Turn, result: Message) -> None:
    for pending, tensor in zip(turn.pending, result.tensors):
        pending.fill(tensor)


def _too_early(name: str) -> str:
    return (
        f"the caller has used {name} before its new value had arrived, or could have (a step cache that "
        "wraps the whole model counts as the caller, unless it is enabled before the passes)"
    )
