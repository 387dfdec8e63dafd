"""``ulysses``: shard a transformer's sequence, and its attention by heads."""

from dataclasses import dataclass

from surgery.passes._sequence import SequencePass
from surgery.registry import register_pass


@register_pass("ulysses")
@dataclass(frozen=True)
class UlyssesPass(SequencePass):
    """An all-to-all gives each rank all tokens of some heads, and another brings the result back."""

    axes = ("ulysses",)
    label = "Reshard(ulysses: all-to-all from sequence to heads before attention, and back after)"
