"""``fast_conv``: run each large convolution by the algorithm that is fastest on this device."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from surgery.local.autotune import Autotuner
from surgery.local.convolution import Chooser
from surgery.local.kept_weights import KeptWeights
from surgery.passes._tuning import TuningPass
from surgery.registry import register_pass
from surgery.rewrite.plan import Plan


@register_pass("fast_conv")
@dataclass(frozen=True)
class FastConvPass(TuningPass):
    """Times torch's kernel, channels-last, batched Conv2d and Winograd, and uses the fastest of them.

    It measures in the first call that needs no gradient. With autograd, torch's kernel runs.

    Args:
        algorithm: One to use wherever it suits, without measuring.
        timings: A JSON file from which measurements are loaded, and to which new ones are added.
        max_seconds: How long it may measure in all. Convolutions that come later get torch's kernel.
        weight_budget: The most bytes of transformed weights to keep between calls. Default: 2 GiB on the
            CPU, and none on an accelerator.
    """

    algorithm: Literal["auto", "torch", "channels_last", "conv2d", "winograd", "winograd3d"] = "auto"
    timings: str | os.PathLike | None = None
    max_seconds: float = 60.0
    weight_budget: float | None = None

    def __post_init__(self) -> None:
        if not self.max_seconds >= 0:
            raise ValueError(f"fast_conv's max_seconds must be 0 or more, not {self.max_seconds}")
        if self.weight_budget is not None and not self.weight_budget >= 0:
            raise ValueError(f"fast_conv's weight_budget must be 0 or more bytes, not {self.weight_budget}")

    def changes(self) -> tuple[dict[str, Any], str]:
        how = "the fastest algorithm" if self.algorithm == "auto" else self.algorithm
        return {"algorithm": self.algorithm}, f"convolves by {how}"

    def chooser(self, plan: Plan) -> Chooser:
        path = None if self.timings is None else Path(self.timings).expanduser().resolve()
        kept = KeptWeights(self.weight_budget, plan.report.kept)
        return Autotuner(self.max_seconds, path, kept, plan.report.choices)
