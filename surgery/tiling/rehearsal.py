"""Running the outer method on shapes alone, to learn which calls it makes."""

import gc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from surgery._meta import Geometry
from surgery._snapshot import Path, Snapshot, describe, follow
from surgery._torch import OpOverload, without_dispatch_modes
from surgery._tree import find, map_operands
from surgery.tiling.effects import Effects
from surgery.tiling.phantom import NeedsValues, NotParallel, Origin, Phantom
from surgery.tiling.tracer import Observed, Tracer

#: Called in place of the per-tile method, with that method and its arguments.
Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


def inputs_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """A quick description of a call, to check that it is the one rehearsed."""
    return tuple(describe(value) for value in (*args, *kwargs.values()) if isinstance(value, Tensor))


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
class Draw:
    """A random operation. A rank that skips a call still makes its draws, to stay on the same stream."""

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
class Call:
    """One call of the per-tile method. Calls that start from like states share this."""

    inputs: Hashable
    effects: Effects
    #: The tensors that it makes: constants as they are, the others as blanks.
    made: tuple[Tensor | Blank, ...]
    draws: tuple[Draw, ...]
    cost: int

    def stand_ins(self, index: int) -> list[Tensor]:
        return [
            Phantom(made.like, made.device, Origin(frozenset([index])))
            if isinstance(made, Blank)
            else made.clone()
            for made in self.made
        ]


@dataclass(frozen=True)
class Script:
    """The calls of one run of the outer method, in order."""

    calls: tuple[Call, ...]
    #: The calls, by index, in sets that share no data with each other. Each set is one tile.
    tiles: tuple[tuple[int, ...], ...]
    #: The call and the position in its ``made`` of each tensor that is used outside the calls.
    needed: tuple[tuple[int, int], ...]
    #: The shapes of the tensors that the outer method returns, if the rehearsal got that far.
    result_shapes: tuple[torch.Size, ...] | None

    @property
    def costs(self) -> list[int]:
        return [sum(self.calls[index].cost for index in tile) for tile in self.tiles]


def rehearse(model: nn.Module, start: Snapshot, run: Callable[[Handler], Any]) -> Script:
    """``run(handler)`` calls the outer method. The caller restores the state afterwards."""
    rehearsal = _Rehearsal(model, Tracer(start.tensors))
    try:
        with torch.no_grad(), rehearsal.tracer:
            result = run(rehearsal.handle)
    except NeedsValues:
        if rehearsal.tracer.call is not None or not rehearsal.calls:
            raise
        # The outer method looks at values, as a check on the final video does. If calls
        # follow that point, assembling will meet them and give up.
        kept = [*rehearsal.returned, *Snapshot(start.root).tensors]
        return rehearsal.script(kept, None)
    shapes = tuple(tensor.shape for tensor in find(Tensor, result))
    return rehearsal.script(Snapshot((start.root, result)).tensors, shapes)


class _Rehearsal:
    def __init__(self, model: nn.Module, tracer: Tracer) -> None:
        self.model, self.tracer = model, tracer
        self.calls: list[Call] = []
        self.returned: list[Tensor] = []
        self._made: list[Sequence[Tensor]] = []
        self._tiles: list[set[int]] = []
        # A video has many tiles and frames but few distinct states, so few calls need to be traced.
        self._seen: dict[Hashable, tuple[Call, list[int]]] = {}

    def handle(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        index, root = len(self.calls), (self.model, args, kwargs)
        before = Snapshot(root)
        origins = [self.tracer.origin_of(tensor) for tensor in before.tensors]
        key = before.signature, tuple(origin is None for origin in origins)
        if key in self._seen:
            call, positions = self._seen[key]
            reads = {origins[position] for position in positions}
            made = call.stand_ins(index)
            result = call.effects.play(root, made)
        else:
            self.tracer.call = observed = Observed(index)
            result = method(*args, **kwargs)
            self.tracer.call = None
            call, made = self._record(observed, before, result, inputs_of(args, kwargs))
            reads = {origin for origin in observed.reads if origin.calls}
            if reads <= set(origins) and not self._hides_state(observed, made):
                self._seen[key] = call, [i for i, origin in enumerate(origins) if origin in reads]

        earlier = {other for origin in reads if origin for other in origin.calls}
        joined = [tile for tile in self._tiles if not tile.isdisjoint(earlier)]
        self._tiles = [tile for tile in self._tiles if tile.isdisjoint(earlier)] + [{index}.union(*joined)]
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
        tiles = tuple(sorted(tuple(sorted(tile)) for tile in self._tiles))
        return Script(tuple(self.calls), tiles, needed, result_shapes)

    def _record(
        self, observed: Observed, before: Snapshot, result: Any, inputs: Hashable
    ) -> tuple[Call, list[Tensor]]:
        effects, made = Effects.capture(before, result)
        kept: list[Tensor | Blank] = []
        for tensor in made:
            if (origin := self.tracer.origin_of(tensor)) is None:
                kept.append(tensor.clone())
            else:
                origin.calls |= {observed.index}  # it may be a view of an argument
                kept.append(Blank.of(tensor))
        draws = tuple(_draw(*draw, before) for draw in observed.draws)
        observed.draws.clear()
        return Call(inputs, effects, tuple(kept), draws, observed.cost), made

    def _hides_state(self, observed: Observed, made: list[Tensor]) -> bool:
        """Whether the call left a tensor where no snapshot looks. Then it must be traced every time."""
        visible = {self.tracer.origin_of(tensor) for tensor in made}
        if set(observed.allocations) - visible:
            gc.collect()
        return bool(set(observed.allocations) - visible)


def _draw(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], before: Snapshot) -> Draw:
    args, kwargs = map_operands(Blank.of, args, kwargs)
    if (generator := kwargs.get("generator")) is None:
        return Draw(op, args, kwargs, None)
    if id(generator) not in before.paths:
        raise NotParallel("it draws from a generator that is neither an argument nor an attribute")
    return Draw(op, args, kwargs, before.paths[id(generator)])
