"""Collecting the ranks' tensors on one of them."""

import json
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from surgery.comm.collectives import fetch
from surgery.comm.failure import failing_together
from surgery.comm.group import Group
from surgery.comm.host import gather_text


def gather_to_first(tensor: Tensor, dim: int, group: Group) -> Tensor | None:
    """The ranks' tensors joined along ``dim`` in a new tensor on the first rank, and None on the others."""
    if hasattr(tensor, "full_tensor"):  # the ranks' shards are one tensor already
        full: Tensor = tensor.full_tensor().detach()
        return None if group.rank else full
    with failing_together(group):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected a tensor to gather, not a {type(tensor).__name__}")
        tensor = torch.atleast_1d(tensor.detach())
        if not -tensor.ndim <= dim < tensor.ndim:
            raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has no dim {dim}")
    dim %= tensor.ndim
    offers = [
        json.loads(text) for text in gather_text(json.dumps([str(tensor.dtype), tensor.shape, dim]), group)
    ]
    if len({(dtype, at, *shape[:at], *shape[at + 1 :]) for dtype, shape, at in offers}) > 1:
        lines = (
            f"\n  rank {rank}: {dtype}{shape} along dim {at}"
            for rank, (dtype, shape, at) in zip(group.ranks, offers)
        )
        raise ValueError(f"the ranks' tensors can't be joined:{''.join(lines)}")
    bounds = [0, *accumulate(shape[dim] for _, shape, _ in offers)]
    want = [(0, bounds[-1]), *[(0, 0)] * (group.size - 1)]
    joined = fetch(tensor, dim, list(pairwise(bounds)), want, group)
    if group.rank:
        return None
    return joined.clone() if joined.shape == tensor.shape else joined
