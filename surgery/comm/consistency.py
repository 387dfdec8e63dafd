"""Making sure that the ranks are about to do the same thing, with the same random numbers."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surgery._device import default_generators
from surgery._digest import digest
from surgery._names import by_ranks
from surgery._rng import rng_digest
from surgery._scopes import setting
from surgery._tree import find
from surgery.comm.descriptions import call_text, input_values, weight_values
from surgery.comm.group import Group, Ranks
from surgery.comm.host import HostGroup, Topic, all_equal, gather_bytes
from surgery.comm.waiting import PeerLost
from surgery.comm.world import has_peers, position, settings

#: The attribute in which an object keeps a ``Callers`` for each of its methods that several passes spread.
CALLERS = "_surgery_callers"


class Callers(NamedTuple):
    """The ranks that call a method together, along the axes of all passes that take part in it."""

    ranks: Ranks
    #: Those among them that run the same branch of classifier-free guidance.
    branch: Ranks


class _OpenCheck(NamedTuple):
    ranks: frozenset[int]
    generators: Sequence[torch.Generator]

    def covers(self, group: Group, generators: Sequence[torch.Generator]) -> bool:
        return self.ranks.issuperset(group.ranks) and {*map(id, generators)} <= {*map(id, self.generators)}


_open: ContextVar[_OpenCheck | None] = ContextVar("consistency_check", default=None)
# Counts the calls that used the first rank's RNG state, after which this rank got its own back.
_hidden_rng_uses = Counter[str]()


@contextmanager
def consistency_check(
    name: str, inputs: tuple[Any, Any], group: Group, owner: Any, *, one_branch: bool = False
) -> Iterator[None]:
    """Check that the ranks of ``group`` make the same call, and give them the same RNG state inside.

    The outermost check covers all the method's ``Callers``, so those inside it send nothing.

    Args:
        name: The dotted path of the method.
        inputs: Its positional and its keyword arguments.
        owner: The object that has the method. If it is a module, debugging compares its weights.
        one_branch: Leave out the ranks that run other branches of guidance, which are not making this call.
    """
    if (group.size == 1 and not one_branch) or not has_peers():
        yield
        return
    job, outer = settings(), _open.get()
    found = list(find((Tensor, torch.Generator), inputs))
    tensors = [x for x in found if isinstance(x, Tensor)]
    devices = dict.fromkeys(tensor.device for tensor in tensors)
    given = [x for x in found if not isinstance(x, Tensor)]
    generators = [*default_generators(devices), *given]
    if outer is not None and outer.covers(group, generators) and not job.debug:
        yield
        return

    job.note_devices(devices)
    ranks = group.ranks if outer is not None else _callers(name, group, owner, one_branch)
    call = call_text(name, tensors, given) + ", debugging" * job.debug + ", float32 sums" * job.float32_sums
    with first_message_of(name, ranks):
        states = compare_call(call, rng_digest(generators), ranks)
    if job.debug:
        weights = weight_values(owner, group.ranks) if isinstance(owner, nn.Module) else {}
        check_equal(input_values(name, *inputs, group.ranks) | weights, ranks, teams=_teams(group, ranks))
    with (
        setting(_open, _OpenCheck(frozenset(ranks), generators)),
        _first_ranks_rng(generators, states, ranks),
    ):
        yield


def compare_call(call: str, rng_state: int, ranks: Ranks) -> Sequence[int] | None:
    """The handshake of a consistency check. It returns each rank's ``rng_state``, if these differ."""
    if len(ranks) == 1:
        return None
    calls, states = HostGroup.of(ranks).handshake(Topic.CONSISTENCY_CHECK, digest(call.encode()), rng_state)
    if not all_equal(calls):
        check_equal({"what they call": call}, ranks)
    return None if all_equal(states) else states


@contextmanager
def first_message_of(name: str, ranks: Ranks) -> Iterator[None]:
    """Goes round the first message of a call, which is lost if a rank does not make that call."""
    try:
        yield
    except PeerLost as error:
        raise PeerLost(
            f"rank {position()[0]} called {name}, but not all of ranks {list(ranks)} did. "
            f"Every rank must make the same calls.\n{error}"
        ) from error.__cause__


def check_equal(texts: Mapping[str, str], ranks: Ranks, *, teams: Sequence[Ranks] | None = None) -> None:
    """Raise on all ``ranks`` unless they have the same ``texts``, and name the first difference.

    The keys say what the texts are about. With ``teams``, only the ranks within each have to agree.
    """
    own = json.dumps(texts, sort_keys=True).encode()
    checksums = dict(zip(ranks, gather_bytes(Topic.TEXT, str(digest(own)).encode(), ranks)))
    for team in [ranks] if teams is None else teams:
        if len({checksums[rank] for rank in team}) > 1:
            everyone = dict(zip(ranks, gather_bytes(Topic.TEXT, json.dumps(texts).encode(), ranks)))
            raise RuntimeError(_difference({rank: json.loads(everyone[rank]) for rank in team}))


def rng_mark(generators: Sequence[torch.Generator]) -> tuple[int, int]:
    """Changes with any use of the generators, also with one that a consistency check has taken back."""
    return rng_digest(generators), _hidden_rng_uses["calls"]


def _callers(name: str, group: Group, owner: Any, one_branch: bool) -> Ranks:
    if (callers := getattr(owner, "__dict__", {}).get(CALLERS, {}).get(name.rpartition(".")[2])) is None:
        return group.ranks
    ranks: Ranks = callers.branch if one_branch else callers.ranks
    return ranks if set(ranks).issuperset(group.ranks) else group.ranks


def _teams(group: Group, ranks: Ranks) -> list[Ranks]:
    """The counterparts of ``group`` on all ``ranks``."""
    gathered = gather_bytes(Topic.TEXT, json.dumps(group.ranks).encode(), ranks)
    return [tuple(json.loads(team)) for team in dict.fromkeys(gathered)]


@contextmanager
def _first_ranks_rng(
    generators: Sequence[torch.Generator], states: Sequence[int] | None, ranks: Ranks
) -> Iterator[None]:
    """Inside, all ranks continue from the first one's state. Those that had another get it back."""
    if states is None:
        yield
        return
    host, own = HostGroup.of(ranks), [generator.get_state() for generator in generators]
    firsts = host.broadcast(torch.cat(own), 0).split([len(state) for state in own])
    if states[host.rank] == states[0]:
        yield
        return
    for generator, state in zip(generators, firsts):
        generator.set_state(state.clone())
    try:
        yield
    finally:
        _hidden_rng_uses["calls"] += rng_digest(generators) != states[0]
        for generator, state in zip(generators, own):
            generator.set_state(state)


def _difference(texts: Mapping[int, Mapping[str, str]]) -> str:
    subjects = dict.fromkeys(subject for own in texts.values() for subject in own)
    first, *others = (s for s in subjects if len({own.get(s) for own in texts.values()}) > 1)
    lines = by_ranks((rank, own.get(first, "has no such thing")) for rank, own in texts.items())
    more = f" (and on {len(others)} more)" if others else ""
    return "\n  ".join([f"the ranks disagree on {first}{more}:", *lines])
