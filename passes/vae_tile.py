"""``vae_tile``: spread the tiles of a decode or an encode over ranks."""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from surgery.registry import Pass, register_pass
from surgery.rewrite.edits import wrapper_of
from surgery.rewrite.matching import select
from surgery.rewrite.paths import resolve_method
from surgery.rewrite.plan import Plan
from surgery.tiling.overlap import Overlap
from surgery.tiling.runner import TileRunner
from surgery.tiling.schedule import AXIS, Ranks

_DEFAULT_TILE = 32
_SWITCH = re.compile(r"_?(?!no_|disable_)(\w+_)?(tiling|tiled)(_\w+)?|_?(use_|enable_)?tiles?")


@register_pass("vae_tile")
@dataclass(frozen=True)
class VaeTilePass(Pass):
    """Runs the calls that one method makes to another on different ranks.

    Args:
        decode: The dotted path of the method that loops over tiles.
        decoder: The dotted path of the method that it calls for each.
        tile_size: Make tiles of at most this many latent positions a side, in place of switching on
            the model's own tiling. A model that has none gets tiles of 32.
        overlap: How many latent positions these tiles share. Default: a quarter of ``tile_size``.
        progress: Show a progress bar on the first rank.
    """

    axes = (AXIS,)

    decode: str = "decode"
    decoder: str = "decoder.forward"
    tile_size: int | None = None
    overlap: int | None = None
    progress: bool = field(default=False, metadata={"per_rank": True})

    def __post_init__(self) -> None:
        self._supplied_tiles()

    def _supplied_tiles(self) -> Overlap:
        size = _DEFAULT_TILE if self.tile_size is None else self.tile_size
        return Overlap(size, size // 4 if self.overlap is None else self.overlap, self.tile_size is not None)

    def plan(self, plan: Plan) -> None:
        owner, name = resolve_method(plan.model, self.decode)
        decoder, _ = resolve_method(plan.model, self.decoder)
        if wrapper_of(getattr(owner, name), TileRunner):
            raise ValueError(f"vae_tile conflicts with itself: {self.decode!r} is already tiled")
        if isinstance(decoder, nn.Module) and not plan.find(lambda _, module: module is decoder):
            return

        supplied = None
        if self.tile_size is not None or not _mentions_tiles(owner):
            supplied = self._supplied_tiles()
            plan.note(f"{supplied}; tiling approximates the untiled result")
        elif self.overlap is not None:
            raise ValueError(
                "overlap is for tiles that vae_tile makes, but the model has its own: give tile_size too"
            )
        else:
            _switch_tiling_on(plan, owner)
            plan.note("the result is that of the model's own tiling, which approximates the untiled result")

        runner = TileRunner(
            plan.model, self.decode, Ranks(plan.mesh), supplied, plan.report, plan.strict, self.progress
        )
        plan.wrap(self.decoder, runner.per_tile, "runs on the rank that owns the tile")
        plan.wrap(self.decode, runner, "spreads its tiles over the ranks")


def _mentions_tiles(owner: Any) -> bool:
    """Whether it has a setting or a method for tiling. Some inherit a switch that only raises."""
    inherited = {name for name in ("enable_tiling", "disable_tiling") if callable(getattr(owner, name, None))}
    names = {*dir(owner)} - inherited
    return any({"tile", "tiles", "tiled", "tiling"} & {*name.lower().split("_")} for name in names)


def _switch_tiling_on(plan: Plan, owner: Any) -> None:
    switches = {
        name: on for name, on in vars(owner).items() if isinstance(on, bool) and _SWITCH.fullmatch(name)
    }
    if any(switches.values()):
        return
    path = next(iter(select(plan.model, lambda _, module: module is owner)), "")
    if callable(enable := getattr(owner, "enable_tiling", None)):
        plan.configure(path, enable, "tiling switched on")
    elif len(switches) == 1:
        plan.configure(path, partial(setattr, owner, next(iter(switches)), True), "tiling switched on")
    else:
        plan.note("no single tiling switch was found, so the model's settings are left as they are")
