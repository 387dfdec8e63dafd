"""Error messages for mistyped names."""

from collections.abc import Iterable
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
