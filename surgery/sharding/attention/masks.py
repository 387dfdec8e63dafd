"""Parts of attention masks."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from surgery.comm.intervals import Interval, Spans, total_length
from surgery.local.formula import Formula
from surgery.local.mask_blocks import SWAMPING


def mask_part(mask: Tensor, dim: int, span: Interval) -> Tensor:
    """Positions ``span`` along a negative ``dim``, unless the mask is broadcast there."""
    if mask.ndim < -dim or mask.size(dim) == 1:
        return mask
    return mask.narrow(dim, span[0], span[1] - span[0])


def rows_of(mask: Formula, spans: Spans) -> Formula:
    def take(x: Tensor) -> Tensor:
        return torch.cat([mask_part(x, -2, span) for span in spans], -2)

    return mask.remembering(spans, lambda: mask.along(len(mask.shape) - 2, take, total_length(spans)))


def causal_mask(positions: Tensor, keys: int) -> Tensor:
    return positions[:, None] >= torch.arange(keys, device=positions.device)


def saved_once(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """For several calls of SDPA, each of which would save an additive copy of a boolean mask.

    An NPU's kernel takes booleans as they are, and a lazy mask is never written out.
    """
    if mask.dtype != torch.bool or type(mask) is not Tensor or mask.device.type == "npu":
        return mask
    return mask.new_full(mask.shape, -torch.inf, dtype=dtype).masked_fill_(mask, 0.0)


def swamped_rows(mask: Tensor) -> Tensor:
    """Whether each row of an additive mask wipes out all scores, though it masks none for good."""
    return mask.detach().amax(-1).nan_to_num(neginf=0.0) < SWAMPING


def levelled(query: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The same attention, with each row of an additive mask shifted so that its largest value is 0.

    Models mask with values such as ``finfo.min``. A row of only those gives uniform weights, and a
    log-sum-exp in which the count of keys is lost to rounding.
    """
    level, mask = levelling(mask)
    return level(query), mask


def levelling(mask: Tensor) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """What ``levelled`` does to a query, and the mask that it gives."""
    top = mask.detach().amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    return partial(Tensor.masked_fill, mask=top < SWAMPING, value=0.0), mask - top
