"""Leaving a method's result on one rank, on the host or sharded, in place of replicated on every rank."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from surgery import _tree
from surgery._scopes import setting
from surgery._stack import is_called_from_inside
from surgery._torch.compiler import uncompiled
from surgery.comm.consistency import check_equal, consistency_check
from surgery.comm.group import Group
from surgery.comm.redistribute import tracks_grad
from surgery.layers.conv import AXIS as WIDTH
from surgery.layers.outputs import NotOnThisRank
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout
from surgery.sharding.region import active_group, run_in_region
from surgery.sharding.subclass import ShardedTensor
from surgery.sharding.tensor import full_tensor, local_shard, settled, wrap
from surgery.tiling.dry_run import Script

_current: ContextVar["Placement | None"] = ContextVar("placement", default=None)


@dataclass(frozen=True)
class Placement:
    """A wrapper for the method ``name`` of ``owner`` in ``model``. The ranks of ``group`` call it.

    It opens the region itself, so that it gets the result before anything has been gathered.
    ``runner`` is what spreads the same method's tiles, if anything does.
    """

    on: Literal["all", "first", "sharded"]
    host: bool
    dim: int
    name: str
    owner: Any
    model: nn.Module
    group: Group
    width: Group
    runner: Any

    @staticmethod
    def for_runner(runner: Any) -> "Placement | None":
        """The placement that is waiting for the result of ``runner``."""
        placement = _current.get()
        return placement if placement is not None and placement.runner is runner else None

    @uncompiled
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if active_group(WIDTH) is not None or is_called_from_inside(self.model, self.owner):
            return method(*args, **kwargs)
        inputs = args, kwargs
        if torch.is_grad_enabled() and tracks_grad(*self.model.parameters(), *_tree.find(Tensor, inputs)):
            raise RuntimeError(f"place_output has no gradient: call {self.name} under torch.no_grad()")
        with consistency_check(self.name, inputs, self.group, self.owner):
            _ = self._agreed_options
            return run_in_region(WIDTH, self.width, self.model, partial(self._run, method), args, kwargs)

    @cached_property
    def _agreed_options(self) -> str:
        """Compared on the first call, because applying a pass that has no axis sends no message."""
        options = f"on={self.on!r}, host={self.host}, dim={self.dim}"
        check_equal({f"the options of place_output for {self.name}": options}, self.group.ranks)
        return options

    def can_skip(self, script: Script) -> bool:
        """Whether the first rank may assemble the tiles alone, and give the others what they should have."""
        shapes = script.result_shapes or ()
        return (
            (self.on != "all" or self.host)
            and script.skippable
            and all(-len(shape) <= self.dim < len(shape) and shape.numel() for shape in shapes)
        )

    def from_first_rank(self, result: Any) -> Any:
        """``result`` as sharded tensors, where all but the first rank may have phantoms in it."""

        def held(x: Tensor) -> Tensor:
            like = torch.empty(x.shape, dtype=x.dtype, device="meta")
            layout = Layout.on_one_rank(self.group, 0, self.dim % x.ndim, x.size(self.dim))
            device = "cpu" if self.host else x.device
            if self.group.rank:
                x = torch.empty(layout.local_shape(x.shape), dtype=x.dtype, device=device)
            return wrap(x.to(device), layout, like, Context())

        return _tree.replace(Tensor, held, result)

    def _run(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with setting(_current, self):
            result = method(*args, **kwargs)
        return _tree.replace(Tensor, self._place, result)

    def _place(self, x: Tensor) -> Tensor:
        x = settled(x)
        x = x.cpu() if self.host else x  # before the gather, so that no device holds the whole
        if self.on == "all" or not x.ndim:
            return full_tensor(x)
        if self.on == "sharded":
            if not -x.ndim <= self.dim < x.ndim:
                raise ValueError(
                    f"place_output can't shard dim {self.dim} of a result of shape {tuple(x.shape)}"
                )
            x = full_tensor(x) if isinstance(x, ShardedTensor) and x.group.level else x
            mine = local_shard(x, Layout.even(self.group, self.dim % x.ndim, x.size(self.dim)))
            return mine.clone(memory_format=torch.contiguous_format)
        mine = x
        while isinstance(mine, ShardedTensor):
            layout = mine.spec.layout
            mine = local_shard(mine, replace(layout, bounds=(0, *[layout.period] * layout.group.size)))
        mine = full_tensor(mine)
        return NotOnThisRank.like(x) if self.group.rank else mine.contiguous()
