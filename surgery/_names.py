"""Parts of error messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

_MOST_LISTED = 12


def unknown(what: str, name: object, valid: Iterable[str], where: str = "") -> ValueError:
    """The error for a ``name`` that is not among ``valid``, with the nearest ones that are."""
    names = sorted(set(valid))
    message = f"unknown {what} {name!r}{where}."
    if nearest := get_close_matches(str(name).strip().lower(), names):
        return ValueError(f"{message} Did you mean {' or '.join(map(repr, nearest))}?")
    if not names:
        return ValueError(message)
    more = ", ..." if len(names) > _MOST_LISTED else "."
    return ValueError(f"{message} Choose from {', '.join(map(repr, names[:_MOST_LISTED]))}{more}")


def rank_list(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def by_ranks(texts: Iterable[tuple[int, str]]) -> list[str]:
    """A line for each distinct text, after the ranks that have it."""
    ranks: dict[str, list[int]] = {}
    for rank, text in texts:
        ranks.setdefault(text, []).append(rank)
    return [f"{rank_list(sorted(listed))}: {text}" for text, listed in ranks.items()]
