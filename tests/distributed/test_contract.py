"""Every built-in pass keeps the contract, and the assertion notices each way of breaking it."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from helpers import Net
from torch import nn

import surgery
from surgery.sharding import plan
from surgery.testing import assert_pass_contract

pytest_plugins = ["pytester"]


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Sequential(
            nn.Conv3d(2, 4, 3, padding=1, padding_mode="replicate"),
            nn.GroupNorm(2, 4),
            nn.Upsample(scale_factor=2),
            nn.Conv3d(4, 2, 3, padding=1),
        )

    def decode(self, z):
        return torch.cat([self.decoder(tile) for tile in z.split(5, -1)], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.qkv = 2, nn.Linear(8, 24)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, 4)).permute(2, 0, 3, 1, 4).unbind()
        return ((q @ k.transpose(-1, -2) / 2).softmax(-1) @ v).transpose(1, 2).flatten(2)


CONVOLUTIONAL = ["patch_conv3d", "vae_tile", "fold_upsample", "fold_padding", "chunk", "vae_fast"]
SEQUENTIAL = [["fuse_attention"], ["ulysses"], ["ring"], ["fuse_attention", "ulysses", "ring"]]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_passes_for_convolutions(name):
    assert_pass_contract(Vae(), [name], torch.randn(1, 2, 2, 3, 13), method="decode")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("on", ["first", "sharded", "all"])
def test_place_output(on):
    passes = ["patch_conv3d", "vae_tile", ("place_output", {"on": on})]
    assert_pass_contract(Vae(), passes, torch.randn(1, 2, 2, 3, 13), method="decode", gradients=False)


@pytest.mark.parametrize("passes", SEQUENTIAL, ids="+".join)
def test_passes_for_attention(passes):
    assert_pass_contract(nn.Sequential(Attention(), Attention()), passes, torch.randn(2, 11, 8), world_size=4)


def in_inference_only(method, x):
    return method(x) + (not torch.is_grad_enabled())


def leaves_a_mark(module, method, x):
    module.negative_slope, out = 0.01, method(x)
    module.negative_slope = 0.5
    return out


@dataclass(frozen=True)
class Flawed(surgery.Pass):
    flaw: str

    def plan(self, plan):
        linear, activation = plan.model
        plan.label("", "rewritten")
        if self.flaw == "output":
            plan.replace("1", nn.ReLU())
        elif self.flaw == "gradient":
            plan.wrap("1", lambda method, x: method(x).detach() + x - x.detach())
        elif self.flaw == "inference":
            plan.wrap("1", in_inference_only)
        elif self.flaw == "state":
            plan.replace("1", twin := nn.LeakyReLU())
            twin.register_buffer("extra", torch.ones(1))
        elif self.flaw == "attribute":
            linear.seen = True
        elif self.flaw == "hook":
            linear.register_forward_hook(lambda *_: None)
        elif self.flaw == "mark":
            plan.wrap("1", lambda method, x: leaves_a_mark(activation, method, x))


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("output", r"First module that differs: 1 \(ReLU\)"),
        ("gradient", "differs in the backward pass: 1"),
        ("inference", "without autograd.*: output is off by"),
        ("state", r"state_dict after the passes: 1\.extra is not in the original"),
        ("attribute", r"after undo: 0\.seen is new"),
        ("hook", r"after undo: 0\._forward_hooks has changed"),
        ("mark", "the result after undo: output is off by"),
    ],
)
def test_each_breach_is_named(flaw, message):
    model = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU())
    with pytest.raises(AssertionError, match=message):
        assert_pass_contract(model, [Flawed(flaw)], torch.randn(5, 4), world_size=2)


@dataclass(frozen=True, eq=False)
class Unequal(surgery.Pass):
    """Never the same pass twice, so nothing refuses it. The second time, it doubles the result."""

    def __eq__(self, other):
        return False

    def plan(self, plan):
        factor = 1 + len(plan.earlier)
        plan.wrap("", lambda method, x: factor * method(x))


def test_a_second_application_that_does_harm():
    with pytest.raises(AssertionError, match="when applied twice: output is off by"):
        assert_pass_contract(nn.Linear(2, 2), [Unequal()], torch.randn(3, 2), world_size=1)


@pytest.mark.parametrize("name", ["fft", "ifft"], ids=["planned", "eager"])
def test_the_rules_in_the_manual(name):
    function = getattr(torch.fft, name)
    model, x = Net(lambda x: function(x, dim=2).abs()), torch.randn(1, 4, 3, 2, 2)
    assert surgery.verify(model, ["patch_conv3d"], x, world_size=3).report.gathers
    manual = (Path(__file__).parents[2] / "docs/extending/writing-a-rule.md").read_text()
    (source,) = (
        code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if f"def {name}(" in code
    )
    exec(source, {"__name__": "__main__"})
    try:
        assert_pass_contract(model, ["patch_conv3d"], x, world_size=3)
    finally:
        del plan.RULES[function]
        surgery.run(lambda: plan.RULES.pop(function, None), world_size=3)


USERS_TESTS = """
import pytest, torch, torch.distributed as dist

