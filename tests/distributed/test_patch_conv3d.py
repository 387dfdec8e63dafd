"""``PatchConv3d`` and its pass, on small models."""

import copy
import io
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import Net, assert_same, check_passes, counted, device_type, rank
from safetensors.torch import load, save
from support.patch_conv3d import PASS, Causal, video
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from surgery import PatchConv3d, apply_passes, report, undo
from surgery.testing import assert_pass_contract


class Standardized(nn.Conv3d):
    def forward(self, x):
        weight = self.weight - self.weight.mean((1, 2, 3, 4), keepdim=True)
        return F.conv3d(x, weight, self.bias, padding=1)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs, norm):
            return nn.Sequential(nn.Conv3d(inputs, outputs, 3, padding=1), norm, nn.LeakyReLU(inplace=True))

        self.top = block(1, 4, nn.InstanceNorm3d(4, affine=True, track_running_stats=True))
        self.middle = block(4, 8, nn.BatchNorm3d(8))
        self.bottom = block(8, 8, nn.Sequential(nn.GroupNorm(2, 8), nn.Dropout3d(0.2), nn.Dropout(0.1)))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Conv3d(8, 8, 1), nn.Sigmoid())
        self.up = nn.ConvTranspose3d(16, 4, 3, stride=2, padding=1)
        self.head = nn.Conv3d(8, 2, 1)

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(F.max_pool3d(top, 2))
        bottom = self.bottom(F.avg_pool3d(middle, 2))
        bottom = F.interpolate(bottom * self.gate(bottom), middle.shape[2:], mode="trilinear")
        up = self.up(torch.cat([bottom, middle], 1), output_size=top.shape[2:])
        return self.head(torch.cat([up, top], 1)).softmax(1)


@pytest.mark.ranks(1, 3)
def test_by_hand(world_size):
    layer, conv, x = (
        PatchConv3d(4, 6, 3, stride=2, padding=1),
        nn.Conv3d(4, 6, 3, stride=2, padding=1),
        video(24),
    )
    conv.load_state_dict(layer.state_dict())
    (actual, mine), (expected, everything) = counted(layer, x), counted(conv, x)
    assert_same(actual, expected)
    assert mine == everything / world_size
    assert_same(layer(input=x), expected)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("groups", [1, 4])
def test_gradients_of_a_bare_root(groups):
    for geometry in (3, 1, 1, 1), (4, 4, 0, 1), (7, 2, 3, 1), (3, 1, 2, 2):
        conv = nn.Conv3d(4, 8, *geometry, groups=groups)
        check_passes(conv, PASS, torch.randn(2, 4, 5, 8, 19))
        assert type(conv) is PatchConv3d and type(undo(conv)) is nn.Conv3d


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dim", ["width", "height", "depth"])
@pytest.mark.parametrize("training", [True, False])
def test_unet(dim, training):
    check_passes(
        UNet().double().train(training),
        [("patch_conv3d", {"dim": dim})],
        torch.randn(2, 1, 8, 12, 20).double(),
    )


@pytest.mark.ranks(2)
def test_subclasses_keep_their_class_and_forward():
    model = nn.Sequential(
        Causal(4), Standardized(4, 4, 3), nn.utils.parametrizations.weight_norm(nn.Conv3d(4, 4, 1))
    )
    check_passes(model, PASS, video())
    assert all(isinstance(conv, PatchConv3d) for conv in model)
    assert isinstance(model[0], Causal) and isinstance(model[1], Standardized)


def attend_and_upsample(x, conv):
    tokens = conv(x).flatten(2).transpose(1, 2)[:, None]
    attended = F.scaled_dot_product_attention(tokens, tokens, tokens)
    by_hand = (tokens @ tokens.mT).softmax(-1) @ tokens
    return F.interpolate((attended + by_hand)[:, 0].mT.reshape(x.shape), scale_factor=2)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("width", [1, 2, 3, 5, 9])
def test_empty_and_thin_pieces(width):
    for kernel in 3, 7:
        check_passes(Net(attend_and_upsample, nn.Conv3d(4, 4, kernel, padding="same")), PASS, video(width))


def blend_columns(x):
    other = x.flip(-1) * 2
    for column in range(4):
        x[..., column] = other[..., column - 4] * 0.25 + x[..., column] * 0.75
    x[..., 5:9] = other[..., :4]
    x.unsqueeze_(0).transpose_(0, 1)
    return x


@pytest.mark.ranks(3)
def test_writes_through_views():
    assert_pass_contract(Net(blend_columns), PASS, video())


