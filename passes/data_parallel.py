"""``data_parallel``: shard the batch."""

from dataclasses import dataclass

from surgery.passes._batch import BatchPass
from surgery.registry import register_pass


@register_pass("data_parallel")
@dataclass(frozen=True)
class DataParallelPass(BatchPass):
    """Each rank computes some of the samples. Statistics, RNG and gradients are the whole batch's."""

    axes = ("data",)
