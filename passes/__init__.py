"""The built-in passes, one to a file."""

from surgery.passes import vae_fast  # noqa: F401
from surgery.passes.chunk import ChunkPass
from surgery.passes.fold_padding import FoldPaddingPass
from surgery.passes.fold_upsample import FoldUpsamplePass
from surgery.passes.fuse_attention import FuseAttentionPass
from surgery.passes.patch_conv3d import PatchConv3dPass
from surgery.passes.place_output import PlaceOutputPass
from surgery.passes.ring import RingPass
from surgery.passes.ulysses import UlyssesPass
from surgery.passes.vae_tile import VaeTilePass

__all__ = [
    "ChunkPass",
    "FoldPaddingPass",
    "FoldUpsamplePass",
    "FuseAttentionPass",
    "PatchConv3dPass",
    "PlaceOutputPass",
    "RingPass",
    "UlyssesPass",
    "VaeTilePass",
]
