"""Attending a few heads at a time, while the next ones arrive and the results of the last ones leave."""

from collections.abc import Callable, Sequence

from torch import Tensor

from surgery.comm.group import Group
from surgery.comm.overlap import Exchange
from surgery.sharding.attention.reshard import Reshard


def attend_in_rounds(
    rounds: Sequence[Reshard],
    group: Group,
    attend: Callable[[Reshard, Tensor, Tensor, Tensor], Tensor],
    shards: Sequence[Tensor],
) -> Tensor:
    """This rank's shard of the result. ``attend(round, query, key, value)`` gives one round's output.

    One exchange at most is under way in each direction. The backward pass is the mirror image.
    """
    arriving, leaving = Exchange(shards, rounds[0].schedule, group), None
    blocks: Sequence[Tensor] = ()
    total: Sequence[Tensor] = ()
    for this, following in zip(rounds, [*rounds[1:], None]):
        query, *arrived = arriving.finish()
        blocks = blocks or arrived
        if following:
            arriving = Exchange(shards, following.schedule, group, after=arriving)
        out = attend(this, query, *blocks)
        blocks = blocks if following and following.keeps_keys else ()
        behind = query if query.requires_grad else None
        del query, arrived  # so that only one round is alive when the next is unpacked
        total = leaving.finish(total) if leaving else total
        leaving = Exchange([out], this.way_back(out), group, behind=behind)
        del out, behind
    assert leaving is not None
    return leaving.finish(total)[0]
