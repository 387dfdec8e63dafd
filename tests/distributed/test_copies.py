"""What a call returns or stores is a copy. It keeps its aliases, and its gradient is right or refused."""

import copy

import pytest
import torch
from helpers import assert_same
from stacks import assert_same_gradients
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint

from examples import example
from surgery import apply_passes

both_kinds = pytest.mark.parametrize("name", ["data_parallel", "pipeline_parallel"])


class Features(nn.Module):
    """``finish`` gets the model and the blocks' output."""

    def __init__(self, finish, block=lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3))):
        super().__init__()
        self.stem, self.head, self.finish = nn.Linear(4, 4), nn.Linear(4, 4), finish
        self.blocks = nn.ModuleList(block() for _ in range(2))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.finish(self, x)


def on_both(model, name, use):
    reference, results = copy.deepcopy(model), []
    for module in apply_passes(model, [name]), reference:
        torch.manual_seed(1)
        results.append(use(module))
    for actual, expected in zip(*results, strict=True):
        assert_same(actual.detach(), expected.detach())
    return reference


@pytest.mark.ranks(2)
@both_kinds
def test_a_hook_on_a_returned_tensor_that_the_model_went_on_with(name):
    model = apply_passes(Features(lambda m, x: (m.head(x), x)), [name])
    for watch in torch.Tensor.retain_grad, lambda x: x.register_hook(lambda grad: grad * 0.1):
        out, features = model(torch.randn(4, 4))
        watch(features)
        with pytest.raises(RuntimeError, match="would miss their part of the gradient"):
            out.sum().backward()


@pytest.mark.ranks(2)
@both_kinds
def test_hooks_on_the_ends_of_the_graph(name):
    def use(model):
        out, other = model(torch.randn(4, 4))
        out.retain_grad(), other.register_hook(lambda grad: grad * 0.1)
        (out * other).sum().backward()
        return out.grad, model.stem.weight.grad

    on_both(Features(lambda m, x: (m.head(x), x.sin())), name, use)


def keep_for_a_heat_map(model, x):
    model.kept = x
    x.retain_grad()
    return model.head(x)


@pytest.mark.ranks(2)
def test_a_gradient_that_the_model_retains():
    def use(model):
        (model(torch.randn(4, 4)).sum() + model.kept.square().sum()).backward()
        return model.kept, model.kept.grad

    on_both(Features(keep_for_a_heat_map), "data_parallel", use)
    with pytest.raises(RuntimeError, match=r"can't retain_grad\(\)"):
        use(apply_passes(Features(keep_for_a_heat_map), ["pipeline_parallel"]))


@pytest.mark.ranks(2)
@both_kinds
def test_returned_views_share_memory(name):
    def use(model):
        out, mean, spread, window, row = model(torch.randn(4, 4))
        spread.clamp_(-0.1, 0.1)
        (out.square().sum() + mean.sum() + (window * row).sum()).backward()
        return out, window, row, model.stem.weight.grad

    def views(_, x):
        return x, x[:, :2], x[:, 2:], x.unfold(1, 3, 1), x[:1, 1:].detach().expand(2, 3)

    on_both(Features(views), name, use)


@pytest.mark.ranks(2)
@both_kinds
def test_windows_that_are_returned_without_their_base(name):
    def use(model):
        left, windows = model(torch.randn(4, 4))
        left.mul_(2)
        (left.sum() + windows.square().sum()).backward()
        return left, windows, model.stem.weight.grad

    on_both(Features(lambda _, x: (x[:, :2], x.unfold(1, 3, 1))), name, use)


@pytest.mark.ranks(2)
def test_the_gradient_of_a_returned_base_includes_its_views():
    def use(model):
        out, mean = model(torch.randn(4, 4))
        out.retain_grad()
        (out.sum() + mean.square().sum()).backward()
        return [out.grad]

    on_both(Features(lambda _, x: (x, x[:, :2])), "data_parallel", use)
    with pytest.raises(RuntimeError, match="would miss their part of the gradient"):
        use(apply_passes(Features(lambda _, x: (x, x[:, :2])), ["pipeline_parallel"]))


@pytest.mark.ranks(2)
def test_stored_views_share_memory():
    def accumulate(model, x):
        if not hasattr(model, "total"):
            model.total = torch.zeros_like(x)
            model.first = model.total[:1]
        return model.total.add_(x.detach()) + model.first

    on_both(Features(accumulate), "data_parallel", lambda model: [model(torch.ones(4, 4)) for _ in range(3)])


class Calibrated(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.gain, self.total = nn.Parameter(torch.ones(())), torch.zeros(2)

    def forward(self, x):
        if self.training and not self.total.any():
            self.gain.data.copy_(1 / x.detach().std())
        self.total.data += self.training
        return super().forward(x * self.gain) + self.total[0]


@pytest.mark.ranks(2)
def test_writes_through_data_reach_all_stages():
    def use(model):
        outputs = [model.train(step > 1)(torch.randn(4, 4)) for step in range(5)]
        return *outputs, *(x for block in model.blocks for x in (block.gain, block.total))

    on_both(Features(lambda _, x: x, Calibrated), "pipeline_parallel", use)


@pytest.mark.ranks(2)
def test_going_on_after_a_stage_has_raised():
    def use(model):
        with model.blocks[1].register_forward_hook(lambda *_: {}["stop"]), pytest.raises(KeyError):
            model(torch.randn(4, 4))
        return [model(torch.randn(4, 4))]

    on_both(Features(lambda _, x: x), "pipeline_parallel", use)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["pipeline_parallel", "shard_weights"])
def test_a_sparse_gradient(name):
    def use(model):
        model(torch.randint(7, (4, 8))).sum().backward()
        assert model.stem.weight.grad.is_sparse
        return [model.stem.weight.grad.to_dense()]

    model = Features(lambda _, x: x)
    model.stem = nn.Embedding(7, 4, sparse=True)
    on_both(model, name, use)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["tensor_parallel", "ulysses", "pipeline_parallel"])
def test_a_spectral_norm_moves_only_in_calls(name):
    model, _, x = example(name)
    spectral_norm(model.blocks[1].up), spectral_norm(model.blocks[0].attention.out)
    on_both(model, name, lambda model: [model(x) for _ in range(3)])


class CheckpointsEachPart(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.attention, self.mlp = block.attention, nn.Sequential(block.up, nn.ReLU(), nn.Linear(32, 8))

    def forward(self, x, condition):
        for part in self.attention, self.mlp:
            x = x * checkpoint(lambda x, part=part: part(x).tanh() * x, x, use_reentrant=False)
        return x


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "passes", [["ulysses", "tensor_parallel"], ["data_parallel", "shard_weights"]], ids="+".join
)
def test_a_checkpoint_inside_a_block_under_two_passes(passes):
    model, _, x = example("ulysses")
    model.blocks = nn.ModuleList(map(CheckpointsEachPart, model.blocks))
    reference = copy.deepcopy(model)
    for module in apply_passes(model, passes), reference:
        module(x).square().sum().backward()
    assert_same_gradients(model, reference)
