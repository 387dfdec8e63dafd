"""Ranks that hold different inputs, weights or generators."""

import copy
import random

import numpy as np
import pytest
import torch
from helpers import assert_same, rank
from torch import nn

import surgery
from examples import compare, every_pass, example
from surgery import apply_passes


def differing(subject):
    return pytest.raises(RuntimeError, match=f"(?s)disagree on {subject}.*check_values=False")


@pytest.mark.ranks(2)
@every_pass
def test_inputs_that_differ_are_refused_and_rounding_is_not(name):
    model, reference, x = example(name)
    apply_passes(model, [name])
    for _ in range(2):
        for other in x.flip(-1), x * 1.01:
            with differing("argument 0"):
                model(other if rank() else x)
        assert_same(model(x * (1 + 1e-6 * rank())).detach(), reference(x).detach())


@pytest.mark.ranks(2)
@every_pass
def test_weights_from_different_seeds(name):
    x = example(name)[2]
    torch.manual_seed(rank())
    model = apply_passes(example(name)[0], [name])
    with differing("the values of"):
        model(x)
    torch.manual_seed(5)
    reference = example(name)[0]
    model.load_state_dict(reference.state_dict())
    compare(model, reference, x)


@pytest.mark.ranks(2)
@torch.no_grad()
def test_a_weight_or_a_mode_that_one_rank_changes_later():
    model, reference, x = example("ulysses")
    compare(apply_passes(model, ["ulysses"]), reference, x)
    with pytest.raises(RuntimeError, match="disagree on the mode of"):
        model.train(rank() == 0)(x)
    compare(model.train(), reference, x)
    if rank():
        model.blocks[1].up.weight.mul_(2)
    with differing(r"the values of blocks\.1\.up\.weight"):
        model(x)


class Scaling(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.linear, self.factor = nn.Linear(4, 4), factor
        self.torch, self.numpy = torch.Generator(), np.random.default_rng()

    def forward(self, x, option=None):
        return self.linear(x) * self.factor(self, option)


@pytest.mark.ranks(2)
def test_arguments_of_other_kinds():
    model, x = apply_passes(Scaling(lambda *_: 1), ["data_parallel"]), torch.randn(2, 4)
    me = rank()
    for option in me, 0.5 + me, "ab"[me], {"ids": [torch.tensor([7, 7 + me])]}, np.arange(3) * me:
        with differing("argument option"):
            model(x, option=option)


@pytest.mark.ranks(2)
def test_the_check_can_be_turned_off():
    model, reference, x = example("data_parallel")
    surgery.init(check_values=False)
    x[1 - rank()] = 0  # each rank reads only its own sample
    assert_same(apply_passes(model, ["data_parallel"])(x)[rank()].detach(), reference(x)[rank()].detach())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "draw",
    [
        lambda *_: random.random(),
        lambda *_: np.random.rand(),
        lambda self, _: torch.rand(4, generator=self.torch),
        lambda self, _: self.numpy.random(),
    ],
)
@torch.no_grad()
def test_every_generator_goes_on_from_the_first_ranks(draw):
    def seeded(model, seed):
        random.seed(seed), np.random.seed(seed), model.torch.manual_seed(seed)
        model.numpy = np.random.default_rng(seed)
        return [model(x) for _ in range(2)]

    reference, x = Scaling(draw), torch.randn(2, 4)
    model = apply_passes(copy.deepcopy(reference), ["data_parallel"])
    for actual, expected in zip(seeded(model, rank()), seeded(reference, 0)):
        assert_same(actual, expected)
