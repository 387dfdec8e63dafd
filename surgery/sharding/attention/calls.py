"""Running a call of a kernel that torch knows nothing of on each rank's heads, samples or queries."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surgery._meta import Geometry, dense_meta
from surgery._tree import ATOMS, map_operands, map_result, operands
from surgery.comm.group import Role
from surgery.sharding.attention.grid import has_whole_groups, key_heads_of
from surgery.sharding.attention.tokens import attend_on_tokens, leader_of
from surgery.sharding.entry import shard_evenly
from surgery.sharding.fallback import context_of
from surgery.sharding.layout import Layout
from surgery.sharding.spec import latest
from surgery.sharding.subclass import DistributedTensor, ShardedTensor, nesting_of
from surgery.sharding.tensor import full_tensor, local_shard, own_shard, replicated, rerouted, settled, wrap

BATCH, HEADS, KEY_HEADS, QUERIES, KEYS = "bhgst"


@dataclass(frozen=True)
class AttentionCall:
    """The call ``kernel(**arguments)``, with a letter for each dim of its tensors.

    ``b`` is the batch, ``h`` the heads, ``g`` the key heads, ``s`` the queries and ``t`` the keys. Any other
    character is a dim that stays whole. As in broadcasting, the letters name a tensor's last dims.

    Attributes:
        name: For the report.
        operands: The dims of query, key and value, or of the tensors that pack them. The query comes first.
        options: The dims of the other arguments, which may be of size 1. A ``range`` counts as a vector.
            An argument that is in neither, and is more than numbers and strings, makes the call gather.
        results: The dims of the first results. The others come back as None, unless they are empty tensors.
        splits: Which of ``b`` and ``s`` the kernel can be given a part of. It can always be given some heads.
    """

    name: str
    kernel: Callable[..., Any]
    arguments: dict[str, Any]
    operands: Mapping[str, str]
    results: Sequence[str]
    options: Mapping[str, str] = field(default_factory=dict)
    splits: str = ""

    def size(self, letter: str) -> int:
        """Packed keys have as many heads as the query."""
        for name, dims in self.operands.items():
            if letter in dims:
                return int(self.arguments[name].shape[dims.index(letter)])
        return self.size(HEADS)


def attend(call: AttentionCall) -> Any:
    """The one-device result of a call that has a distributed argument."""
    if (obstacle := _obstacle(call)) is not None:
        return call_gathered(f"{call.name} with {obstacle}", call.kernel, call.arguments)
    return _attend(call)


def call_gathered(
    operation: str, kernel: Callable[..., Any], arguments: dict[str, Any], written: Sequence[str] = ()
) -> Any:
    """Make the call on full tensors, and count it. Torch can't see which arguments are ``written`` to."""
    context_of((), arguments).record(operation)
    whole = map_operands(full_tensor, (), arguments)[1]
    result = kernel(**whole)
    given, copies = (operands(tuple(map(each.get, written)), {}) for each in (arguments, whole))
    for tensor, copy in zip(given, copies):
        if isinstance(tensor, DistributedTensor):
            tensor.detach().copy_(copy.detach())
    return result


def _obstacle(call: AttentionCall) -> str | None:
    """What keeps the call from being split. If it is invalid, the kernel then raises on every rank."""
    for name, value in call.arguments.items():
        if name not in call.operands and name not in call.options and not _is_constant(value):
            return name
    for name, dims in call.operands.items():
        if not isinstance(x := call.arguments[name], Tensor) or len(x.shape) != len(dims) or 0 in x.shape:
            return f"this {name}"
    sizes = {letter: call.size(letter) for letter in (HEADS, KEY_HEADS, *call.splits)}
    if sizes[HEADS] % sizes[KEY_HEADS]:
        return "these heads"
    for name, dims in (*call.operands.items(), *call.options.items()):
        if isinstance(x := call.arguments.get(name), Tensor):
            for letter, size in zip(reversed(dims), reversed(x.shape)):
                if size != sizes.get(letter, size) and (size != 1 or name in call.operands):
                    return f"this {name}"
    return None


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, (tuple, list)) else isinstance(value, ATOMS)


def _attend(call: AttentionCall) -> Any:
    """Split the call at the outermost level at which an operand is sharded, and go on with the shards."""
    tensors = {name: settled(call.arguments[name]) for name in call.operands}
    call = replace(call, arguments=call.arguments | tensors)
    if (leader := leader_of(list(tensors.values()))) is None:
        return _on_whole_operands(call)
    group = leader.group
    sharded = {name: x for name, x in tensors.items() if isinstance(x, ShardedTensor) and x.group == group}
    if group.size == 1:
        shards = {name: own_shard(x) for name, x in sharded.items()}
        return _attend(replace(call, arguments=call.arguments | shards))

    share = _share(call, sharded)
    is_alike = len(sharded) == 3 and len({x.dtype for x in sharded.values()}) == 1
    if is_alike and not group.level and share.home is not None and share.home[0] == QUERIES:
        out, result = _in_one_exchange(call, share, leader)
    else:
        own = share.take_all(call.arguments, {**call.operands, **call.options})
        result = _attend(replace(call, arguments=call.arguments | own | _sharded_again(call, own)))
        out = share.at_home(result if isinstance(result, Tensor) else result[0], call.results[0])
    if isinstance(result, Tensor):
        return out
    described = [share.joined(x, dims) for x, dims in zip(result[1:], call.results[1:])]
    rest = [x if isinstance(x, Tensor) and not x.numel() else None for x in result[len(call.results) :]]
    return out, *described, *rest


