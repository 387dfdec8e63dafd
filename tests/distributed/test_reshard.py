"""The building blocks for hand-written parallel models."""

import pytest
import torch
from helpers import device_type, rank
from torch.distributed.device_mesh import init_device_mesh

from surgery import ReshardLayer, all_gather, all_to_all, gather_sequence, split_sequence


@pytest.mark.ranks(1, 2, 3, 4)
def test_all_to_all_gives_the_exchanged_tensor_itself(world_size):
    base = torch.arange(3.0 * 8 * 4 * 2).view(3, 8, 4, 2)
    strided = torch.arange(2.0 * 3 * 8 * 4 * 2).view(2, 4, 8, 6).permute(3, 2, 1, 0)[::2]
    cases = [(base, 1, 2), (base.transpose(0, 1), 0, 2), (strided, 1, -2), (base[0, :2, :3, 0], 0, 1)]
    for full, tokens, heads in cases:
        mine = full.tensor_split(world_size, tokens)[rank()].detach().requires_grad_()
        by_heads = ReshardLayer(heads, tokens)(mine)
        assert by_heads.equal(full.tensor_split(world_size, heads)[rank()])
        assert all_to_all(by_heads, tokens, heads).equal(mine)
        (by_heads.square() / 2).sum().backward()
        assert mine.grad.equal(mine)


@pytest.mark.ranks(4)
def test_all_to_all_on_a_dtensor_and_a_subgroup():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh, full = (
        init_device_mesh(device_type(), (2, 2), mesh_dim_names=("ulysses", "data")),
        torch.randn(2, 7, 3),
    )
    x = distribute_tensor(full, mesh, [Shard(1), Replicate()])
    moved = ReshardLayer(-1, 1, axis="ulysses")(x)
    assert moved.placements == (Shard(2), Replicate()) and moved.full_tensor().equal(full)
    assert all_to_all(x.to_local(), 2, 1, group=mesh["ulysses"]).equal(moved.to_local())
    for axis, message in ("data", "not Shard"), ("ulyses", "Did you mean 'ulysses'"), (None, "name one"):
        with pytest.raises(ValueError, match=message):
            all_to_all(x, 2, 1, axis=axis)


@pytest.mark.ranks(1, 3)
def test_split_and_gather_nested_values(world_size):
    x, ids = torch.randn(2, 7, 3, requires_grad=True), torch.arange(4).view(2, 2)
    pieces = split_sequence({"x": x, "more": [None, (ids, "text")]})
    assert pieces["x"].equal(x.tensor_split(world_size, 1)[rank()]) and pieces["more"][0] is None
    pieces["x"] = pieces["x"].square()
    joined = gather_sequence(pieces)
    assert (
        joined["x"].equal(x.square()) and joined["more"][1][0].equal(ids) and joined["more"][1][1] == "text"
    )
    joined["x"].sum().backward()
    assert x.grad.equal(2 * x)
    assert gather_sequence(split_sequence(x, -1), -1).equal(x) and split_sequence(None) is None


@pytest.mark.ranks(3)
def test_all_gather_with_uneven_sizes():
    parts = [torch.full((2, size), float(size)) for size in (2, 0, 3)]
    mine = parts[rank()].clone().requires_grad_()
    assert all(a.equal(b) for a, b in zip(all_gather(mine, 1, separate=True), parts, strict=True))
    joined = all_gather(mine, -1)
    assert joined.equal(torch.cat(parts, 1))
    (joined * (rank() + 1)).sum().backward()
    assert mine.grad.eq(6).all()


@pytest.mark.ranks(2)
def test_mismatches_raise_on_every_rank():
    for call in all_gather, split_sequence, lambda x, dim: all_to_all(x, 1, dim):
        with pytest.raises(RuntimeError, match=r"(?s)rank 0: .*\[2, 3\].*rank 1: .*\[2, 4\]"):
            call(torch.ones(2, 3 + rank()), 0)
    with pytest.raises(ValueError, match="no dim 2"):
        all_gather(torch.ones(2, 3), 2)
    with pytest.raises(ValueError, match="both dim 1"):
        all_to_all(torch.ones(2, 3), 1, -1)
