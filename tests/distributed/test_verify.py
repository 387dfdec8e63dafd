"""``surgery.verify`` accepts right passes, and names the module where a wrong one goes wrong."""

import copy
import json
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import nn

import surgery
from surgery import verify


@dataclass(frozen=True)
class Tamper(surgery.Pass):
    """Sends the result of one method through ``change``."""

    path: str
    change: Any

    def plan(self, plan):
        plan.wrap(self.path, lambda method, *args, **kwargs: self.change(method(*args, **kwargs)))


@dataclass(frozen=True)
class NoHalos(surgery.Pass):
    """Each rank convolves its own columns, and pads them with zeros."""

    def plan(self, plan):
        for path in plan.find(nn.Conv2d):
            plan.wrap(path, lambda conv, x: surgery.gather_sequence(conv(surgery.split_sequence(x, -1)), -1))


class Block(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, kernel, padding="same"), nn.BatchNorm2d(4)
        self.act = nn.SiLU(inplace=True)

    def forward(self, x):
        return x + self.act(self.norm(self.conv(x)))


def network():
    return nn.Sequential(Block(1), Block(3), Block(3))


def image():
    return torch.randn(2, 4, 6, 16)


def test_a_right_pass_and_an_untouched_model():
    model, x = network(), image()
    before, noise = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    for world_size in 1, 3:
        result = verify(model, ["patch_conv3d"], x, world_size=world_size, gradients=True)
        assert result and result.culprit is None and result.world_size == world_size
    names = {(d.kind, d.name) for d in result.differences}
    assert {("output", "output"), ("gradient", "inputs[0]"), ("buffer", "2.norm.running_var")} <= names
    assert {("gradient", name) for name, _ in model.named_parameters()} <= names
    assert str(result).startswith("OK: Sequential.forward with patch_conv3d on 3 ranks")

    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert type(model[0].conv) is nn.Conv2d and all(p.grad is None for p in model.parameters())
    assert not x.requires_grad and torch.get_rng_state().equal(noise)


def test_missing_halos_are_traced_to_the_first_wide_kernel_and_show_as_a_seam():
    result = verify(network().eval(), [NoHalos()], image(), world_size=2)
    assert not result and result.culprit == "1.conv"
    assert "First module that differs: 1.conv (Conv2d)" in str(result)
    _, errors = result.error_map
    assert (errors.amax(0) > 1e-4).nonzero().flatten().tolist() == [6, 7, 8, 9]


def on_last_rank(x):
    return x * 1.01 if dist.get_rank() == dist.get_world_size() - 1 else x


def one_element(x):
    x = x.clone()
    x[0, 0, 0, 0] += 1
    return x


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("1.norm", lambda x: x * 1.01),
        ("1", lambda x: x * 1.01),
        ("", lambda x: x * 1.01),
        ("0.act", one_element),
        ("2.conv", lambda x: x * torch.nan),
    ],
)
@pytest.mark.parametrize("sharded", [[], ["patch_conv3d"]], ids=["plain", "sharded"])
def test_the_culprit_is_the_module_that_adds_the_error(path, change, sharded):
    x = torch.randn(1, 4, 64, 65)  # more elements than a sketch has
    assert verify(network().eval(), [*sharded, Tamper(path, change)], x, world_size=2).culprit == path


def test_an_error_on_one_rank_only():
    result = verify(network().eval(), [Tamper("1.act", on_last_rank)], image(), world_size=3)
    assert result.culprit == "1.act" and result.differences[0].rank == 2 and result.error_map[1].max() > 1e-4


def test_a_small_error_is_traced_past_the_module_that_magnifies_it():
    model = nn.Sequential(nn.Identity(), nn.Linear(8, 8), nn.LayerNorm(8), nn.Identity())
    nn.init.constant_(model[1].bias, 10)
    passes = [Tamper("1", lambda x: x + 5e-4 * torch.eye(8))]
    assert verify(model, passes, torch.randn(8, 8), world_size=1).culprit == "1"


class Tiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.decoder, self.after = nn.Conv2d(4, 4, 1), network(), nn.Tanh()

    def decode(self, z):
        return torch.cat([self.after(self.decoder(self.before(tile))) for tile in z.split(8, -1)], -1)


@pytest.mark.parametrize("path", ["before", "decoder.1.conv", "after"])
def test_the_culprit_in_and_around_tiles_that_are_cut_again(path):
    passes = ["patch_conv3d", "vae_tile", Tamper(path, lambda x: x * 1.1)]
    result = verify(Tiled().eval(), passes, image(), method="decode", mesh={"tile": 2, "width": 2})
    assert result.culprit == path and result.world_size == 4
    assert result.report.passes[1].last_call == "2 tiles on tile=2 x width=2"


@pytest.mark.parametrize("change", [lambda x: 2 * x - x.detach(), torch.Tensor.detach], ids=["twice", "none"])
@pytest.mark.parametrize("sharded", [[], ["patch_conv3d"]], ids=["plain", "sharded"])
def test_a_wrong_backward_in_a_module_without_weights(change, sharded):
    arguments = network(), [*sharded, Tamper("1.act", change)], image()
    assert verify(*arguments, world_size=2)
    result = verify(*arguments, world_size=2, gradients=True)
    assert result.culprit == "1.act" and "in the backward pass" in str(result)


def test_modules_after_a_cut_off_gradient_are_not_blamed():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
    passes = [Tamper("1", torch.Tensor.detach)]
    assert verify(model, passes, torch.randn(3, 2), world_size=1, gradients=True).culprit == "1"