def _sharded_again(call: AttentionCall, own: Mapping[str, Any]) -> dict[str, Tensor]:
    """A move between the ranks of one level may gather the levels beneath. Those then share out the heads."""
    name, dims = next(iter(call.operands.items()))
    query, lost = (
        own[name],
        [each for each in nesting_of(call.arguments[name])[1:] if each.layout.group.size > 1],
    )
    if not lost or isinstance(query, ShardedTensor):
        return {}
    lost[0].context.record(f"{call.name} with a move across two mesh axes")
    for layout, context, _ in lost:
        query = shard_evenly(query, layout.group, dims.index(HEADS), context)
    return {name: query}


def _on_whole_operands(call: AttentionCall) -> Any:
    """A mask may still be sharded, or a weight that is gathered for each use anyway."""
    if not (spread := [x for x in operands((), call.arguments) if isinstance(x, DistributedTensor)]):
        return call.kernel(**call.arguments)
    for x in spread:
        if isinstance(x, ShardedTensor) and x.group.size > 1 and x.group.role is not Role.WEIGHTS:
            x.context.record(f"{call.name} with only its mask or bias sharded")
    return call.kernel(**map_operands(full_tensor, (), call.arguments)[1])


@dataclass(frozen=True)
class _Share:
    """Each rank takes the positions that ``layout`` gives it of the dims with that ``letter``.

    Attributes:
        served: The heads that one key head serves.
        like: The query, or else another operand that is sharded over the group.
        home: The letter and the layout that the output is moved to, if it does not stay.
    """

    letter: str
    layout: Layout
    served: int
    like: ShardedTensor
    home: tuple[str, Layout] | None = None

    def take_all(self, arguments: dict[str, Any], dims: Mapping[str, str]) -> dict[str, Any]:
        return {name: self._take(x, dims[name]) for name, x in arguments.items() if name in dims}

    def _take(self, x: Any, dims: str) -> Any:
        """An idle rank gets one position, so that it joins the collectives of the backward pass."""
        layout = self.layout
        if isinstance(x, range) and self.letter in dims:
            return x[slice(*layout.interval)] or x[:1]
        if isinstance(x, Tensor):
            if (dim := _dim_of(self.letter, dims, x)) is not None and x.shape[dim] == layout.size:
                return _filled(local_shard(x, layout.at(dim)), dim)
            if self.letter == HEADS and (dim := _dim_of(KEY_HEADS, dims, x)) is not None:
                is_broadcast = x.shape[dim] * self.served != layout.size
                return replicated(x, layout.group) if is_broadcast else _filled(self._for_heads(x, dim), dim)
        return map_result(partial(replicated, group=layout.group), x)

    def _for_heads(self, x: Tensor, dim: int) -> Tensor:
        """The key heads of this rank's heads. They are repeated if they would serve unequal numbers."""
        layout, served, group = self.layout, self.served, self.layout.group
        if not any(bound % served for bound in layout.bounds):
            bounds = tuple(bound // served for bound in layout.bounds)
            return local_shard(x, Layout(group, dim, bounds, layout.outer))
        wanted = [key_heads_of(heads, served) for heads in layout.intervals]
        start, stop = wanted[group.rank]
        own = x.spec.layout if isinstance(x, ShardedTensor) and x.group == group else None
        if isinstance(x, ShardedTensor) and own is not None and (own.dim, own.outer) == (dim, 1):
            part = rerouted(x, own.fetching(wanted))
        else:
            part = replicated(x, group).narrow(dim, start, stop - start)
        if has_whole_groups(layout.interval, served):
            return part
        return part.index_select(dim, torch.arange(*layout.interval, device=x.device) // served - start)

    def for_round(self, x: Any, dims: str, heads: slice, key_heads: int) -> Any:
        """Of what ``take_all`` gave, the part for some of this rank's heads, which have so many key heads."""
        first, count = self.layout.interval[0], self.layout.length
        start, stop = heads.start - first, heads.stop - first
        if isinstance(x, range) and HEADS in dims:
            return x[start:stop]
        if not isinstance(x, Tensor):
            return x
        if (dim := _dim_of(HEADS, dims, x)) is not None and x.shape[dim] == count:
            return x.narrow(dim, start, stop - start)
        if (dim := _dim_of(KEY_HEADS, dims, x)) is not None and x.shape[dim] > 1:
            one_each = torch.arange(start, stop, (stop - start) // key_heads, device=x.device)
            return x.index_select(dim, one_each // (count // x.shape[dim]))
        return x

    def joined(self, local: Any, dims: str) -> Any:
        """A result, from each rank's part of it."""
        if not isinstance(local, Tensor) or (dim := _dim_of(self.letter, dims, local)) is None:
            return None
        return self._wrap(local if self.layout.length else local.narrow(dim, 0, 0), self.layout.at(dim))

    def at_home(self, local: Tensor, dims: str) -> Tensor:
        out: Tensor = self.joined(local, dims)
        if self.home is None or (dim := _dim_of(self.home[0], dims, out)) is None:
            return out
        layout = self.home[1].at(dim)
        return self._wrap(local_shard(out, layout), layout)

    def _wrap(self, local: Tensor, layout: Layout) -> Tensor:
        shape = (*local.shape[: layout.dim], layout.size, *local.shape[layout.dim + 1 :])
        like = dense_meta(shape, local.dtype)
        return wrap(
            local, layout, like, self.like.context, latest(self.like.spec.inner_for(Geometry.of(like)))
        )


def _share(call: AttentionCall, sharded: Mapping[str, ShardedTensor]) -> _Share:
    """The operands stay where they are if the kernel allows it. Otherwise they move to the heads."""
    name, first = next(iter(sharded.items()))
    layout, group, heads = first.spec.layout, first.group, call.size(HEADS)
    letter, served = call.operands[name][layout.dim], heads // call.size(KEY_HEADS)
    if letter == HEADS:
        fair = layout.outer * -(-layout.period // group.size)
        is_fair = group.role is not Role.FEATURES or max(layout.lengths) <= fair
        needs_a_range = served > 1 or any(isinstance(x, range) for x in call.arguments.values())
        stays = is_fair and (layout.is_contiguous or not needs_a_range)
    elif letter == QUERIES:  # this takes all keys, so it is for those that are whole, or for too few heads
        stays = QUERIES in call.splits and (len(sharded) == 1 or heads < group.size)
    else:
        stays = letter in call.splits
    if stays:
        return _Share(letter, layout, served, first)
    home = None
    if letter in (BATCH, QUERIES) and group.role is not Role.FEATURES:
        home = letter, layout
    elif not group.level:
        home = QUERIES, Layout.even(group, 0, call.size(QUERIES))
    return _Share(HEADS, Layout.even(group, 0, heads), served, first, home)


def _in_one_exchange(call: AttentionCall, share: _Share, leader: ShardedTensor) -> tuple[Tensor, Any]:
    """Query, key and value move together. It returns the output, and the kernel's own result around it."""
    options, last = share.take_all(call.arguments, call.options), (-3, -2)
    moved = {name: _heads_and_tokens(dims) for name, dims in call.operands.items()}
    of_output, (start, stop) = _heads_and_tokens(call.results[0]), share.layout.interval
    extras: list[Sequence[Any]] = []

    def kernel(heads: slice, *tensors: Tensor) -> Tensor:
        own = {name: x.movedim(last, dims) for (name, dims), x in zip(moved.items(), tensors)}
        if heads.stop - heads.start < stop - start:
            for name, x in options.items():
                own[name] = share.for_round(x, call.options[name], heads, tensors[1].size(-3))
        result = _on_whole_operands(replace(call, arguments=call.arguments | options | own))
        if not isinstance(result, Tensor):
            extras.append(result[1:])
            result = result[0]
        return torch.movedim(result, of_output, last)

    tensors = [call.arguments[name].movedim(dims, last) for name, dims in moved.items()]
    out = attend_on_tokens(kernel, leader, tensors).movedim(last, of_output)
    if not extras[1:]:
        return out, (out, *extras[0]) if extras else out
    described = [_of_rounds(parts, dims, stop - start) for parts, dims in zip(zip(*extras), call.results[1:])]
    return out, (out, *described, *extras[0][len(described) :])


def _of_rounds(parts: Sequence[Any], dims: str, heads: int) -> Tensor | None:
    """A statistic of this rank's heads, from those of each round."""
    if not isinstance(parts[0], Tensor) or (dim := _dim_of(HEADS, dims, parts[0])) is None:
        return None
    return torch.cat(list(parts), dim).narrow(dim, 0, heads)


def _heads_and_tokens(dims: str) -> tuple[int, int]:
    return max(dims.find(HEADS), dims.find(KEY_HEADS)), max(dims.find(QUERIES), dims.find(KEYS))


def _dim_of(letter: str, dims: str, x: Tensor) -> int | None:
    dim = dims.find(letter) + len(x.shape) - len(dims)
    return dim if letter in dims and dim >= 0 else None


def _filled(local: Tensor, dim: int) -> Tensor:
    """``local``, or one position in place of none. It is ones, since a mask of zeros would keep no token."""
    if local.shape[dim]:
        return local
    return torch.cat([local, local.new_ones((*local.shape[:dim], 1, *local.shape[dim + 1 :]))], dim)
