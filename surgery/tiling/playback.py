"""The two runs that follow a script: one computes this rank's tiles, one assembles everyone's."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from surgery._snapshot import Snapshot
from surgery.layers.conv import AXIS as WIDTH
from surgery.sharding.region import plain_tensors, region
from surgery.sharding.tensor import full_tensor
from surgery.state.effects import Diverged
from surgery.tiling.dry_run import Blank, Handler, Script, TileCall, effects_of, inputs_of
from surgery.tiling.phantom import NotParallel, allowing_phantoms
from surgery.tiling.schedule import TileSchedule
from surgery.tiling.sharing import in_order_of

#: Tensors by the index of the call that made them and their position in its ``made``.
Results = dict[tuple[int, int], Tensor]


class _Finished(BaseException):
    """Leaves the outer method after this rank's last call, past any ``except Exception`` in it."""


class _Cursor:
    """Checks that the outer method makes the calls that it made in the dry run."""

    def __init__(self, script: Script) -> None:
        self._calls = enumerate(script.calls)

    def advance(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, TileCall]:
        index, call = next(self._calls, (0, None))
        if call is None or call.inputs != inputs_of(args, kwargs):
            raise NotParallel("the calls that it makes depend on tensors' values")
        return index, call

    def finish(self) -> None:
        if next(self._calls, None) is not None:
            raise NotParallel("the calls that it makes depend on tensors' values")


def _skip(call: TileCall, root: Any, tensors: list[Tensor]) -> Any:
    for random_op in call.random_ops:
        random_op.repeat(root)
    try:
        return call.effects.play(root, tensors)
    except Diverged as error:
        raise NotParallel(str(error)) from error


def compute(
    start: Snapshot, script: Script, schedule: TileSchedule, run: Callable[[Handler], Any]
) -> Results:
    """The needed results of the calls that are this rank's."""
    mine, needed, cursor = script.calls_of(schedule), set(script.needed), _Cursor(script)
    results: Results = {}

    def handle(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        (index, call), root = cursor.advance(args, kwargs), start.root_with((args, kwargs))
        if index not in mine:
            return _skip(call, root, call.stand_ins(index))
        before = Snapshot((args, kwargs), start)
        with allowing_phantoms(False), region(WIDTH, schedule.team), plain_tensors(False):
            effects, made = effects_of(before, method(*args, **kwargs))
        if effects != call.effects:
            raise NotParallel("what a tile returns or leaves behind depends on tensors' values")
        for position, blank in enumerate(call.made):
            if isinstance(blank, Tensor) and made[position].grad_fn is not None:
                raise NotParallel(
                    "a tile's call leaves behind a tensor made from weights, which needs a gradient"
                )
            if isinstance(blank, Blank) and (index, position) in needed:
                made[position] = full_tensor(made[position])
                results[index, position] = in_order_of(made[position], blank)  # it may be blended in place
        if index == max(mine):
            raise _Finished
        before.restore_contents()  # so that the outer method is handed the gathered tensors
        return effects.play(root, made)

    if mine:
        with suppress(_Finished), allowing_phantoms():
            run(handle)
            cursor.finish()
    return results


def assemble(
    start: Snapshot, script: Script, results: Mapping[tuple[int, int], Tensor], run: Callable[[Handler], Any]
) -> Any:
    """The outer method's result, with every call answered from ``results``."""
    cursor = _Cursor(script)

    def handle(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        index, call = cursor.advance(args, kwargs)
        tensors = [results.get((index, at), other) for at, other in enumerate(call.stand_ins(index))]
        return _skip(call, start.root_with((args, kwargs)), tensors)

    result = run(handle)
    cursor.finish()
    return result
