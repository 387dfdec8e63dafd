"""Rewrite PyTorch modules so that unmodified models run across several devices."""

from surgery import _pickles, auto, fx, integrations, passes, plot  # noqa: F401
from surgery._reducers import no_sync
from surgery.analysis.planning import Hardware, plan
from surgery.analysis.running import run
from surgery.analysis.verification.verify import verify
from surgery.api import apply_passes, parallel_vae_tile, undo
from surgery.checkpoint import empty_weights, load_checkpoint, save_checkpoint
from surgery.comm.world import init
from surgery.exporting import export
from surgery.launch.pool import RankError, RankPool
from surgery.layers.conv import PatchConv3d
from surgery.layers.reshard import ReshardLayer, all_gather, all_to_all, gather_sequence, split_sequence
from surgery.mesh.topology import Topology
from surgery.pipeline.runner import pipeline_step, stage_of
from surgery.recipe import Recipe
from surgery.registry import Pass, list_passes, register_pass
from surgery.reporting import report
from surgery.rewrite.plan import Plan
from surgery.serving.parallel import parallelize
from surgery.sharding.attention.foreign import register_attention
from surgery.sharding.inputs import from_local
from surgery.training import ReplicaLoader

__all__ = [
    "Hardware",
    "Pass",
    "PatchConv3d",
    "Plan",
    "RankError",
    "RankPool",
    "Recipe",
    "ReplicaLoader",
    "ReshardLayer",
    "Topology",
    "all_gather",
    "all_to_all",
    "apply_passes",
    "empty_weights",
    "export",
    "from_local",
    "fx",
    "gather_sequence",
    "init",
    "list_passes",
    "load_checkpoint",
    "no_sync",
    "parallel_vae_tile",
    "parallelize",
    "passes",
    "pipeline_step",
    "plan",
    "plot",
    "register_attention",
    "register_pass",
    "report",
    "run",
    "save_checkpoint",
    "split_sequence",
    "stage_of",
    "undo",
    "verify",
]
