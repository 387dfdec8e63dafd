"""Raising on all ranks if they hold different values, and naming the first."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from surgery._digest import digest
from surgery._names import by_ranks
from surgery.comm.fingerprints import Entries, Fingerprint
from surgery.comm.group import Ranks
from surgery.comm.host import Topic, gather_bytes

_MISSING = Fingerprint("has no such thing")


class Disagreement(RuntimeError):
    """All ranks raise it at the same point, so the job can go on."""


def check_equal(
    texts: Mapping[str, str], ranks: Ranks, *, teams: Sequence[Ranks] | None = None, if_present: bool = False
) -> None:
    """Raise on all ``ranks`` unless they have the same ``texts``, and name the first difference.

    The keys say what the texts are about. With ``teams``, only the ranks within each have to agree. With
    ``if_present``, a rank may lack an entry that others have.
    """
    entries = {subject: Fingerprint(text) for subject, text in texts.items()}
    check_alike(entries, ranks, teams=teams, if_present=if_present)


def check_alike(
    entries: Entries,
    ranks: Ranks,
    *,
    teams: Sequence[Ranks] | None = None,
    if_present: bool = False,
    advice: str = "",
    exactly: bool = False,
) -> None:
    """As ``check_equal``, but rounding is no difference unless ``exactly``."""
    teams = [ranks] if teams is None else teams
    by_shard: dict[str, list[tuple[str, str]]] = defaultdict(list, {"": []})
    for subject, x in entries.items():
        by_shard[x.shard if x else ""].append((subject, x.text if x else ""))
    own = {shard: digest(repr(sorted(texts)).encode()) for shard, texts in by_shard.items()}
    checksums = _gather(own, ranks)
    if all(_agree([checksums[rank] for rank in team]) for team in teams):
        return
    everyone = _gather(entries, ranks)
    for team in teams:
        if difference := _difference({rank: everyone[rank] for rank in team}, exactly, if_present):
            raise Disagreement(f"{difference}\n{advice}".strip())


def _gather(table: Mapping[str, Any], ranks: Ranks) -> dict[int, dict[str, Any]]:
    gathered = gather_bytes(Topic.TEXT, json.dumps(table).encode(), ranks)
    parsed = {data: json.loads(data) for data in set(gathered)}
    return dict(zip(ranks, map(parsed.__getitem__, gathered)))


def _agree(checksums: Sequence[Mapping[str, int]]) -> bool:
    pairs = {pair for own in checksums for pair in own.items()}
    return len(pairs) == len(dict(pairs))


def _difference(tables: Mapping[int, Mapping[str, Any]], exactly: bool, if_present: bool) -> str | None:
    def held(subject: str) -> list[Fingerprint | None]:
        fields = (own.get(subject, None if if_present else _MISSING) for own in tables.values())
        return [x and Fingerprint(*x) for x in fields]

    subjects = dict.fromkeys(subject for own in tables.values() for subject in own)
    if not (different := [subject for subject in subjects if _differ(held(subject), exactly)]):
        return None
    first, *others = different
    texts = ((rank, x.text + " in its shard" * bool(x.shard)) for rank, x in zip(tables, held(first)) if x)
    more = f" (and on {len(others)} more)" if others else ""
    return "\n  ".join([f"the ranks disagree on {first}{more}:", *by_ranks(texts)])


def _differ(held: Sequence[Fingerprint | None], exactly: bool) -> bool:
    firsts: dict[str, Fingerprint] = {}
    return not all(firsts.setdefault(x.shard, x).is_like(x, exactly) for x in held if x)
