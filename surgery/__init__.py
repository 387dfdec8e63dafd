"""Rewrite PyTorch modules so that unmodified models run across several devices."""

from surgery import passes  # noqa: F401  (registers the built-in passes)
from surgery.api import apply_passes, parallel_vae_tile, report, undo
from surgery.comm.world import init
from surgery.layers.conv import PatchConv3d
from surgery.registry import Pass, list_passes, register_pass
from surgery.rewrite.plan import Plan

__all__ = [
    "Pass",
    "PatchConv3d",
    "Plan",
    "apply_passes",
    "init",
    "list_passes",
    "parallel_vae_tile",
    "register_pass",
    "report",
    "undo",
]
