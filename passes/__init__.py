"""The built-in passes, one to a file."""

from surgery.passes.fuse_attention import FuseAttentionPass
from surgery.passes.patch_conv3d import PatchConv3dPass
from surgery.passes.ring import RingPass
from surgery.passes.ulysses import UlyssesPass
from surgery.passes.vae_tile import VaeTilePass

__all__ = ["FuseAttentionPass", "PatchConv3dPass", "RingPass", "UlyssesPass", "VaeTilePass"]
