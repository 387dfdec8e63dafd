"""``fold_upsample``: convolve a nearest upsample at the low resolution."""

from dataclasses import dataclass
from typing import Any

from surgery.passes._tuning import TuningPass
from surgery.registry import register_pass


@register_pass("fold_upsample")
@dataclass(frozen=True)
class FoldUpsamplePass(TuningPass):
    """Adds up the kernel taps that meet copies of one input. A 3x3 kernel after a 2x upsample becomes 2x2."""

    def changes(self) -> tuple[dict[str, Any], str]:
        return {"fold_repeats": True}, "convolves nearest upsamples at the low resolution"
