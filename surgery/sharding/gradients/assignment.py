"""Which gradients travel together, and between which ranks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from surgery._digest import digest
from surgery.comm.group import Group, Role
from surgery.sharding.blocks import Blocks
from surgery.sharding.subclass import ShardedTensor, layouts_of

_form = attrgetter("shape", "dtype", "device")


class Groups(NamedTuple):
    """The ranks that hold the same values of a weight, on connections that carry only gradients."""

    #: For one that no pass has split.
    whole: Group
    #: For one that ``tensor_parallel`` has split.
    split: Group
    #: Those among which ``shard_weights`` has split one.
    sharded: Group


@dataclass(frozen=True)
class Options:
    dtype: torch.dtype | None = None
    bucket_bytes: int = 25 << 20


class Member(NamedTuple):
    """A weight whose gradient is summed. ``position`` is its place among those that need one."""

    position: int
    name: str
    group: Group
    ranks: frozenset[int]
    dtype: torch.dtype
    #: Whether it is fully sharded, so that each rank needs only its shard of the sum.
    scatters: bool
    bucket: int


@dataclass
class Assignment:
    """It follows from the weights' forms alone, so all ranks come to the same one.

    Attributes:
        buckets: Each lists indices of ``members``.
        others: The names of the weights of other libraries' classes, which are left out.
        summary: Differs between ranks whose weights do.
        used: The members that have ever had a term. A bucket waits for these, or at first for all.
    """

    key: Any
    members: list[Member]
    buckets: list[list[int]]
    others: list[str]
    summary: str
    used: set[int] = field(default_factory=set)


def key_of(weights: Sequence[Tensor]) -> Any:
    """All that an assignment depends on."""
    layouts = [layouts_of(weight) for weight in weights if type(weight) is ShardedTensor]
    return list(map(type, weights)), list(map(_form, weights)), layouts


def assign(
    model: nn.Module, weights: Sequence[Tensor], groups: Groups, options: Options, blocks: Blocks | None
) -> Assignment:
    """Buckets fill from the model's end, where a backward pass begins. A block's shards make one."""
    block_of = {id(x): at for at, block in enumerate(blocks.weights() if blocks else ()) for x in block}
    positions = {id(weight): position for position, weight in enumerate(weights)}
    members: list[Member] = []
    buckets: dict[Any, list[int]] = defaultdict(list)
    numbers: dict[Any, int] = {}
    filled: dict[Any, tuple[int, int]] = defaultdict(lambda: (0, 0))
    others, forms = [], []
    for name, weight in reversed(list(model.named_parameters())):
        if id(weight) not in positions:
            continue
        if type(weight) not in (Tensor, nn.Parameter, ShardedTensor) or weight.layout is not torch.strided:
            others += [] if nn.parameter.is_lazy(weight) else [name]
            continue
        layouts = layouts_of(weight)
        forms.append((name, weight.shape, weight.dtype, [(x.dim, x.bounds, x.outer) for x in layouts]))
        roles, scatters = {layout.group.role for layout in layouts}, id(weight) in block_of
        group = groups.sharded if scatters else groups.split if Role.FEATURES in roles else groups.whole
        if group.size == 1 or (Role.WEIGHTS in roles and not scatters):
            continue
        dtype = options.dtype if options.dtype and weight.is_floating_point() else weight.dtype
        kind: Any = block_of.get(id(weight)), group, weight.dtype, weight.device
        count, size = filled[kind]
        if size and not scatters and size + weight.numel() * dtype.itemsize > options.bucket_bytes:
            count, size = count + 1, 0
        filled[kind] = count, size + weight.numel() * dtype.itemsize
        buckets[kind, count].append(len(members))
        number = numbers.setdefault((kind, count), len(numbers))
        ranks = frozenset(group.ranks)
        members.append(Member(positions[id(weight)], name, group, ranks, dtype, scatters, number))
    summary = f"{len(forms)} weights, whose names, shapes and layouts have the checksum "
    summary += f"{digest(repr(forms).encode()):014x}"
    return Assignment(key_of(weights), members, list(buckets.values()), others, summary)
