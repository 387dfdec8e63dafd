"""``ring``: shard a transformer's sequence, and pass keys and values round the ranks."""

from dataclasses import dataclass

from surgery.passes._sequence import SequencePass
from surgery.registry import register_pass


@register_pass("ring")
@dataclass(frozen=True)
class RingPass(SequencePass):
    """Each rank keeps its queries, and attends to one rank's keys at a time while the next arrive."""

    axes = ("ring",)
    label = "Reshard(ring: keys and values travel round the ranks during attention)"
