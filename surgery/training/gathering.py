"""Joining what the replicas have computed. Each counts once, however many ranks it has."""

import pickle
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from surgery._names import by_ranks
from surgery.comm.collectives import fetch
from surgery.comm.failure import gather_json
from surgery.comm.group import Group
from surgery.comm.host import Topic, gather_bytes
from surgery.sharding.tensor import full_tensor


def gather_rows(tensor: Tensor, group: Group) -> Tensor:
    """The ranks' tensors joined along the first dim, in which they may differ. Scalars are stacked."""
    tensor = torch.atleast_1d(full_tensor(tensor.detach()))
    if group.size == 1:
        return tensor
    offers = gather_json([str(tensor.dtype), tensor.shape], group)
    if len({(dtype, *shape[1:]) for dtype, shape in offers}) > 1:
        lines = by_ranks(zip(group.ranks, (f"{dtype}{shape}" for dtype, shape in offers)))
        raise ValueError("\n  ".join(["the replicas' tensors can't be joined, so pad them first:", *lines]))
    bounds = [0, *accumulate(shape[0] for _, shape in offers)]
    return fetch(tensor, 0, list(pairwise(bounds)), [(0, bounds[-1])] * group.size, group)


def gather_objects(value: Any, group: Group) -> list[Any]:
    """Each rank's ``value``."""
    return list(map(pickle.loads, gather_bytes(Topic.TEXT, pickle.dumps(value), group.ranks)))
