"""Operations that real models need, each of which must run without a gather."""

import pytest
import torch
import torch.nn.functional as F
from helpers import check_passes
from programs import Comparison
from torch import nn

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


@pytest.mark.ranks(3)
def test_operands_with_different_periods():
    assert_stays_sharded(ALONG_THE_CUT, cut(0, 1, 3, 4, outer=2))
    for layout in cut(0, 1, 3, 4, outer=2), cut(0, 0, 0, 2, outer=4):
        assert_stays_sharded(
            ["x * y", "y * x", "torch.cat([x, y[:, :3]], 1)", "F.rms_norm(x, (8, 4), y[0])"], layout
        )


class Experts(nn.Module):
    """Each token goes to two of four experts."""

    def __init__(self):
        super().__init__()
        self.router, self.weight = nn.Linear(8, 4), nn.Parameter(torch.randn(4, 8, 8))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        scores, chosen = self.router(tokens).topk(2)
        experts, order = chosen.flatten().sort()
        ends = experts.bincount(minlength=4).cumsum(0).int()
        rows = F.grouped_mm(tokens[order // 2], self.weight, offs=ends)
        rows = torch.empty_like(rows).index_copy_(0, order, rows)
        return x + (rows.unflatten(0, (-1, 2)) * scores[..., None]).sum(1).view_as(x)


@pytest.mark.ranks(3)
def test_a_mixture_of_experts():
    for shape in (2, 7, 8), (1, 2, 8):
        check_passes(Experts(), [("ulysses", {"entry": "forward"})], torch.randn(shape))


class FrameByFrame(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv3d(2, 2, (1, 3, 3), padding=(0, 1, 1))

    def forward(self, x):
        frames, total = torch.empty(x.shape, device=x.device), x.new_zeros(*x.shape)
        for frame in range(x.size(2)):
            frames[:, :, frame : frame + 1] = self.conv(x[:, :, frame : frame + 1])
        total[..., 2:] += frames[..., :-2]
        return total


@pytest.mark.ranks(3)
def test_buffers_that_a_model_fills():
    check_passes(FrameByFrame(), ["patch_conv3d"], torch.randn(1, 2, 2, 3, 7))
