"""The inference path of ``nn.TransformerEncoder``, which drops padded positions and leaves zeros there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from surgery._stack import is_running
from surgery._torch.compiler import only_inlined
from surgery._torch.exporting import is_compiling


@dataclass(frozen=True)
class ZeroPadding:
    """Wraps the last layer of ``encoder``. Torch leaves that path if a weight or the input is sharded."""

    wrap_priority: ClassVar[int] = -1

    encoder: nn.TransformerEncoder

    @only_inlined
    def __call__(self, method: Callable[..., Any], src: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        out, padding = method(src, *args, **kwargs), kwargs.get("src_key_padding_mask")
        if padding is None or kwargs.get("src_mask") is not None or not self._would_drop(src):
            return out
        padding = padding.bool()
        if getattr(self.encoder, "mask_check", True):  # only padding at the ends is dropped
            padding = padding & (padding[:, :-1] <= padding[:, 1:]).all()
        return out.masked_fill(padding[..., None], 0)

    def _would_drop(self, src: Tensor) -> bool:
        if is_compiling() or torch.is_autocast_enabled():
            return False
        first = self.encoder.layers[0]
        return (
            torch.backends.mha.get_fastpath_enabled()
            and not first.training
            and src.ndim == 3
            and not (torch.is_grad_enabled() and any(x.requires_grad for x in (src, *first.parameters())))
            and is_running(nn.TransformerEncoder.forward)  # a subclass may call the layers by itself
        )
