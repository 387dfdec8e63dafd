"""Operations that real models need, each of which must run without a gather."""

import pytest
import torch
from programs import Comparison

from surgery.comm.group import Group
from surgery.sharding.layout import Layout
from surgery.sharding.tensor import ShardedTensor

INDEX = "torch.tensor([7, 0, 3, 3, 6])"
ORDER = "torch.tensor([5, 2, 7, 0, 1, 6, 4, 3])"
ALONG_THE_CUT = [
    f"x[:, {INDEX} - 4]",
    f"x[:, {ORDER}.view(2, 4)]",
    f"x.index_select(1, {INDEX})",
    f"x.index_add(1, {INDEX}, y[:, :5], alpha=2)",
    f"x.clone().index_copy_(1, {ORDER}[:5], y[:, 3:])",
    f"x.index_fill(1, {INDEX}, 2.0)",
    f"x.transpose(0, 1).index_put(({INDEX},), y[:, :1].transpose(0, 1), accumulate=True)",
    "x[:, (y[0, :, 0] * 2).long().sort(stable=True)[1]]",
    "x.gather(1, (y[:, :3] > 0) * 7)",
    "x.new_zeros(2, 11, 4).index_copy_(1, torch.arange(8) + 2, y)",
]
ALONG_OTHER_DIMS = [
    "x.gather(2, y.argsort(2))",
    "x.gather(0, torch.ones(1, 8, 4).long())",
    "x.scatter(2, y.argsort(2), y)",
    "x.clone().scatter_add_(2, (y > 0).long(), y)",
    "x[..., torch.tensor([3, 3, 0])]",
]


def cut(*bounds, outer=1):
    return Layout(Group.world(), 1, bounds, outer)


def assert_stays_sharded(sources, layout):
    """``x`` has that layout, and ``y`` another one."""
    with Comparison(0, strict=True) as both:
        x, y = both.tensor([2, 8, 4], layout), both.tensor([2, 8, 4], cut(0, 0, 3, 8))
        for source in sources:
            both.run(source, x=x, y=y)
        assert [type(result) for _, result in both.values] == [ShardedTensor] * len(sources)


@pytest.mark.ranks(3)
def test_indexing():
    assert_stays_sharded(ALONG_THE_CUT + ALONG_OTHER_DIMS, cut(0, 5, 5, 8))


@pytest.mark.ranks(3)
def test_a_scale_that_is_too_small_to_change_the_size():
    with Comparison(0) as both:
        x = both.tensor([1, 2, 3, 2], cut(0, 1, 2, 2).at(3))
        both.run("F.interpolate(x, scale_factor=(1.3, 3.0), mode='bicubic')", x=x)
        both.run("F.interpolate(x[0], scale_factor=1.3)", x=x)


@pytest.mark.ranks(3)
def test_an_index_out_of_range_raises_on_every_rank():
    _, x = Comparison(0, strict=True).tensor([2, 8], cut(0, 5, 5, 8))
    with pytest.raises(IndexError):
        x[:, torch.tensor([0, 1, 8])]
    with pytest.raises(IndexError):
        x.index_copy(1, torch.tensor([-1]), x[:, :1])
