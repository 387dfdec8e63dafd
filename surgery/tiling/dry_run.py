"""Running the outer method on shapes alone, to learn which calls it makes."""

import gc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from surgery._meta import Geometry
from surgery._snapshot import Path, Snapshot, describe, follow
from surgery._torch import OpOverload, storage_id, without_dispatch_modes
from surgery._tree import find, map_operands
from surgery.state.effects import Effects
from surgery.tiling.phantom import NeedsValues, NotParallel, Origin, Phantom
from surgery.tiling.schedule import TileSchedule
from surgery.tiling.tracer import Observed, Tracer

#: Called in place of the per-tile method, with that method and its arguments.
Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_HIDDEN = "a tile's tensors are kept where they can't be followed, as in a library's global"


def inputs_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """A quick description of a call, to check that it is the one of the dry run."""
    return tuple(describe(value) for value in (*args, *kwargs.values()) if isinstance(value, Tensor))


def effects_of(before: Snapshot, result: Any) -> tuple[Effects, list[Tensor]]:
    """Those of a tile's call. The dry run has no values, so it can't tell what a call leaves in an array."""
    if kind := before.opaque_change():
        raise NotParallel(f"a tile's call changes the state of a {kind}, which other ranks can't follow")
    try:
        return Effects.capture(before, result)
    except TypeError as error:
        raise NotParallel(
            f"a tile's call leaves something that can't be rebuilt ({error.__cause__})"
        ) from error


@dataclass(frozen=True)
class Blank:
    """A tensor without its values."""

    like: Tensor
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> "Blank":
        with without_dispatch_modes():
            return Blank(Geometry.of(tensor).on_meta(), tensor.device)


@dataclass(frozen=True)
class RandomOp:
    """A random operation. A rank that skips a call still runs it, to keep its RNG in step."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    generator: Path | None

    def repeat(self, root: Any) -> None:
        def filled(value: Any) -> Any:
            return torch.ones_like(value.like, device=value.device) if isinstance(value, Blank) else value

        kwargs = {name: filled(value) for name, value in self.kwargs.items()}
        if self.generator is not None:
            kwargs["generator"] = follow(root, self.generator)
        self.op(*map(filled, self.args), **kwargs)


@dataclass(frozen=True)
class TileCall:
    """One call of the per-tile method. Calls that start from like states share this."""

    inputs: Hashable
    effects: Effects
    #: The tensors that it makes: constants as they are, the others as blanks.
    made: tuple[Tensor | Blank, ...]
    random_ops: tuple[RandomOp, ...]
    cost: int

    @property
    def reusable(self) -> bool:
        """Whether a later call with the same shapes can use this record. Its constants might differ."""
        return all(isinstance(made, Blank) or made.is_meta for made in self.made)

    def stand_ins(self, index: int) -> list[Tensor]:
        return [
            Phantom.like(made.like, made.device, origin=Origin(frozenset([index])))
            if isinstance(made, Blank)
            else _kept(made)
            for made in self.made
        ]


def _kept(constant: Tensor) -> Tensor:
    """A copy that later writes don't reach. Parameters, which offload hooks swap in, stay themselves."""
    if isinstance(constant, nn.Parameter):
        return constant
    if type(constant) is Tensor and constant.numel() and not constant.untyped_storage().nbytes():
        raise NotParallel("a tile's call keeps a tensor whose memory it has freed")
    return constant.clone()


@dataclass(frozen=True)
class Script:
    """The calls of one run of the outer method, in order."""

    calls: tuple[TileCall, ...]
    #: The calls, by index, in sets that share no data with each other. Each set is one tile.
    tiles: tuple[tuple[int, ...], ...]
    #: The call and the position in its ``made`` of each tensor that is used outside the calls.
    needed: tuple[tuple[int, int], ...]
    #: The shapes of the tensors that the outer method returns, if the dry run got that far.
    result_shapes: tuple[torch.Size, ...] | None
    #: Whether a rank that wants no result can assemble it from phantoms, and end up in the same state.
    skippable: bool = False

    def calls_of(self, schedule: TileSchedule) -> set[int]:
        """The indices of this rank's calls."""
        return {index for tile, calls in enumerate(self.tiles) if schedule.is_mine(tile) for index in calls}

    @property
    def costs(self) -> list[int]:
        return [sum(self.calls[index].cost for index in tile) for tile in self.tiles]


