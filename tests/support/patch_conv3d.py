"""What the tests in the files named ``test_patch_conv3d.py`` share."""

import torch
import torch.nn.functional as F
from torch import nn

PASS = ["patch_conv3d"]


def video(width=11, channels=4):
    return torch.randn(2, channels, 3, 4, width)


class Causal(nn.Conv3d):
    def __init__(self, channels):
        super().__init__(channels, channels, 3)

    def forward(self, x, gain=1.0):
        return super().forward(F.pad(x, (1, 1, 1, 1, 2, 0))) * gain
