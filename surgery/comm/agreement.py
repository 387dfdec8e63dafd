"""Making sure that the ranks are about to do the same thing."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from surgery._names import by_ranks
from surgery._tree import find
from surgery.comm.collectives import broadcast
from surgery.comm.device import default_generators
from surgery.comm.facts import call_text, input_values, weight_values
from surgery.comm.group import Group, Ranks
from surgery.comm.messages import bytes_of, digest, gather_numbers, gather_text
from surgery.comm.waiting import PeerLost
from surgery.comm.world import position, settings

# The calls that drew noise, after which this rank got its own stream back.
_hidden_draws = Counter[str]()


@contextmanager
def lockstep(name: str, inputs: tuple[Any, Any], group: Group, model: Any) -> Iterator[None]:
    """Check that all ranks call ``name`` on tensors of the same shapes, and let them draw the same noise.

    Inside, every rank's generators continue the first rank's stream. A rank that was seeded
    differently gets its own stream back afterwards.

    Args:
        inputs: The positional and the keyword arguments.
        model: If it is a module, debugging compares its weights.
    """
    if group.size == 1:
        yield
        return
    generators, debug = generators_of(inputs), settings().debug
    with roll_call(name, group.ranks):
        call = call_text(name, inputs) + ", debugging" * debug
        streams = agree({"what they call": call}, group, note=noise_digest(generators))
    if debug:
        weights = weight_values(model, group.ranks) if isinstance(model, nn.Module) else {}
        agree(input_values(name, *inputs, group.ranks) | weights, group)

    own = [generator.get_state() for generator in generators]
    if len(set(streams)) > 1:
        for generator, state in zip(generators, own):
            generator.set_state(broadcast(state.clone(), 0, group).clone())
    try:
        yield
    finally:
        if streams[group.rank] != streams[0]:
            _hidden_draws["calls"] += noise_digest(generators) != streams[0]
            for generator, state in zip(generators, own):
                generator.set_state(state)


@contextmanager
def roll_call(name: str, ranks: Ranks) -> Iterator[None]:
    """Goes round the first message of a call, which is lost if a rank does not make that call."""
    try:
        yield
    except PeerLost as error:
        raise PeerLost(
            f"rank {position()[0]} called {name}, but not all of ranks {list(ranks)} did. "
            f"Every rank must make the same calls.\n{error}"
        ) from error.__cause__


def agree(
    facts: Mapping[str, str], group: Group, *, teams: Sequence[Ranks] | None = None, note: int = 0
) -> Sequence[int]:
    """Raise on every rank of ``group`` unless all have the same ``facts``, and name the first difference.

    With ``teams``, only the ranks within each have to agree. It returns each rank's ``note``.
    """
    text = json.dumps(facts, sort_keys=True)
    digests, notes = zip(*gather_numbers([digest(text.encode()), note], group))
    by_rank = dict(zip(group.ranks, digests))
    for team in [group.ranks] if teams is None else teams:
        if len({by_rank.get(rank) for rank in team}) > 1:
            everyone = dict(zip(group.ranks, map(json.loads, gather_text(json.dumps(facts), group))))
            raise RuntimeError(_difference({rank: everyone[rank] for rank in team}))
    return notes


def _difference(facts: Mapping[int, Mapping[str, str]]) -> str:
    subjects = dict.fromkeys(subject for own in facts.values() for subject in own)
    first, *others = (s for s in subjects if len({own.get(s) for own in facts.values()}) > 1)
    lines = by_ranks((rank, own.get(first, "has no such thing")) for rank, own in facts.items())
    more = f" (and on {len(others)} more)" if others else ""
    return "\n  ".join([f"the ranks disagree on {first}{more}:", *lines])


def generators_of(inputs: Any) -> list[torch.Generator]:
    """The generators that a call on ``inputs`` may draw from."""
    defaults = default_generators(tensor.device for tensor in find(Tensor, inputs))
    return [*defaults, *find(torch.Generator, inputs)]


def noise_digest(generators: Sequence[torch.Generator]) -> int:
    return digest(b"".join(bytes_of(generator.get_state()) for generator in generators))


def noise_mark(generators: Sequence[torch.Generator]) -> tuple[int, int]:
    """Changes with any draw, also with one from the first rank's stream."""
    return noise_digest(generators), _hidden_draws["calls"]
