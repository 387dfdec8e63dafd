"""What one pass did to a model."""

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
    #: Path -> class name, for every module as the pass found it, and as it left it.
    before: dict[str, str] = field(default_factory=dict, repr=False)
    after: dict[str, str] = field(default_factory=dict, repr=False)

    def details(self) -> list[str]:
        return [
            *_grouped(self.matched),
            *(f"skipped, {line}" for line in _grouped(self.skipped)),
            *self.remarks(),
        ]

    def remarks(self) -> list[str]:
        """The details that the module tree does not show."""
        return [
            *(f"note: {note}" for note in self.notes),
            *([f"last call: {self.last_call}"] if self.last_call else []),
            *(f"gathered {count}x for {op} in {path}" for (path, op), count in self.gathers.most_common()),
        ]

    @property
    def title(self) -> str:
        return f"{self.target}{': ' * bool(self.target)}{self.name} on {self.mesh}"

    def __str__(self) -> str:
        return "\n  ".join([self.title, *self.details()])


def _grouped(descriptions: dict[str, str]) -> Iterator[str]:
    for description in dict.fromkeys(descriptions.values()):
        paths = [path or "(the model)" for path, text in descriptions.items() if text == description]
        more = f" and {len(paths) - _MOST_PATHS} more" if len(paths) > _MOST_PATHS else ""
        yield f"{description}: {', '.join(paths[:_MOST_PATHS])}{more}"
