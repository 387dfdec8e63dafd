"""One call of the outer method: several runs from the same state, with the ranks kept in agreement."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from surgery._digest import digest
from surgery._snapshot import Snapshot
from surgery._tree import find, replace
from surgery.comm.failure import raise_together
from surgery.comm.group import Group
from surgery.layers.conv import AXIS as WIDTH
from surgery.sharding.region import Exit, plain_tensors, region
from surgery.state.watch import root_of
from surgery.tiling import sharing
from surgery.tiling.dry_run import Handler, Script, dry_run
from surgery.tiling.phantom import NotParallel, allowing_phantoms
from surgery.tiling.placement import Placement
from surgery.tiling.playback import Results, assemble, compute
from surgery.tiling.schedule import TileSchedule

T = TypeVar("T")

_MOST_SCRIPTS = 16


class _Escape(BaseException):
    """Carries a tile's error past the outer method, whose retries would be taken for further calls."""


class TileJob:
    """The dry run and the runs for one set of arguments.

    Args:
        handling: Calls a function, as ``handling(handler, function, *args, **kwargs)``, so that the
            per-tile calls inside go to ``handler``.
        scripts: Earlier dry runs by the state that they started from, the latest used last.
    """

    def __init__(
        self,
        model: nn.Module,
        handling: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        everyone: Group,
        scripts: dict[Hashable, Script],
    ) -> None:
        self.model, self.args, self.kwargs, self.everyone = model, args, kwargs, everyone
        self._handling, self._scripts = handling, scripts
        self._start = self._snapshot(args, kwargs)

    def script(self, method: Callable[..., Any], variant: str = "") -> Script:
        """The calls that ``method`` makes, from a dry run or from the cache. All ranks get the same."""
        devices = sorted({tensor.device.type for tensor in self._start.tensors} - {"meta"})
        autocast = [
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in devices
        ]
        key = variant, self._start.signature, *autocast

        def find_script() -> Script:
            if (script := self._scripts.pop(key, None)) is None:
                with self._restoring():
                    script = dry_run(self._start, self._runner(method, self.args, self.kwargs))
            if all(call.reusable for call in script.calls):
                self._scripts[key] = script
            if len(self._scripts) > _MOST_SCRIPTS:
                del self._scripts[next(iter(self._scripts))]
            return script

        return self._together(find_script, lambda s: repr((s.tiles, s.costs, s.needed, s.result_shapes)))

    def run(
        self, method: Callable[..., Any], script: Script, schedule: TileSchedule, placement: Placement | None
    ) -> Any:
        """Compute this rank's tiles, share them, and return what ``method`` makes of them all."""
        leave = Exit(WIDTH, schedule.team)
        token, aliases = sharing.enter(self._gradient_sources(), schedule)

        def compute_mine() -> Results:
            args, kwargs = replace(Tensor, lambda t: aliases.get(id(t), t), (self.args, self.kwargs))
            with self._restoring():
                self._start.substitute(aliases)
                start = self._snapshot(args, kwargs) if aliases else self._start
                if start.signature != self._start.signature:
                    raise NotParallel("an argument that needs a gradient is also kept on the model")
                results = compute(start, script, schedule, self._runner(method, args, kwargs))
            sharing.check_fenced(list(results.values()), token)
            return results

        mine = self._together(compute_mine)
        leader_of = {index: leader for tile, leader in zip(script.tiles, schedule.leaders) for index in tile}
        needed = [mine.pop((index, at), script.calls[index].made[at]) for index, at in script.needed]
        leaders = [leader_of[index] for index, _ in script.needed]

        def assembled(tensors: Iterable[Tensor]) -> Any:
            results = dict(zip(script.needed, tensors))
            return assemble(self._start, script, results, self._runner(method, self.args, self.kwargs))

        try:
            if placement is None or not placement.can_skip(script):
                return assembled(map(leave, sharing.share(token, needed, leaders, schedule)))
            collected = list(sharing.collect(needed, leaders, schedule, placement.host))
            with allowing_phantoms(self.everyone.rank > 0):
                return placement.from_first_rank(self._together(lambda: assembled(collected)))
        except BaseException:
            self._start.restore()
            raise

    def assemble_from(self, method: Callable[..., Any], script: Script, results: Results) -> Any:
        """What ``method`` would make of these tiles. Nothing is computed, and the state stays as it is."""
        with self._restoring():
            return assemble(self._start, script, results, self._runner(method, self.args, self.kwargs))

    def _snapshot(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Snapshot:
        return Snapshot(root_of(self.model, (args, kwargs)), code=True)

    def _gradient_sources(self) -> list[Tensor]:
        if not torch.is_grad_enabled():
            return []
        arguments = set(map(id, find(Tensor, (self.args, self.kwargs))))
        tracked = (tensor for tensor in self._start.tensors if tensor.requires_grad and not tensor.is_meta)
        return [tensor for tensor in tracked if tensor.is_leaf or id(tensor) in arguments]

    def _runner(
        self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Handler], Any]:
        def run(handler: Handler) -> Any:
            def guarded(*call: Any) -> Any:
                try:
                    return handler(*call)
                except Exception as error:
                    raise _Escape from error

            try:
                with region(WIDTH, Group.alone()), plain_tensors():  # the ranks are out of step between calls
                    return self._handling(guarded, method, *args, **kwargs)
            except _Escape as escape:
                error = escape.__cause__
            assert error is not None
            raise error

        return run

    @contextmanager
    def _restoring(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._start.restore()

    def _together(self, step: Callable[[], T], summary: Callable[[T], str] = lambda _: "") -> T:
        """Run ``step``. If it fails or gives up on any rank, or the summaries differ, all ranks raise."""
        agree = partial(raise_together, group=self.everyone, during="its tiles", declined=NotParallel)
        try:
            result = step()
        except Exception as error:
            agree(error)
        if len(set(agree(None, summary=str(digest(summary(result).encode()))))) > 1:
            raise RuntimeError("the ranks found different tiles; are their tiling settings the same?")
        return result