class Positional(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(4, 1, 1, 11))

    def forward(self, x):
        total = self.table.expand_as(x) * 1
        total *= x
        return x * self.table + total


@pytest.mark.ranks(2)
def test_a_full_width_parameter_gets_a_plain_gradient():
    assert_pass_contract(nn.Sequential(nn.Conv3d(4, 4, 1), Positional()), PASS, video(), strict=False)


@pytest.mark.ranks(3)
def test_second_derivatives():
    model, x = (
        Net(lambda x, *more: more[1](more[0](x).tanh()), nn.GroupNorm(2, 4), Causal(4)).double(),
        video(2).double(),
    )
    results = []
    for module in copy.deepcopy(model), apply_passes(model, PASS, strict=True):
        (slope,) = torch.autograd.grad(module(x.requires_grad_()).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), list(module.parameters())))
    torch.testing.assert_close(*results)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_part_of_a_forward(reentrant):
    def forward(x, conv, norm):
        return checkpoint(lambda y: norm(conv(y)).sin(), x, use_reentrant=reentrant)

    assert_pass_contract(Net(forward, Causal(4), nn.GroupNorm(2, 4)), PASS, video())


class CheckpointsItsStart(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = Causal(4), nn.GroupNorm(2, 4), Causal(4)

    def forward(self, x):
        return checkpoint(lambda y: self.second(self.norm(self.first(y))), x, use_reentrant=False)


@pytest.mark.ranks(2)
def test_checkpointing_from_the_plain_input():
    assert_pass_contract(CheckpointsItsStart(), PASS, video())


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate):
        ctx.save_for_backward(x, gate)
        return x * gate

    @staticmethod
    def backward(ctx, grad):
        x, gate = ctx.saved_tensors
        return grad * gate, (grad * x).sum((0, 2, 3), keepdim=True)[0]


@pytest.mark.ranks(2)
def test_a_custom_autograd_function():
    assert_pass_contract(Net(lambda x, holder: Gate.apply(x, holder.table), Positional()), PASS, video())


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = Causal(4)
        self.register_buffer("average", torch.zeros(()))

    def forward(self, x, cache):
        cache["last"] = self.conv(x) + cache.get("last", 0)
        self.average = 0.5 * self.average + cache["last"].detach()
        return self.average * 2, cache


@pytest.mark.ranks(2)
def test_what_a_call_stores_is_plain_afterwards():
    reference, x = Streaming(), video()
    model, cache, expected_cache = apply_passes(copy.deepcopy(reference), PASS), {}, {}
    for _ in range(2):
        out, returned = model(x, cache)
        assert_same(out, reference(x, expected_cache)[0])
        assert returned is cache
        assert_same(cache["last"], expected_cache["last"])
        assert_same(model.state_dict()["average"], reference.average)


@pytest.mark.ranks(3)
def test_statistics_keep_their_precision():
    model = Net(lambda x, norm: norm(x + 1000), nn.GroupNorm(2, 4))
    x = video()
    exact = copy.deepcopy(model).double()(x.double())
    assert_same(apply_passes(model, PASS)(x).double(), exact, 2e-4)


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.fft(x).conj().imag


@pytest.mark.ranks(2)
def test_an_unknown_operation_gathers_and_is_reported():
    model = nn.Sequential(Causal(4), Spectrum(), Causal(4))
    check_passes(model, PASS, video(), strict=False)
    assert report(model).gathers == {("1", "aten._fft_r2c.default"): 1}
    assert "gathered 1x for aten._fft_r2c.default in 1" in str(report(model))

    apply_passes(undo(model), PASS, strict=True)
    with pytest.raises(RuntimeError, match=r"in 1: aten._fft_r2c.default has no rule"):
        model(video())


@pytest.mark.ranks(2)
def test_complex_values():
    assert_pass_contract(Net(lambda x: (torch.complex(x, x.sin()).conj() * (1 + 2j)).imag), PASS, video())


class Foreign(nn.Module):
    def forward(self, x):
        assert x.data_ptr()
        return x.mul_(2)


@pytest.mark.ranks(2)
def test_leaving_torch_gathers_or_raises():
    model = Net(lambda x: torch.tensor(x.tolist()) + torch.tensor(x.numpy()) + x[0, 0, 0, 0, 7].item())
    with torch.no_grad():
        expected = model(x := video())
        assert_same(apply_passes(model, PASS)(x), expected)

    model = Net(lambda x, foreign, conv: conv(foreign(x) + x), Foreign(), Causal(4))
    with pytest.raises(RuntimeError, match=r"in more.0: the memory of a sharded tensor .* exclude="):
        apply_passes(model, PASS)(x)
    check_passes(undo(model), [("patch_conv3d", {"exclude": Foreign})], x)


