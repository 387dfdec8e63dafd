"""What the passes did to a model."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

_MOST_PATHS = 4


@dataclass
class PassReport:
    """One pass on one model. Paths start at that model, which is at ``target`` in the object asked."""

    name: str
    mesh: str
    target: str = ""
    #: Path of a module or method -> what was done to it.
    matched: dict[str, str] = field(default_factory=dict)
    #: Path -> why it was left alone.
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    #: (Module path, operation) -> how often this rank gathered for lack of a rule.
    gathers: Counter[tuple[str, str]] = field(default_factory=Counter)
    #: How the latest call was spread, for a pass that decides call by call.
    last_call: str | None = None

    def details(self) -> list[str]:
        return [
            *_grouped(self.matched),
            *(f"skipped, {line}" for line in _grouped(self.skipped)),
            *(f"note: {note}" for note in self.notes),
            *([f"last call: {self.last_call}"] if self.last_call else []),
            *(f"gathered {count}x for {op} in {path}" for (path, op), count in self.gathers.most_common()),
        ]

    def __str__(self) -> str:
        title = f"{self.target}: {self.name}" if self.target else self.name
        return "\n  ".join([f"{title} on {self.mesh}", *self.details()])


@dataclass(frozen=True, repr=False)
class Report:
    """What matched, what was skipped and why, and which operations had to gather so far."""

    passes: tuple[PassReport, ...]

    @property
    def gathers(self) -> Counter[tuple[str, str]]:
        return sum((entry.gathers for entry in self.passes), Counter())

    def __repr__(self) -> str:
        if not self.passes:
            return "no passes applied"
        return "\n".join([*map(str, self.passes), f"fallback gathers: {self.gathers.total()}"])


def _grouped(descriptions: dict[str, str]) -> Iterator[str]:
    for description in dict.fromkeys(descriptions.values()):
        paths = [path or "(the model)" for path, text in descriptions.items() if text == description]
        more = f" and {len(paths) - _MOST_PATHS} more" if len(paths) > _MOST_PATHS else ""
        yield f"{description}: {', '.join(paths[:_MOST_PATHS])}{more}"
