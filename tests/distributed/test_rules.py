"""Operations that real models need, each of which must run without a gather."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, check_passes
from programs import Comparison
from torch import nn

from surgery import apply_passes
from surgery.comm.collectives import fetch
from surgery.comm.group import Group
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout
from surgery.sharding.subclass import ShardedTensor
from surgery.sharding.tensor import distribute

INDEX = "torch.tensor([7, 0, 3, 3, 6])"
ORDER = "torch.tensor([5, 2, 7, 0, 1, 6, 4, 3])"
ALONG_THE_SHARDED_DIM = [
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
    assert_stays_sharded(ALONG_THE_SHARDED_DIM + ALONG_OTHER_DIMS, cut(0, 5, 5, 8))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_common_operations_need_no_gather(dim):
    shape, classes = [4, 8, 6], "(y[:, 0] * 9).long() % 8, y[0, :, 0].detach().exp(), ignore_index=3"
    sources = [
        *(f"x.{name}({dim})" for name in ("softmax", "log_softmax")),
        f"torch._safe_softmax(x.masked_fill(y > -1, -torch.inf), {dim})",
        f"(x + torch.finfo(x.dtype).min).softmax({dim})",
        "F.logsigmoid(x)",
        "torch.constant_pad_nd(x, (1, 2, -1, 3), 0.5)",
        "torch.ops.aten.constant_pad_nd(x, (2, 1, 1, 0, 0, 1))",
        *("x.tril(1)", "x.triu(-2)", "x.clone().tril_(-1)", "x.clone().triu_()"),
        *(
            f"F.adaptive_{kind}_pool2d(x.round(), {size})"
            for kind in ("avg", "max")
            for size in (1, 2, (5, 7))
        ),
    ]
    for reduction in "none", "mean", "sum":
        losses = [
            *(f"F.{name}_loss(x, y" for name in ("mse", "l1", "smooth_l1", "huber")),
            "F.soft_margin_loss(x, y.detach().sign()",
            "F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), y[0].detach().exp()",
            "F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=y[0, 0].detach().exp()",
            *[f"F.nll_loss(x, {classes}", f"F.cross_entropy(x, {classes}, label_smoothing=0.1"] * (dim != 1),
        ]
        sources += [f"{loss}, reduction={reduction!r})" for loss in losses]
    with Comparison(0, strict=True) as both:
        x, y = both.tensor(shape, cut(0, 1, 1, shape[dim]).at(dim)), both.tensor(shape)
        for source in sources:
            both.run(source, x=x, y=y)
        assert len(both.values) == len(sources)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "source",
    [
        "F.batch_norm(x, mean, var, training=True)",
        "F.instance_norm(x, mean, var)",
        "torch.batch_norm(x, None, None, mean, var, True, 0.1, 1e-5, False)",
        "torch.native_batch_norm(x, None, None, mean, var, True, 0.1, 1e-5)[0]",
    ],
)
def test_a_gather_writes_running_statistics_back(source):
    with Comparison(0, grad=False) as both:
        mean, var = (both.tensor([8], cut(0, 5, 5, 8).at(0)) for _ in range(2))
        for layout in None, cut(0, 0, 3, 8):
            both.run(source, x=both.tensor([2, 8, 4], layout), mean=mean, var=var)
        assert len(both.values) == 2
        both.values += [mean, var]


@pytest.mark.ranks(3)
def test_a_sparse_tensor_is_added_in_place():
    with Comparison(0) as both:
        x, y = both.tensor([2, 8], cut(0, 5, 5, 8)), both.tensor([2, 8])
        both.run("x.add_(y.detach().to_sparse())", x=x, y=y)
        assert both.values[0][1] is x[1]
        both.run("x + y.detach().to_sparse()", x=x, y=y)


@pytest.mark.ranks(3)
def test_splitting_at_sharded_positions():
    with Comparison(0) as both:
        at = torch.tensor([1, 3, 6]), distribute(torch.tensor([1, 3, 6]), cut(0, 1, 1, 3).at(0), both.context)
        for layout in None, cut(0, 5, 5, 8):
            both.run("x.tensor_split(at, 1)[2]", x=both.tensor([2, 8], layout), at=at)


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
    assert_stays_sharded(ALONG_THE_SHARDED_DIM, cut(0, 1, 3, 4, outer=2))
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


@pytest.mark.ranks(2)
@pytest.mark.parametrize("training", [True, False])
def test_a_norm_whose_gradient_is_channels_last_with_a_batch_of_one(training):
    """Torch's own batch norm gives a wrong gradient for these strides."""
    context, (mean, var) = Context(strict=True), torch.rand(2, 4)
    x = torch.randn(1, 4, 2, 6, requires_grad=True)
    grad = torch.randn(2, 6, 1, 4).permute(2, 3, 0, 1)
    layout = Layout.even(Group.world(), 3, 6)
    out = F.batch_norm(distribute(x, layout, context), mean.clone(), var.clone(), training=training)
    shard = layout.take(grad).permute(2, 3, 0, 1).contiguous()
    (actual,) = torch.autograd.grad(out.to_local(), x, shard.as_strided((1, 4, 2, 3), (4, 1, 12, 4)))
    (expected,) = torch.autograd.grad(F.batch_norm(x, mean, var, training=training), x, grad.contiguous())
    torch.testing.assert_close(actual, expected)


def written_through_a_detached_view(x):
    saved = x.exp()
    with torch.no_grad():
        saved.detach()[:, :2].add_(1)
    return saved


def written_through_a_view_from_no_grad(x):
    base = torch.ones_like(x)
    with torch.no_grad():
        view = base[:, :2]
    view.mul_(x[:, :2])
    return base * x


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_training_call", [True, False])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (written_through_a_detached_view, "modified by an inplace"),
        (written_through_a_view_from_no_grad, "no_grad"),
    ],
)
def test_autograd_refuses_what_it_does_on_one_device(function, message, is_training_call):
    @torch.enable_grad()
    def with_gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x).sum(), x)

    model = apply_passes(Net(with_gradient), ["patch_conv3d"])
    with torch.set_grad_enabled(is_training_call), pytest.raises(RuntimeError, match=message):
        model(torch.randn(1, 4, 2, 2, 6))


@pytest.mark.ranks(2)
def test_scalars_and_dtypes_that_are_easily_confused():
    x = distribute(
        whole := torch.randint(9, (3, 4), dtype=torch.int16), Layout.even(Group.world(), 1, 4), Context()
    )
    assert torch.equal(x @ x.T, whole @ whole.T)  # gloo can't sum int16
    signs = [F.pad(x.float(), (1, 0), value=zero).full_tensor()[0, 0].signbit() for zero in (0.0, -0.0)]
    assert signs == [False, True]


@pytest.mark.ranks(2)
def test_a_shard_with_no_elements_still_changes_its_shape():
    assert fetch(torch.ones(0, 4), 1, [(0, 4), (4, 8)], [(0, 7), (1, 8)], Group.world()).shape == (0, 7)
