"""``shard_weights``."""

import copy

import pytest
import torch
from helpers import assert_same
from stacks import Stack, check_training
from torch import nn

from surgery import apply_passes


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "others", [[], ["ulysses"], ["data_parallel", "ulysses"], ["tensor_parallel", "ring"]], ids="+".join
)
def test_training(others):
    model = Stack(1, checkpointed=len(others) == 1)
    check_training(model, [*others, "shard_weights"], torch.randn(3, 7, 5), torch.randn(1, 4, 5))


class Tied(nn.Module):
    """Uses its weights outside their modules, and through views."""

    def __init__(self):
        super().__init__()
        self.conv, self.table = nn.Conv3d(2, 6, 3, padding=1), nn.Parameter(torch.randn(1, 6, 1, 1, 1))
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 5)
        self.second.weight = self.first.weight

    def forward(self, x):
        x = self.conv(x) * (1 + self.table.to(x.dtype))
        return self.second(self.first(x).relu_()).mul_(2) @ self.first.weight.t()[:, 1:]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("others", [[], ["vae_fast"]], ids="+".join)
def test_tied_weights_and_uses_outside_their_module(others):
    check_training(Tied(), ["shard_weights", *others], torch.randn(1, 2, 2, 3, 5), strict=not others)


@pytest.mark.ranks(2)
def test_gathered_weights_are_not_kept_for_the_backward_pass():
    model = apply_passes(nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 8)), ["shard_weights"])
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = model(torch.randn(3, 16, requires_grad=True))
    assert [x.untyped_storage().nbytes() for x in saved if 3 not in x.shape] == [0, 0]
    with torch.no_grad():
        model[1].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified in place"):
        out.sum().backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["shard_weights", "tensor_parallel", "pipeline_parallel"])
@pytest.mark.parametrize("kind", ["foreach", "fused", "amsgrad"])
def test_adamw_and_autocast(name, kind):
    model, x = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)), torch.randn(3, 8)
    reference = copy.deepcopy(model)
    apply_passes(model, [name], strict=True)
    outputs = []
    for module in model, reference:
        optimizer = torch.optim.AdamW(module.parameters(), lr=0.01, **{kind: True})
        for _ in range(2):
            optimizer.zero_grad()
            module(x).square().mean().backward()
            optimizer.step()
        with torch.autocast(x.device.type, torch.bfloat16):
            outputs.append((module(x).detach(), module.double()(x.double()).detach()))
    assert_same(outputs[0][0], outputs[1][0], 2e-2)
    assert_same(outputs[0][1], outputs[1][1])


@pytest.mark.ranks(2)
def test_a_gradient_scaler_sees_an_infinity_on_any_rank():
    model = apply_passes(nn.Linear(4, 4), ["shard_weights"], strict=True)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), lr=0.1),
        torch.amp.GradScaler(model.weight.device.type),
    )
    before = model.weight.full_tensor().detach()
    for spoil in True, False:
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(1, 4)).sum()).backward()
        if spoil:
            model.weight.grad[3:] = torch.inf
        scaler.unscale_(optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
        scaler.step(optimizer)
        scaler.update()
    assert_same(norm, torch.tensor(20.0).sqrt())
    assert_same(model.weight.full_tensor().detach(), before - 0.1)
