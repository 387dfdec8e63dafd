"""MONAI's 3D segmentation networks. Their coarsest level is 7 wide."""

from functools import partial

import torch
from cases import Case, Suite
from monai.networks import nets

SHAPE = {"spatial_dims": 3, "in_channels": 2, "out_channels": 3}
MODELS = [
    partial(nets.UNet, **SHAPE, channels=(4, 8, 16, 32), strides=(2, 2, 2), num_res_units=2),
    partial(nets.SegResNet, **SHAPE),
    partial(
        nets.DynUNet,
        **SHAPE,
        kernel_size=(3, 3, 3, 3),
        strides=(1, 2, 2, 2),
        upsample_kernel_size=(2, 2, 2),
        filters=(4, 8, 16, 32),
        res_block=True,
    ),
]
SUITE = Suite(
    "MONAI",
    ["patch_conv3d"],
    [Case(model.func.__name__, model, partial(torch.randn, 1, 2, 16, 16, 56)) for model in MODELS],
)
