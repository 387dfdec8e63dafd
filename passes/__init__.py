"""The built-in passes, one to a file."""

from surgery.passes import vae_fast  # noqa: F401
from surgery.passes.cfg_parallel import CfgParallelPass
from surgery.passes.chunk import ChunkPass
from surgery.passes.chunk_tokens import ChunkTokensPass
from surgery.passes.data_parallel import DataParallelPass
from surgery.passes.fast_conv import FastConvPass
from surgery.passes.fold_padding import FoldPaddingPass
from surgery.passes.fold_upsample import FoldUpsamplePass
from surgery.passes.fuse_attention import FuseAttentionPass
from surgery.passes.fuse_conv_bn import FuseConvBnPass
from surgery.passes.lazy_masks import LazyMasksPass
from surgery.passes.patch_conv3d import PatchConv3dPass
from surgery.passes.pipeline_parallel import PipelineParallelPass
from surgery.passes.place_output import PlaceOutputPass
from surgery.passes.reduce_gradients import ReduceGradientsPass
from surgery.passes.ring import RingPass
from surgery.passes.shard_weights import ShardWeightsPass
from surgery.passes.tensor_parallel import TensorParallelPass
from surgery.passes.ulysses import UlyssesPass
from surgery.passes.vae_tile import VaeTilePass

__all__ = [
    "CfgParallelPass",
    "ChunkPass",
    "ChunkTokensPass",
    "DataParallelPass",
    "FastConvPass",
    "FoldPaddingPass",
    "FoldUpsamplePass",
    "FuseAttentionPass",
    "FuseConvBnPass",
    "LazyMasksPass",
    "PatchConv3dPass",
    "PipelineParallelPass",
    "PlaceOutputPass",
    "ReduceGradientsPass",
    "RingPass",
    "ShardWeightsPass",
    "TensorParallelPass",
    "UlyssesPass",
    "VaeTilePass",
]