def dry_run(start: Snapshot, run: Callable[[Handler], Any]) -> Script:
    """``run(handler)`` calls the outer method. The caller restores the state afterwards."""
    _refuse_iterators(start)
    recorder = _DryRun(start, Tracer(start.tensors))
    caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # it would keep casts made here, which have no gradient
    try:
        with torch.no_grad(), recorder.tracer:
            result = run(recorder.handle)
    except NeedsValues:
        if recorder.tracer.call is not None or len(recorder.tiles) < 2:
            raise
        # The outer method looks at values, as a check on the final video does. If calls
        # follow that point, assembling will meet them and give up.
        return recorder.script([*recorder.returned, *Snapshot(start.root, code=True).tensors], None)
    except (AttributeError, NotImplementedError, TypeError) as error:  # if genuine, it comes again
        raise NotParallel(f"it can't run on shapes alone ({error!r})") from error
    finally:
        torch.set_autocast_cache_enabled(caching)
    shapes = tuple(tensor.shape for tensor in find(Tensor, result))
    tracer = recorder.tracer
    stateless = not tracer.skipped_random_op and not any(
        map(tracer.origin_of, Snapshot(start.root, code=True).tensors)
    )
    return replace(
        recorder.script(Snapshot((start.root, result), code=True).tensors, shapes), skippable=stateless
    )


class _DryRun:
    def __init__(self, start: Snapshot, tracer: Tracer) -> None:
        self.start, self.tracer = start, tracer
        self.calls: list[TileCall] = []
        self.returned: list[Tensor] = []
        self._made: list[Sequence[Tensor]] = []
        self.tiles: list[set[int]] = []
        # A video has many tiles and frames but few distinct states, so few calls need to be traced.
        self._seen: dict[Hashable, tuple[TileCall, list[int]]] = {}

    def handle(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.tracer.skipped_random_op:
            raise NotParallel("it uses the RNG for one tile's result before it computes the next")
        index, before = len(self.calls), Snapshot((args, kwargs), self.start)
        _refuse_iterators(before)
        origins = [self.tracer.origin_of(tensor) for tensor in before.tensors]
        key = before.signature, tuple(origin is None for origin in origins)
        if key in self._seen:
            call, positions = self._seen[key]
        else:
            call, reads = self._trace(index, before, method, args, kwargs)
            if not reads <= set(origins):
                raise NotParallel(_HIDDEN)
            positions = [position for position, origin in enumerate(origins) if origin in reads]
            if call.reusable:
                self._seen[key] = call, positions
        made = call.stand_ins(index)
        result = call.effects.play(before.root, made)

        earlier = {other for at in positions if (origin := origins[at]) for other in origin.calls}
        joined = [tile for tile in self.tiles if not tile.isdisjoint(earlier)]
        self.tiles = [tile for tile in self.tiles if tile.isdisjoint(earlier)] + [{index}.union(*joined)]
        self.calls.append(call)
        self._made.append(made)
        self.returned += find(Tensor, result)
        return result

    def script(self, kept: list[Tensor], result_shapes: tuple[torch.Size, ...] | None) -> Script:
        alive = {self.tracer.origin_of(tensor) for tensor in kept}
        needed = tuple(
            (index, position)
            for index, made in enumerate(self._made)
            for position, tensor in enumerate(made)
            if (origin := self.tracer.origin_of(tensor)) and (origin.read or origin in alive)
        )
        tiles = tuple(sorted(tuple(sorted(tile)) for tile in self.tiles))
        return Script(tuple(self.calls), tiles, needed, result_shapes)

    def _trace(
        self,
        index: int,
        before: Snapshot,
        method: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[TileCall, set[Origin]]:
        """Run a call and take it back. Returns it with the earlier calls' tensors that it read."""
        inputs = {storage_id(tensor) for tensor in find(Tensor, (args, kwargs))}
        self.tracer.call = observed = Observed(index, inputs)
        effects, made = effects_of(before, method(*args, **kwargs))
        self.tracer.call = None
        before.restore_contents()
        kept = tuple(
            Blank.of(t) if self.tracer.origin_of(t) or storage_id(t) in inputs else _kept(t) for t in made
        )
        random_ops = tuple(_random_op(*random_op, before) for random_op in observed.random_ops)
        made.clear()
        observed.random_ops.clear()
        if observed.allocations:
            gc.collect()
        if observed.allocations:
            raise NotParallel(_HIDDEN)
        call = TileCall(inputs_of(args, kwargs), effects, kept, random_ops, observed.cost)
        return call, {origin for origin in observed.reads if origin.calls}


def _refuse_iterators(state: Snapshot) -> None:
    if state.iterators:
        raise NotParallel(f"it is given a {type(state.iterators[0]).__name__}, which can be read only once")


def _random_op(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], before: Snapshot) -> RandomOp:
    args, kwargs = map_operands(Blank.of, args, kwargs)
    if (generator := kwargs.get("generator")) is None:
        return RandomOp(op, args, kwargs, None)
    if id(generator) not in before.paths:
        raise NotParallel("it draws from a generator that is neither an argument nor an attribute")
    return RandomOp(op, args, kwargs, before.paths[id(generator)])
