"""Hand-written attention, run as one call of SDPA."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.comm.collectives import widened
from surgery.local.values import may_read
from surgery.sharding.attention.masks import levelled, swamped_rows

#: ("mul", factor), ("add", bias) or ("fill", mask, value): what is done to the scores, in order.
Step = tuple[Any, ...]

# A score that is replaced by this or less gets a weight of exactly 0 beside any score above -800.
_MASKING = -1e3


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, steps: Sequence[Step], dim: int, dropout_p: float
) -> Tensor:
    """``dropout(softmax(steps(query @ key.mT), dim)) @ value``.

    Whether SDPA is equal depends on shapes and numbers that a graph does not know. If not, this
    computes it step by step.
    """
    dtype = value.dtype
    if query.dtype != dtype and not torch.is_autocast_enabled(query.device.type):
        value = value.to(query.dtype)  # the scores were worked out in a wider dtype
    operands = _Operands(query, key)
    can_fuse = _over_keys(query, key, value, dim) and all(operands.absorb(*step) for step in steps)
    if can_fuse and operands.has_gradient():
        mask = operands.mask()
        out = F.scaled_dot_product_attention(
            operands.query, key, value, mask, dropout_p, scale=operands.scale
        )
    else:
        out = F.dropout(_scores(query, key, steps).softmax(dim).to(value.dtype), dropout_p) @ value
    return out if torch.is_autocast_enabled(query.device.type) else out.to(dtype)


def _over_keys(query: Tensor, key: Tensor, value: Tensor, dim: int) -> bool:
    return query.ndim == key.ndim == value.ndim >= 2 and dim in (-1, query.ndim - 1)


def _scores(query: Tensor, key: Tensor, steps: Sequence[Step]) -> Tensor:
    scores = widened(query @ key.mT)
    for kind, operand, *fill in steps:
        if kind == "fill":
            scores = torch.where(operand, fill[0], scores)
        else:
            scores = scores * operand if kind == "mul" else scores + operand
    return scores


class _Operands:
    """The query, scale and mask with which SDPA has the effect of the steps absorbed so far."""

    def __init__(self, query: Tensor, key: Tensor) -> None:
        self.query, self.scale = query, 1.0
        self._shape = (
            *torch.broadcast_shapes(query.shape[:-2], key.shape[:-2]),
            query.size(-2),
            key.size(-2),
        )
        self._is_tracked = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad)
        self._bias: Tensor | None = None
        self._dropped: Tensor | None = None
        self._fill = -math.inf

    def absorb(self, kind: str, operand: Any, value: Any = None) -> bool:
        if not isinstance(operand, Tensor):
            return kind == "add" or (kind == "mul" and self._scale(operand))  # a constant changes no weight
        if torch.broadcast_shapes(operand.shape, self._shape) != self._shape:
            return False
        if kind == "fill":
            return self._drop(operand, value)
        if kind == "add":
            self._bias = operand if self._bias is None else widened(self._bias) + operand
            return self._fill == -math.inf
        if self._bias is not None or self._dropped is not None or operand.shape[-1:].numel() != 1:
            return False
        self.query = (self.query * operand).to(self.query.dtype)  # one factor for all keys, such as per head
        return True

    def has_gradient(self) -> bool:
        """Not so for a query whose scores a bias wipes out, as when ``finfo.min`` is added to all of them."""
        if self._bias is None or not self._is_tracked:
            return True
        return not torch.compiler.is_compiling() and not swamped_rows(self._bias).any()

    def mask(self) -> Tensor | None:
        """The mask. This may also zero the queries whose keys are all masked."""
        bias, dropped = self._bias, self._dropped
        if dropped is not None and self._fill > -math.inf:  # a row of one finite value gives uniform weights
            uniform = dropped.all(-1, keepdim=True)
            self.query, dropped = self.query.masked_fill(uniform, 0.0), dropped & ~uniform
            bias = None if bias is None else torch.where(uniform, 0.0, bias)
        if bias is None:
            return None if dropped is None else torch.atleast_2d(~dropped)
        bias = bias.to(torch.promote_types(self.query.dtype, torch.float32))
        bias = bias if dropped is None else torch.where(dropped, -math.inf, bias)
        self.query, bias = levelled(self.query, torch.atleast_2d(bias))
        return bias.to(self.query.dtype)

    def _scale(self, factor: float) -> bool:
        self.scale, self._fill = self.scale * factor, self._fill * factor
        self._bias = None if self._bias is None else widened(self._bias) * factor
        return factor > 0 and self._fill <= _MASKING

    def _drop(self, mask: Tensor, value: Any) -> bool:
        if isinstance(value, Tensor):
            if value.ndim or value.requires_grad or not may_read(value):
                return False
            value = value.item()
        if self._dropped is not None and value != self._fill:
            return False
        self._dropped, self._fill = mask if self._dropped is None else self._dropped | mask, value
        return bool(value <= _MASKING)
