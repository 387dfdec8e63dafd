"""What the tests of patterns, of ``fuse_conv_bn`` and of tracing rewritten models share."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from surgery import Pass, fx


@dataclass(frozen=True)
class Swap(Pass):
    pattern: Any
    replacement: Any

    def plan(self, plan):
        fx.replace_pattern(plan, self.pattern, self.replacement)


class Code(nn.Module):
    """``function(x, *modules)``."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.more = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.more)


def trained(model):
    """In eval mode, with norms that do something."""
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            for tensor in filter(
                torch.is_tensor, (norm.running_mean, norm.running_var, norm.weight, norm.bias)
            ):
                nn.init.uniform_(tensor, 0.5, 2)
    return model.eval()


def conv_block(channels=4):
    """The norm is in another module than the convolution."""
    return trained(
        nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1), nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU())
        )
    )


def operators(function, *args):
    """How often a call runs each aten operator."""
    with torch.autograd.profiler.profile() as profile:
        function(*args)
    return Counter(event.name.removeprefix("aten::") for event in profile.function_events)
