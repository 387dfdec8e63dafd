"""The wrappers that ``vae_tile`` puts on the outer and the per-tile method."""

import warnings
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import nn

from surgery._scopes import setting
from surgery._torch.compiler import uncompiled
from surgery.comm.consistency import consistency_check
from surgery.comm.group import Group
from surgery.layers.conv import AXIS as WIDTH
from surgery.layers.conv import PatchConv
from surgery.rewrite.paths import resolve_method
from surgery.rewrite.report import PassReport
from surgery.sharding.region import region, run_in_region
from surgery.sharding.stand_ins import call_with_plain_tensors
from surgery.tiling.dry_run import Handler, Script
from surgery.tiling.job import TileJob
from surgery.tiling.overlap import Overlap
from surgery.tiling.phantom import NotParallel
from surgery.tiling.placement import Placement
from surgery.tiling.playback import Results
from surgery.tiling.progress import Progress
from surgery.tiling.schedule import Ranks, TileSchedule

# Inside a tiled method: the runner, and what it wants done with per-tile calls, if anything.
_active: ContextVar["tuple[TileRunner, Handler | None] | None"] = ContextVar("tile_runner", default=None)


class TileRunner:
    """Wraps the outer method, and decides call by call how to run it. ``per_tile`` wraps the other."""

    def __init__(
        self,
        model: nn.Module,
        name: str,
        ranks: Ranks,
        supplied: Overlap | None,
        report: PassReport,
        strict: bool,
        progress: bool,
    ) -> None:
        self.model, self.name, self.ranks = model, name, ranks
        self.supplied, self.report, self.strict = supplied, report, strict
        self.progress = Progress(name) if progress else None
        self.scripts: dict[Hashable, Script] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "scripts": {}}

    @uncompiled
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _active.get() is not None:
            return method(*args, **kwargs)
        return call_with_plain_tensors(partial(self._run, method), args, kwargs)

    @uncompiled
    def per_tile(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        runner, handler = _active.get() or (None, None)
        if runner is self and self.progress is not None:
            method = partial(self.progress.count, method)
        if runner is not self or handler is None:
            return method(*args, **kwargs)
        return self._handling(None, handler, method, args, kwargs)

    def survey(
        self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Script, TileSchedule, Callable[[Results], Any]]:
        """The tiles of a call, their ranks, and a function that assembles them. No tile is computed."""
        job = TileJob(
            self.model, self._handling, args, kwargs, self.ranks.everyone(self._sharded), self.scripts
        )
        script = job.script(method)
        if self.supplied is not None and self.supplied.may_tile((args, kwargs)):
            method, script = self._with_supplied_tiles(job, method, script)
        return (
            script,
            self.ranks.schedule(script.costs, self._sharded),
            partial(job.assemble_from, method, script),
        )

    @property
    def _sharded(self) -> bool:
        return any(isinstance(module, PatchConv) for module in self.model.modules())

    def _handling(
        self, handler: Handler | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        with setting(_active, (self, handler)):
            return function(*args, **kwargs)

    def _run(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        sharded = self._sharded
        everyone = self.ranks.everyone(sharded)
        may_tile = self.supplied is not None and self.supplied.may_tile((args, kwargs))
        serial = everyone.size == 1 and not may_tile
        if serial and self.progress is None:
            self.report.last_call = "all on one rank"
            return self._run_together(method, args, kwargs, everyone)

        owner, _ = resolve_method(self.model, self.name)
        with consistency_check(self.name, (args, kwargs), everyone, owner) as check:
            job = TileJob(self.model, self._handling, args, kwargs, everyone, self.scripts)
            obstacle, calls, count = None, None, 1
            try:
                script = job.script(method)
                if may_tile:
                    method, script = self._with_supplied_tiles(job, method, script)
                if not script.calls:
                    raise NotParallel("it never calls the per-tile method")
                count, calls = len(script.tiles), len(script.calls)
                if count > 1 and everyone.size > 1:
                    schedule = self.ranks.schedule(script.costs, sharded)
                    with self._showing(len(script.calls_of(schedule)), everyone):
                        result = job.run(method, script, schedule, Placement.for_runner(self))
                    self.report.last_call = f"{count} tiles on {schedule}"
                    return check.returning(result)
            except NotParallel as error:
                if not serial:
                    obstacle = f"vae_tile could not spread {self.name} over the ranks: {error}"
                if obstacle and self.strict:
                    raise RuntimeError(obstacle) from error

            if not sharded and everyone.size > 1:
                self.report.shared_no_work("the tiles ran in turn" if obstacle else "the call has one tile")
            with self._showing(calls, everyone):
                result = check.returning(self._run_together(method, args, kwargs, everyone))
        how = f"on tile=1 x width={everyone.size}" if sharded else "on every rank alike"
        self.report.last_call = f"{how}; {obstacle}" if obstacle else f"{count} tile{'s' * (count > 1)} {how}"
        if obstacle:
            warnings.warn(f"{obstacle}. It ran {how}.", RuntimeWarning, stacklevel=2)
        return result

    def _run_together(
        self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], everyone: Group
    ) -> Any:
        """One ordinary run, with all ranks on the width axis."""
        method = partial(self._handling, None, method)
        if Placement.for_runner(self) is None:
            return run_in_region(WIDTH, everyone, self.model, method, args, kwargs)
        with region(WIDTH, everyone):  # the placement gathers
            return method(*args, **kwargs)

    def _showing(self, calls: int | None, everyone: Group) -> AbstractContextManager[None]:
        return nullcontext() if self.progress is None or everyone.rank else self.progress.showing(calls)

    def _with_supplied_tiles(
        self, job: TileJob, method: Callable[..., Any], script: Script
    ) -> tuple[Callable[..., Any], Script]:
        assert self.supplied is not None
        if len(script.tiles) > 1 and not self.supplied.forced:
            return method, script
        if (tiled := self.supplied.tiled(method, (job.args, job.kwargs), script.result_shapes)) is None:
            return method, script
        if len((tiled_script := job.script(tiled, "supplied")).tiles) == 1:
            raise NotParallel("it keeps a cache from one call to the next, which tiles would share")
        return tiled, tiled_script