@pytest.fixture
def rank_context():
    return torch.no_grad

@pytest.mark.ranks(1)
def test_passes(world_size):
    assert dist.get_world_size() == world_size and not torch.is_grad_enabled()

@pytest.mark.ranks(1)
def test_fails():
    assert dist.get_rank() == 5

@pytest.mark.ranks(1)
def test_skips():
    pytest.skip("not today")
"""


def test_the_plugin_in_a_users_project(pytester):
    pytester.makeconftest('pytest_plugins = ["surgery.testing"]')
    pytester.makepyfile(test_theirs=USERS_TESTS)
    result = pytester.runpytest_inprocess("--strict-markers", "-p", "no:timeout")
    result.assert_outcomes(passed=1, failed=1, skipped=1)
    result.stdout.fnmatch_lines(["*rank 0: Traceback*", "*assert dist.get_rank() == 5"])


@dataclass(frozen=True)
class Changing(surgery.Pass):
    how: str
    flaw: bool = False

    def plan(self, plan):
        first = plan.model[0]
        if self.flaw:
            first.seen = True
        if self.how == "activation":
            plan.replace("1", nn.ReLU())
        elif self.how == "head":
            plan.replace("3", nn.Linear(4, 2))
        else:  # the same function from other weights
            scaled = nn.Linear(4, 4)
            scaled.load_state_dict({name: 2 * x for name, x in first.state_dict().items()})
            plan.replace("0", nn.Sequential(scaled))
            plan.wrap("0", lambda method, x: method(x) / 2)


@pytest.mark.parametrize(
    ("how", "changes"),
    [("activation", ["output"]), ("weights", ["state_dict"]), ("head", ["state_dict", "output"])],
)
def test_a_declared_change_is_allowed_and_the_rest_is_checked(how, changes):
    model = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(), nn.BatchNorm1d(4), nn.Linear(4, 4))

    def check(changes, flaw=False, world_size=1):
        assert_pass_contract(
            model, [Changing(how, flaw)], torch.randn(5, 4), world_size=world_size, changes=changes
        )

    check(changes, world_size=2)
    for other in {"state_dict", "output"} - set(changes) or changes:
        with pytest.raises(AssertionError, match=r"MISMATCH|state_dict after the passes"):
            check(other)
    with pytest.raises(AssertionError, match=r"after undo: 0\.seen is new"):
        check(changes, flaw=True)
    with pytest.raises(ValueError, match="state_dict"):
        check("statedict")


def test_a_declared_change_does_not_excuse_a_second_application():
    with pytest.raises(AssertionError, match="when applied twice: output is off by"):
        assert_pass_contract(nn.Linear(2, 2), [Unequal()], torch.randn(3, 2), world_size=1, changes="output")
