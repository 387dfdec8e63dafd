"""``fuse_conv_bn``: fold each batch norm into the convolution before it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from surgery._torch.subclasses import is_foreign
from surgery.layers.conv_norm import conv_batch_norm
from surgery.registry import Pass, register_pass
from surgery.rewrite.patterns import replace_pattern
from surgery.rewrite.plan import Plan

Conv = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


@register_pass("fuse_conv_bn")
@dataclass(frozen=True)
class FuseConvBnPass(Pass):
    """Runs a convolution and the batch norm after it as one convolution, while the norm is in eval mode.

    The two may be in different modules. The model keeps its modules and its ``state_dict``.
    """

    def plan(self, plan: Plan) -> None:
        if not replace_pattern(plan, _pattern, conv_batch_norm, "conv + batch norm -> conv", when=_can_fold):
            plan.note(
                "it looks for a convolution whose result goes only to a batch norm with running statistics"
            )


def _pattern(x: Tensor, conv: Conv, norm: BatchNorm) -> Any:
    return norm(conv(x))


def _can_fold(_: Any, conv: Any, norm: Any) -> bool:
    is_quantised = any(is_foreign(type(weight)) for weight in conv.parameters())
    return norm.running_var is not None and norm.num_features == conv.out_channels and not is_quantised
