"""``fold_padding``: skip the arithmetic that padding makes redundant."""

from dataclasses import dataclass
from typing import Any

from surgery.passes._tuning import TuningPass
from surgery.registry import register_pass


@register_pass("fold_padding")
@dataclass(frozen=True)
class FoldPaddingPass(TuningPass):
    """Drops the kernel taps that meet only zero padding, and adds up those that meet a replicated edge.

    That is two thirds of the taps for the first frame of a causal convolution.
    """

    def changes(self) -> tuple[dict[str, Any], str]:
        return {"fold_ends": True}, "skips kernel taps that meet padding"
