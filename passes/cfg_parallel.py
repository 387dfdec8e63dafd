"""``cfg_parallel``: run the branches of classifier-free guidance on separate ranks."""

from dataclasses import dataclass

from surgery.passes._batch import BatchPass
from surgery.registry import register_pass


@register_pass("cfg_parallel")
@dataclass(frozen=True)
class CfgParallelPass(BatchPass):
    """Splits branches that come as one batch, and spreads those that come as consecutive calls."""

    axes = ("cfg",)
