"""What one pass did to a model."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from surgery.display.units import quantity
from surgery.rewrite.replicated import Replicated

_MOST_PATHS = 4
_NOT_SHARED = "no work was shared"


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
    #: Reason -> how many calls every rank made in full.
    unshared: Counter[str] = field(default_factory=Counter)
    strict: bool = field(default=False, repr=False)
    #: The largest tensors that were whole on every rank.
    replicated: Replicated = field(default_factory=Replicated)
    #: A kind of call -> how it is computed, for a pass that chooses by measuring.
    choices: dict[str, str] = field(default_factory=dict)
    #: What the pass keeps between calls -> its bytes on this rank.
    kept: dict[str, int] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, object]) -> None:
        not_released = {"unshared": Counter(), "replicated": Replicated(), "choices": {}, "kept": {}}
        vars(self).update(not_released | state)

    def shared_work(self, how: str | None = None) -> None:
        """Record a call whose work the pass has spread over the ranks."""
        if how or self.last_call == _NOT_SHARED:
            self.last_call = how

    def shared_no_work(self, reason: str) -> None:
        """Record a call of which every rank does all the work, and raise if ``strict``.

        All ranks must come to the same verdict. The reason should have no sizes in it, since each is kept.
        """
        self.last_call = _NOT_SHARED
        self.unshared[reason] += 1
        if self.strict:
            raise RuntimeError(
                f"{self.name} shares no work in this call, which strict=True forbids: {reason}"
            )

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
            *(f"{kind}: {choice}" for kind, choice in self.choices.items()),
            *(f"keeps {quantity(size, 'B')} of {what}" for what, size in self.kept.items()),
            *([f"last call: {self.last_call}"] if self.last_call else []),
            *(f"shared no work {count}x: {reason}" for reason, count in self.unshared.most_common()),
            *(f"gathered {count}x for {op} in {path}" for (path, op), count in self.gathers.most_common()),
            *(f"whole on every rank: {tensor}" for tensor in self.replicated),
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
