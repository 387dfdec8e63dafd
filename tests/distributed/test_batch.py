"""``data_parallel`` and ``cfg_parallel``."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check_passes, counted, inferred, rank
from stacks import Stack, check_training
from torch import nn

from surgery import apply_passes, report


@pytest.mark.ranks(3)
def test_uneven_and_short_batches_with_dropout():
    batches = [torch.randn(size, 7, 5) for size in (5, 2, 1)]
    check_training(Stack(2, dropout=0.2), ["data_parallel"], *batches)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("passes", [["data_parallel"], ["vae_fast", "data_parallel"]], ids="+".join)
def test_batch_statistics_are_the_whole_batchs(passes):
    model = nn.Sequential(
        nn.Conv3d(2, 4, 3, padding=1),
        nn.BatchNorm3d(4),
        nn.Upsample(scale_factor=2),
        nn.Conv3d(4, 4, 3, padding=1, padding_mode="replicate"),
        nn.GroupNorm(2, 4),
        nn.MaxPool3d(2),
        nn.ConvTranspose3d(4, 2, 2, 2),
    )
    x = torch.randn(3, 2, 2, 3, 8)
    reference = check_passes(model, passes, x)
    (out, mine), (expected, everything) = counted(model, x), counted(reference, x)
    assert_same(out, expected)
    assert mine < 0.4 * everything


class Classifier(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table, self.head, self.options = nn.Embedding(11, 6, padding_idx=0), nn.Linear(6, 11), options

    def forward(self, ids, labels):
        return F.cross_entropy(self.head(self.table(ids)).transpose(1, 2), labels, **self.options)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"reduction": "sum", "label_smoothing": 0.1}])
def test_a_loss_inside_the_model_counts_the_whole_batchs_labels(options):
    labels = torch.randint(11, (2, 7))
    labels[0, 2:] = -100
    check_passes(Classifier(**options), ["data_parallel"], torch.randint(11, (2, 7)), labels)


@pytest.mark.ranks(2)
def test_a_model_that_takes_the_sequence_first():
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    check_passes(model, ["data_parallel"], torch.randn(5, 3, 8))
    assert "along dim 1" in str(report(model))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "passes",
    [["data_parallel", "cfg_parallel"], ["ulysses", "cfg_parallel"], ["data_parallel", "ring"]],
    ids="+".join,
)
def test_with_other_axes(passes):
    check_training(Stack(1, checkpointed=True), passes, torch.randn(3, 7, 5), torch.randn(1, 6, 5))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack, self.after = Stack(1), None

    def forward(self, latents, prompt):
        out = self.stack(latents + prompt.mean(1, keepdim=True))
        return {"sample": self.after(self, out) if self.after else out}


def sample(model, steps=4, seed=0):
    """As a pipeline that calls the model twice in a row, with prompts of two lengths."""
    torch.manual_seed(0)
    latents, prompts = torch.randn(1, 8, 5), [torch.randn(1, 3, 5), torch.randn(1, 2, 5)]
    torch.manual_seed(seed)
    for _ in range(steps):
        guided, unguided = (model(latents, prompt)["sample"] for prompt in prompts)
        latents = latents - F.pad(unguided + 3 * (guided - unguided), (0, 2))
    return latents


@pytest.mark.ranks(4)
@pytest.mark.parametrize("other", ["ulysses", "tensor_parallel", "data_parallel"])
def test_consecutive_calls_run_on_separate_ranks(other):
    model = Denoiser().eval()
    expected, everything = counted(sample, model)
    apply_passes(model, ["cfg_parallel", other])
    counted(sample, model, 1)
    actual, mine = counted(sample, model)
    assert_same(actual, expected)
    assert mine <= (0.5 if other == "data_parallel" else 0.33) * everything


def count_calls(model, out):
    return out * model.calls.add_(1)


@pytest.mark.ranks(2)
def test_calls_that_leave_a_trace_are_made_by_all():
    for effect, reason in (
        (count_calls, "changed the model"),
        (lambda _, out: out + torch.rand(1), "drew random numbers"),
    ):
        torch.manual_seed(0)
        model = Denoiser().eval()
        model.after = effect
        model.register_buffer("calls", torch.zeros(()))
        expected, _ = counted(sample, copy.deepcopy(model))
        assert_same(inferred(sample, apply_passes(model, ["cfg_parallel"]), 4, rank()), expected)
        assert reason in report(model).passes[0].last_call


@pytest.mark.ranks(2)
def test_state_in_a_closure_is_a_trace():
    def denoiser():
        model, calls = Denoiser().eval(), 0

        def after(_, out):
            nonlocal calls
            calls += 1
            return out * calls

        model.after = after
        return model

    model, reference = denoiser(), denoiser()
    reference.load_state_dict(model.state_dict())
    expected, _ = counted(sample, reference)
    assert_same(inferred(sample, apply_passes(model, ["cfg_parallel"]), 4, rank()), expected)
    assert any("its functions and hooks refer to" in reason for reason in report(model).passes[0].unshared)


@pytest.mark.ranks(2)
@torch.no_grad()
def test_a_branch_that_is_used_early_or_fails():
    model = Denoiser().eval()
    latents, prompt = torch.randn(1, 8, 5), torch.randn(1, 3, 5)
    expected = model(latents, prompt)["sample"]
    apply_passes(model, ["cfg_parallel"])
    assert type(model(latents, prompt)["sample"]) is type(model(latents, prompt)["sample"]) is torch.Tensor

    sample(model, 1)
    model.after = lambda _, out: 1 / (rank() - 1) * out
    with pytest.raises(RuntimeError, match="rank 1 raised ZeroDivisionError"):
        sample(model, 1)
    model.after = None
    sample(model, 2)
    for _ in range(2):
        assert_same(model(latents, prompt)["sample"] + 0, expected)
    assert type(model(latents, prompt)["sample"]) is torch.Tensor
