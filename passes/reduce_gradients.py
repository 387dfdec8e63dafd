"""``reduce_gradients``: choose how the gradients of weights are summed over the ranks."""

import math
from dataclasses import dataclass

import torch

from surgery._names import unknown
from surgery.registry import Pass, register_pass
from surgery.rewrite.edits import NoChange
from surgery.rewrite.plan import Plan
from surgery.sharding.gradients.assignment import Options

_DTYPES = "bfloat16", "float16", "float32", "float64"


@register_pass("reduce_gradients")
@dataclass(frozen=True)
class ReduceGradientsPass(Pass):
    """Sets the options of the reducer that the other passes on the model use.

    Args:
        dtype: What gradients are sent and summed in. Default: that of each weight.
        bucket_mb: How many MiB of gradients make one collective. With 0, each is summed as it arises.
    """

    conflicts = ("reduce_gradients",)

    dtype: str | torch.dtype | None = None
    bucket_mb: float = 25

    def __post_init__(self) -> None:
        if self.dtype is not None:  # a name, which a recipe can hold
            object.__setattr__(self, "dtype", name := str(self.dtype).removeprefix("torch."))
            if name not in _DTYPES:
                raise unknown("dtype", name, _DTYPES, " for reduce_gradients")
        if not 0 <= self.bucket_mb < math.inf:
            raise ValueError(f"bucket_mb must be zero or a positive number, not {self.bucket_mb}")
        if self.include is not None or self.exclude is not None:
            raise ValueError("reduce_gradients holds for the whole model, so it takes no include or exclude")

    @property
    def options(self) -> Options:
        return Options(getattr(torch, str(self.dtype), None), math.ceil(self.bucket_mb * 2**20))

    def plan(self, plan: Plan) -> None:
        where = f"in buckets of {self.bucket_mb:g} MiB" if self.bucket_mb else "as they arise"
        plan.edit("", NoChange(), f"sums gradients {where}" + f", in {self.dtype}" * bool(self.dtype))