@pytest.mark.ranks(3)
def test_noise_is_the_first_ranks():
    model = Net(lambda x: F.dropout(x + torch.randn_like(x) + torch.randn(x.shape), 0.5))
    x = video()
    torch.manual_seed(100)
    expected, next_on_first = model(x), torch.rand(1)
    next_on_others = torch.rand(1, generator=torch.Generator(device_type()).manual_seed(100 + rank()))
    apply_passes(model, PASS, strict=True)
    torch.manual_seed(100 + rank())
    assert_same(model(x), expected)
    assert torch.rand(1) == (next_on_others if rank() else next_on_first)


@pytest.mark.ranks(2)
def test_ranks_that_disagree_all_raise_and_can_go_on():
    model = Net(torch.relu)
    expected = model(x := video())
    apply_passes(model, PASS)
    with pytest.raises(
        RuntimeError, match=r"(?s)rank 0: forward\(float32\[2, 4, 3, 4, 8\].*rank 1: .*4, 9\]"
    ):
        model(video(8 + rank()))
    with pytest.raises(RuntimeError, match="channels"):
        model(torch.ones_like(video(2, channels=3)))
    assert_same(model(x), expected)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", ["dict", "mesh", "submesh", "group"])
def test_subgroups_with_different_data(kind):
    model = Causal(4)
    torch.manual_seed(rank() % 2)  # the groups are {0, 2} and {1, 3}
    x, mesh = video(), init_device_mesh(device_type(), (2, 2), mesh_dim_names=("width", "data"))
    if kind == "group":
        assert_same(PatchConv3d.from_conv(model, group=mesh.get_group("width"))(x), model(x))
    else:
        meshes = {"dict": {"width": 2, "data": 2}, "mesh": mesh, "submesh": mesh["width"]}
        check_passes(model, PASS, x, mesh=meshes[kind])


@pytest.mark.ranks(3)
def test_the_users_collectives_may_be_in_flight():
    model, x = nn.Sequential(*(Causal(4) for _ in range(6))), video()
    expected, total = model(x), torch.ones(1000)
    apply_passes(model, PASS)
    work = dist.all_reduce(total, async_op=True) if rank() else None  # the first rank joins late
    assert_same(model(x), expected)
    (work or dist.all_reduce(total, async_op=True)).wait()
    assert total.eq(3).all()


@pytest.mark.ranks(2)
def test_state_survives():
    shared = Causal(4)
    model = nn.Sequential(shared, nn.Conv3d(4, 4, 3, padding=1), shared).eval()
    model[1].weight = shared.weight
    model[1].bias.requires_grad_(False)
    calls = []
    handle = shared.register_forward_hook(lambda module, args, out: calls.append(out.shape))
    parameters, x = list(model.parameters()), video()
    expected = model(x)
    before = save({name: tensor.clone() for name, tensor in model.state_dict().items()})

    apply_passes(model, PASS)
    assert model[0] is model[2] and not any(module.training for module in model.modules())
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert save({name: tensor.clone() for name, tensor in model.state_dict().items()}) == before
    nn.init.zeros_(shared.weight)
    model.load_state_dict(load(before))
    assert_same(model(x), expected)
    assert calls == [x.shape] * 4
    handle.remove()
    model(x)
    assert len(calls) == 4


@pytest.mark.ranks(2)
def test_a_deep_copy_is_independent():
    model = apply_passes(nn.Sequential(Causal(4), nn.ReLU(), Causal(4)), PASS)
    twin, x = copy.deepcopy(model), video()
    nn.init.zeros_(twin[2].weight)
    assert not torch.equal(twin(x), model(x))
    assert type(undo(twin)[0]) is Causal and isinstance(model[0], PatchConv3d)
    with pytest.raises(TypeError, match="state_dict"):
        torch.save(model, io.BytesIO())


@dataclass(frozen=True, slots=True)
class Frozen:
    items: dict


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Causal(4), Causal(4)

    def restore(self, x):
        y = self.first(x)
        self.was_sharded = type(y) is not torch.Tensor
        return Frozen({"video": (self.second(y), None)})


@pytest.mark.ranks(2)
def test_methods_option():
    model, x = Codec(), video()
    expected = model.restore(x).items["video"][0]
    for methods in [], ["restore"]:
        apply_passes(undo(model), [("patch_conv3d", {"methods": methods})])
        assert_same(model.restore(x).items["video"][0], expected)
        assert model.was_sharded == bool(methods)