def test_weight_gradients_that_are_not_summed_over_the_ranks():
    result = verify(network(), [NoHalos(include="0")], image(), world_size=2, gradients=True)
    assert {d.name for d in result.differences if not d.ok} == {"0.conv.weight", "0.conv.bias"}
    assert result.culprit == "0.conv"


@dataclass(frozen=True)
class SpreadWeights(surgery.Pass):
    """Keeps one layer's weights as DTensors."""

    def plan(self, plan):
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

        mesh, layer = init_device_mesh("cpu", (dist.get_world_size(),)), copy.deepcopy(plan.model[0])
        for name, weight in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(distribute_tensor(weight.detach(), mesh, [Shard(0)])))
        plan.replace("0", layer)
        plan.wrap("0", lambda linear, x: linear(distribute_tensor(x, mesh, [Replicate()])).full_tensor())


def test_weights_and_gradients_that_are_spread():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Sequential(nn.Linear(4, 6)))
    model[0].requires_grad_(False)
    result = verify(model, {"1": [SpreadWeights()]}, torch.arange(9), world_size=2, gradients=True)
    assert result and [d.name for d in result.differences] == ["output", "1.0.weight", "1.0.bias"]


@pytest.mark.parametrize(
    ("dtype", "accepted", "refused"),
    [(torch.float64, 1e-9, 1e-6), (torch.float32, 1e-5, 1e-3), (torch.bfloat16, 2e-2, 2e-1)],
)
def test_the_tolerance_suits_the_dtype(dtype, accepted, refused):
    def agrees(error, **options):
        model, x = nn.Linear(4, 4, dtype=dtype), torch.randn(9, 4, dtype=dtype)
        return verify(model, [Tamper("", lambda y: y * (1 + error))], x, world_size=1, **options).ok

    assert agrees(accepted) and not agrees(refused) and agrees(refused, tolerance=2 * refused)


@torch.inference_mode()
def test_gradients_from_inside_inference_mode():
    assert verify(network(), ["patch_conv3d"], image(), world_size=1, gradients=True)


def test_autocast_reaches_the_ranks():
    with torch.autocast("cpu"):
        result = verify(nn.Linear(4, 4), [Tamper("", torch.Tensor.float)], torch.randn(2, 4), world_size=2)
    assert result.differences[0].problem == "is torch.float32, not torch.bfloat16"


class Structured(nn.Module):
    def forward(self, x, *, scale):
        masked = x.masked_fill(x < 0, torch.finfo(x.dtype).min)
        return {
            "noisy": scale * x + torch.rand_like(x),
            "more": SimpleNamespace(ids=(1e6 * x).long(), n=3),
            "masked": masked,
        }


@pytest.mark.parametrize(
    ("change", "wrong"),
    [
        (lambda out: out, {}),
        (lambda out: out | {"noisy": out["noisy"][None]}, {"output.noisy": "has shape (1, 8), not (8,)"}),
        (lambda out: out | {"noisy": None}, {"output.noisy": "is missing"}),
        (lambda out: out | {"masked": out["masked"] + 1}, {"output.masked": None}),
        (
            lambda out: out | {"more": SimpleNamespace(ids=out["more"].ids + 1, n=4)},
            {
                "output.more.ids": "has NaN, infinite or whole-number values that differ",
                "output.more.n": "is 4, not 3",
            },
        ),
    ],
)
def test_all_that_a_model_returns_is_compared(change, wrong):
    result = verify(Structured(), [Tamper("", change)], {"x": torch.randn(8), "scale": 2}, world_size=1)
    assert {d.name: d.problem for d in result.differences if not d.ok} == wrong
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["ok"] == (not wrong)


class Pipeline:
    def __init__(self):
        self.net = network()

    def __call__(self, x):
        return self.net(x).numpy(force=True)


def test_a_module_inside_another_object():
    assert verify(Pipeline(), {"net": ["patch_conv3d"]}, image(), world_size=2)
    assert verify(Pipeline(), {"net": [NoHalos()]}, image(), world_size=2).culprit == "net.1.conv"


@pytest.mark.ranks(2)
def test_inside_a_job_every_rank_gets_the_verdict():
    result = verify(network().eval(), [Tamper("2.act", on_last_rank)], image())
    assert (result.ok, result.culprit, result.world_size) == (False, "2.act", 2)
    with pytest.raises(ValueError, match="one of 2 ranks"):
        verify(network(), ["patch_conv3d"], image(), world_size=4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"passes": ["patch_conv"]}, "Did you mean 'patch_conv3d'"),
        ({"passes": ["ulysses"]}, "ulysses matched nothing"),
        ({"method": "forwar"}, "Did you mean 'forward'"),
        ({"inputs": torch.ones(1, 5, 3, 3)}, "the original model fails on these inputs: .*5 channels"),
        ({"inputs": torch.full((1, 4, 3, 3), torch.nan)}, "no tensor with a finite value"),
        ({"mesh": {"width": 3}}, "has 3 ranks, but the job has 2"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"model": network().to("meta")}, "meta device"),
        ({"model": surgery.apply_passes(network(), ["chunk"])}, r"surgery\.undo"),
    ],
)
def test_bad_input_is_a_value_error(change, message):
    arguments = {"model": network(), "passes": ["patch_conv3d"], "inputs": image(), "world_size": 2}
    with pytest.raises(ValueError, match=message):
        verify(**arguments | change)
