"""The Python of a warm call, which is what an accelerator waits for. The other ranks are simulated."""

from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, inferred
from stacks import Stack
from support.costs import idle_modules, python_calls
from support.replanning import StalePlan, checking_plans
from torch import nn

from examples import Decoder
from surgery import apply_passes, report
from surgery.comm.group import Group
from surgery.comm.simulation import Simulation
from surgery.sharding import plan, signature
from surgery.sharding.context import Context
from surgery.sharding.layout import Layout
from surgery.sharding.tensor import distribute


def as_second_of(world_size):
    return Simulation(1, world_size, Counter(), torch.Tensor.zero_).running()


@pytest.fixture
def x():
    """Sharded along its width, on a rank with two neighbours."""
    with as_second_of(4):
        yield distribute(torch.randn(1, 4, 3, 16, 4), Layout.even(Group.world(), 3, 16), Context(defers=True))


@pytest.mark.parametrize(
    ("operation", "most_in_inference", "most_with_autograd"),
    [
        (lambda x, _: x + x, 30, 80),
        (lambda x, weight: F.linear(x, weight[:, :, 0, 0, 0]), 35, 125),
        (lambda x, weight: F.conv3d(x, weight, padding=1), 210, 360),
    ],
    ids=["add", "linear", "halo convolution"],
)
def test_the_calls_of_a_warm_operation(x, operation, most_in_inference, most_with_autograd):
    call = partial(operation, x.requires_grad_(), nn.Conv3d(4, 4, 3).weight)
    assert python_calls(call) <= most_with_autograd
    with torch.no_grad():
        assert python_calls(call) <= most_in_inference


@pytest.mark.parametrize(
    "passes", ["patch_conv3d", "vae_fast", "ulysses", "tensor_parallel", "shard_weights"]
)
@pytest.mark.parametrize("backward", [False, True], ids=["inference", "training"])
def test_a_block_runs_the_same_python_on_4_and_on_512_ranks(passes, backward):
    def calls_on(size):
        if passes in ("patch_conv3d", "vae_fast"):
            model, x = Decoder(), torch.randn(1, 4, 2, 2, 4 * size)
        else:
            model, x = Stack(1, dim=size, heads=size, key_heads=size), torch.randn(1, size, 5)
        with as_second_of(size):
            apply_passes(model, [passes], strict=True)
            return python_calls(lambda: model(x).sum().backward() if backward else inferred(model, x))

    assert calls_on(512) == pytest.approx(calls_on(4), rel=0.1)


@pytest.mark.parametrize("passes", ["tensor_parallel", "shard_weights", "ulysses", "data_parallel"])
def test_idle_modules_cost_nothing(passes):
    def calls_with(count):
        model, x = Stack(2, dim=8, heads=2), torch.randn(2, 6, 5)
        with as_second_of(2):
            apply_passes(model, [passes]).idle = idle_modules(count)
            return [python_calls(f) for f in (partial(inferred, model, x), lambda: model(x).sum().backward())]

    assert calls_with(1000) == pytest.approx(calls_with(3), abs=20)


def test_a_fallback_gather_does_not_walk_the_model():
    def calls_with(count):
        model, x = Net(lambda x, _: x.cumsum(-1), idle_modules(count)), torch.randn(1, 4, 2, 2, 8)
        with as_second_of(2):
            calls = python_calls(partial(inferred, apply_passes(model, ["patch_conv3d"]), x))
            assert report(model).gathers
        return calls

    assert calls_with(1000) == pytest.approx(calls_with(3), abs=20)


class WithHiddenStates(Stack):
    def forward(self, x):
        states = [self.stem(x)]
        for block in self.blocks:
            states.append(block(states[-1], x.new_ones(2, 8)))
        return states


@pytest.mark.parametrize("passes", ["tensor_parallel", "ulysses"])
def test_backward_is_linear_in_the_blocks(passes):
    def calls_with(depth):
        model, x = WithHiddenStates(depth, dim=8, heads=2), torch.randn(2, 6, 5)
        with as_second_of(2):
            apply_passes(model, [passes])
            return python_calls(lambda: sum(model(x)).sum().backward())

    assert calls_with(20) <= 10.5 * calls_with(2)


def test_a_float_that_changes_each_step_needs_no_new_plan(x):
    plans = set()
    for scale in torch.rand(5).tolist():
        for out in x * scale, torch.add(x * 0, x, alpha=scale), x.clone().mul_(scale):
            torch.testing.assert_close(out.local, x.local * scale)
        plans.add(len(x.context.plans))
    assert len(plans) == 1


def test_the_cache_of_plans_is_bounded(x):
    with mock.patch.object(signature, "MOST_PLANS", 8):
        for length in range(1, 30):
            assert x.repeat(length, 1, 1, 1, 1).size(0) == length
    assert len(x.context.plans) == 8
    assert len(x.context.specs) < 30


def test_a_rule_that_reads_other_state_is_caught(x):
    scales = iter([2, 3])

    def impure(call, input):
        return plan.OpPlan(partial(torch.mul, other=next(scales)), [input.local], call.sharded(input.layout))

    with mock.patch.dict(plan.RULES, {torch.sinc: impure}), checking_plans():
        torch.sinc(x)
        with pytest.raises(StalePlan, match="is 2 in the cache, but 3 now"):
            torch.sinc(x)
