"""``pipeline_parallel``: what a call leaves behind, blocks out of order, and the whole batch's loss."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, rank
from stacks import Stack, assert_same_gradients
from torch import nn

from surgery import apply_passes, pipeline_step, report, stage_of, undo


class Keeper(nn.Linear):
    """Keeps a loss on itself, its output in a list that all blocks share, and counts in several ways."""

    def __init__(self, shared):
        super().__init__(4, 4)
        self.shared, self.calls, self.kernel = shared, 0, None
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.kernel = self.kernel or (lambda x: x.tanh())  # it can't be pickled
        self.calls += 1
        self.steps.data += 1
        x = self.kernel(super().forward(x)) + sum(self.shared[-1:])
        self.balance = x.mean(0).square().sum()
        self.shared.append(x.detach())
        return x


class Keepers(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = []
        self.layers = nn.ModuleList(Keeper(self.shared) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) * (1 + self.layers[0].balance) / (self.layers[0].calls + self.layers[0].steps)
        return x


@pytest.mark.ranks(3)
def test_what_blocks_keep_reaches_every_stage():
    model, x = Keepers(), torch.randn(3, 4)
    reference, seen = copy.deepcopy(model), []
    apply_passes(model, ["pipeline_parallel"])
    for module in model, reference:
        for _ in range(2):
            ((out := module(x)).sum() + sum(layer.balance for layer in module.layers)).backward()
        counts = [torch.tensor([layer.calls, layer.steps]) for layer in module.layers]
        seen.append([out, module.layers[1].balance, *module.shared, *counts])
    for actual, expected in zip(*seen, strict=True):
        assert type(actual) is torch.Tensor
        assert_same(actual.detach(), expected.detach())
    assert_same_gradients(model, reference)


class Remembering(nn.Linear):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        self.latest = super().forward(x) * self.calls
        return self.latest.tanh()


@pytest.mark.ranks(2)
def test_micro_batches_leave_the_whole_batch_and_an_output_that_can_be_written_to():
    model, x = nn.Sequential(Remembering(4, 4), Remembering(4, 4)), torch.randn(5, 4)
    reference = copy.deepcopy(model)
    apply_passes(model, [("pipeline_parallel", {"microbatches": 3})])
    for module, _ in itertools.product((model, reference), range(2)):
        (module(x) + 0).mul_(2).sum().add(module[0].latest.square().sum()).backward()
    assert_same(model[0].latest.detach(), reference[0].latest.detach())
    assert_same_gradients(model, reference)
    assert_same(model(x).mul_(2).detach(), reference(x).detach() * 2)
    del model[0].latest, model[1].latest  # their graph holds the model, and would stay open for later tests


@pytest.mark.ranks(2)
def test_hooks_and_closures():
    model, x = Stack(2), torch.randn(2, 3, 5)
    reference, runs = copy.deepcopy(model), []
    apply_passes(model, ["pipeline_parallel"])
    for module in model, reference:
        runs.append(kept := [])
        for block in module.blocks:
            block.up.register_forward_pre_hook(lambda _, args, kept=kept: kept.append(args[0].mean()))
        module.blocks[1].register_forward_hook(lambda _, __, out, kept=kept: kept.append(out))
        if not rank():
            module.blocks[0].up.register_forward_hook(lambda _, __, out: float(out.detach().sum()) and None)
        (module(x).sum() + sum(each.sum() for each in kept)).backward()
    for actual, expected in zip(*runs, strict=True):
        assert_same(actual.detach(), expected.detach())
    assert_same_gradients(model, reference)


class TwoStacks(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.order, self.calls = order, 0
        self.a, self.b = (
            nn.ModuleList(
                nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 4))
                for _ in range(3)
            )
            for _ in range(2)
        )

    def forward(self, x):
        self.calls += 1
        for name in self.order.split():
            x = x + self.get_submodule(name)(x) * self.calls
        return x


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "order", ["a.0 b.0 a.1 b.1 a.2 b.2", "b.0 b.1 b.2 a.0 a.1 a.2", "b.2 b.1 b.0 a.2 a.1 a.0"]
)
def test_stages_follow_the_order_of_the_first_call(order):
    model, x, seen = TwoStacks(order), torch.randn(6, 4), []
    reference = copy.deepcopy(model)
    apply_passes(model, ["pipeline_parallel"])
    for module in model, reference:
        torch.manual_seed(0)
        for _ in range(2):
            (out := module(x)).square().sum().backward()
        seen.append(out.detach())
    assert_same(*seen)
    assert_same_gradients(model, reference)
    assert [stage_of(model, name).number for name in order.split()] == [0, 0, 1, 1, 2, 2]
    assert f"stage 0, on ranks [0]: {', '.join(sorted(order.split()[:2]))}" in str(report(model))
    assert bool(model.get_submodule(order[:3])[0].weight.to_local().numel()) == (rank() == 0)
    for actual, expected in zip(undo(model).buffers(), reference.buffers(), strict=True):
        assert_same(actual, expected)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("others", [["tensor_parallel"], ["data_parallel", "shard_weights"]], ids="+".join)
def test_blocks_that_move_stay_split_along_other_axes(others):
    model, x = TwoStacks("a.0 b.0 a.1 b.1 a.2 b.2").eval(), torch.randn(6, 4)
    reference = copy.deepcopy(model)
    apply_passes(model, ["pipeline_parallel", *others])
    for module in model, reference:
        module(x).square().sum().backward()
    assert_same_gradients(model, reference)
    held = [layer[0].weight.to_local().numel() for layer in (model.b[0], model.b[2], model.a[2])]
    assert held in ([8, 0, 0], [0, 8, 8]), held
    assert_same(undo(model).b[0][0].weight.detach(), reference.b[0][0].weight.detach())


def tokens(out, labels, **options):
    return F.cross_entropy(out.flatten(0, 1), labels.flatten(), **options)


def masked(out, labels):
    loss = (out.square().sum(-1) * (labels >= 0)).sum()
    loss /= (labels >= 0).sum()
    return 1 - torch.stack([loss, 2 * out.mean(0).mean(), torch.ones(())]).mean()


SUMS = [
    tokens,
    lambda out, labels: tokens(out, labels, weight=torch.tensor([1.0, 2, 5]), label_smoothing=0.1),
    lambda out, labels: tokens(out, labels, reduction="sum") + F.l1_loss(out, out.detach() * 2),
    lambda out, _: F.kl_div(out.log_softmax(-1), torch.full_like(out, 0.3), reduction="batchmean"),
    masked,
]
NO_SUMS = [
    lambda out, _: out.square().mean().sqrt(),
    lambda out, _: out.sum() / out.abs().sum(),
    lambda out, _: (out[:, 0] @ out[:, 1].T).logsumexp(1).mean(),
    lambda out, labels: out[labels >= 0].std(),
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_a_step_has_the_whole_batchs_loss(schedule):
    model, x, labels = Stack(2, dropout=0.2), torch.randn(5, 4, 5), torch.randint(3, (5, 4))
    labels[:2], labels[3, 1:] = -100, -100
    reference = copy.deepcopy(model)
    apply_passes(model, [("pipeline_parallel", {"microbatches": 3})])
    for loss_fn, warns in [(each, False) for each in SUMS] + [(each, True) for each in NO_SUMS]:
        torch.manual_seed(0)
        (expected := loss_fn(reference(x), labels)).backward()
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_same(pipeline_step(model, x, labels, loss_fn, schedule=schedule), expected.detach())
        assert len(caught) == warns, [str(each.message) for each in caught]
        assert_same_gradients(model, reference)
