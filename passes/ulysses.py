"""``ulysses``: shard a transformer's sequence, and its attention by heads."""

from dataclasses import dataclass, field

from surgery.passes._sequence import SequencePass
from surgery.registry import register_pass


@register_pass("ulysses")
@dataclass(frozen=True)
class UlyssesPass(SequencePass):
    """An all-to-all gives each rank all tokens of some heads, and another brings the result back.

    Args:
        heads: The most heads that a rank attends at a time, while the next ones and the last ones' results
            travel. By default it exchanges and attends all of its share at once.
    """

    axes = ("ulysses",)
    label = "Reshard(ulysses: all-to-all from sequence to heads before attention, and back after)"

    heads: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.heads is not None and self.heads < 1:
            raise ValueError(f"option 'heads' of ulysses must be at least 1, not {self.heads}")
