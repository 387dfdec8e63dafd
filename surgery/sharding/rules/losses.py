"""Losses, so that logits need not be gathered."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from surgery.comm.collectives import widened
from surgery.sharding.pieces import on_piece
from surgery.sharding.table import Call, rule
from surgery.sharding.tensor import ShardedTensor, piece, summed, whole


@rule(F.cross_entropy)
def cross_entropy(
    call: Call,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    if not isinstance(input, ShardedTensor) or input.ndim < 2 or input.cut.dim == 1:
        return None
    if target.is_floating_point() or any(option is not None for option in (weight, size_average, reduce)):
        return None
    layout, target = input.cut.at(max(input.cut.dim - 1, 0)), whole(target)
    own = layout.take(target)

    def losses(logits: Tensor) -> Tensor:
        labels = own if own.numel() else own.new_zeros(logits.select(1, 0).shape)
        options: dict[str, Any] = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
        return F.cross_entropy(logits, labels, reduction="none", **options).unsqueeze(1)

    local = on_piece(losses, piece(input, input.cut), input.cut.dim).squeeze(1)
    if reduction == "none":
        return call.wrap(local, layout)
    total = summed(widened(local).sum(), layout.group)
    return (total / torch.sum(target != ignore_index) if reduction == "mean" else total).to(local.dtype)
