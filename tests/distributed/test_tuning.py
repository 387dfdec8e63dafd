"""``fold_upsample``, ``fold_padding`` and ``chunk`` on shards."""

import copy
import random
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, assert_same, check_passes, counted, inferred, rank
from programs import Comparison, random_layout, seeds, view_step, write_step
from support.tuning import Kernels
from torch import nn
from torch.utils.checkpoint import checkpoint

import surgery
from surgery.local.tuning import Budget, tuned
from surgery.testing import assert_pass_contract


def rearranging_step(rng, n):
    """Source text for a step that can be deferred, on ``n`` spatial dims of ``x``."""
    pads = [rng.choice([0, 1, 1, 2, 3]) for _ in range(2 * rng.randint(1, n))]
    factors = tuple(rng.choice([1.0, 2.0, 2.0, 3.0]) for _ in range(n))
    dim, every = rng.choice([0, *range(2, n + 2)]), pads + [0] * (2 * n - len(pads))
    return rng.choice(
        [
            f"F.pad(x, {pads})",
            f"F.pad(x, {every}, {rng.choice(['reflect', 'circular'])!r})",
            f"F.pad(x, {every}, 'replicate')",
            f"F.interpolate(x, scale_factor={factors}, mode={rng.choice(['nearest', 'nearest-exact'])!r})",
            f"F.interpolate(x, scale_factor={factors})",
            f"torch.cat([x, x], {dim})",
            f"torch.cat([x.narrow({dim}, 0, 1) * 2, x], {dim})",
            "x.float().double()",
        ]
    )


def convolving_step(rng, n):
    def each(*options):
        return tuple(rng.choice(options) for _ in range(n))

    return rng.choice(
        [
            f"F.conv{n}d(x, w, b, 1, {each(0, 1, 2)})",
            f"F.conv{n}d(x, w, b, 1, 'same')",
            f"F.conv{n}d(x, w[:, :2], b, {each(1, 1, 2, 3)}, {each(0, 1, 3)}, {each(1, 1, 2)}, 2)",
            f"F.conv_transpose{n}d(x, w, b, {each(1, 2, 4)}, {each(0, 1, 2)}, dilation={each(1, 2)})",
            f"F.conv_transpose{n}d(x, w, b, stride={each(2, 3)}, output_padding={each(0, 1)})",
        ]
    )


@pytest.mark.ranks(1, 3)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions_of_deferred_pieces(world_size, trial):
    for seed in seeds(120, trial, world_size):
        rng = random.Random(-seed)
        budget = rng.choice([None, None, Budget(rng.choice([20_000, 60_000]), 2**31), Budget(None, 3000)])
        with (
            patch("surgery.local.folding._WEIGHT_COST", 0),
            patch("surgery.sharding.halos.overlap_share", return_value=rng.choice([0, 0.9])),
            Comparison(seed, grad=seed % 5 == 0) as both,
        ):
            n = rng.randint(1, 3)
            shape = [rng.choice([1, 2]), 4, *(rng.choice([1, 2, 3, 5, 8]) for _ in range(n))]
            dim = rng.choice([0, *range(2, n + 2), n + 1])
            both.values.append(both.tensor(shape, random_layout(rng, shape, dim, periods=dim == 0)))
            for _ in range(rng.randint(0, 3)):
                both.run(rearranging_step(rng, n), x=both.values[-1])
            x = both.values[-1]
            if not both.grad and rng.random() < 0.3:  # a write to a source, or to the result, through a view
                both.run(view_step(rng, (target := rng.choice(both.values))[0].shape), x=target)
                if both.values[-1][0].ndim and 0 not in both.values[-1][0].stride():
                    both.run(
                        write_step(rng, both.values[-1][0].shape),
                        x=both.values[-1],
                        y=both.tensor(both.values[-1][0].shape),
                    )
            w, b = both.tensor([4, 4, *(rng.randint(1, 4) for _ in range(n))]), both.tensor([4])
            with tuned(fold_repeats=rng.random() < 0.8, fold_ends=rng.random() < 0.8, budget=budget):
                both.run(convolving_step(rng, n), x=x, w=w, b=b)


def late_writes(x):
    """Each deferred result has a source, or a view, that is written to before it is read."""
    padded, doubled = F.pad(x, [1, 1]), F.interpolate(x, scale_factor=2.0)
    view = doubled.unsqueeze(1)
    again = F.pad(view, [0, 1])
    x.mul_(2)
    doubled.add_(1)
    view[..., 0].zero_()
    return torch.cat([tensor.sum(-1).flatten() for tensor in (padded, doubled, view, again, x)])


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_does_not_reach_a_deferred_copy(mode):
    model, x = Net(late_writes), torch.randn(1, 4, 2, 3, 7)
    with mode():
        expected = model(x)
        assert_same(surgery.apply_passes(model, ["vae_fast"])(x), expected)


@pytest.mark.ranks(3)
def test_uneven_pieces_fold_too(world_size):
    model = Net(lambda x, conv: conv(F.interpolate(x, scale_factor=(1, 1, 2.0))), nn.Conv3d(4, 64, (1, 1, 3)))
    x = torch.randn(1, 4, 2, 30, 61)
    _, before = counted(surgery.apply_passes(copy.deepcopy(model), ["patch_conv3d"]), x)
    expected = inferred(model, x)
    actual, after = counted(surgery.apply_passes(model, ["patch_conv3d", "fold_upsample"]), x)
    assert_same(actual, expected)
    assert after < 0.85 * before


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("grad", [False, True])
def test_no_kernel_passes_the_limit_on_elements(grad):
    model = nn.Sequential(
        nn.ConstantPad3d((1, 1, 1, 1, 2, 2), 0.5),
        nn.Conv3d(4, 4, (5, 3, 3)),
        nn.Upsample(scale_factor=2, mode="trilinear"),
        nn.ReplicationPad3d((0, 0, 1, 1, 0, 0)),
        nn.Conv3d(4, 4, (1, 3, 1)),
        nn.MaxPool3d(2),
        nn.Upsample(scale_factor=2),
        nn.ConvTranspose3d(4, 4, (1, 1, 4), (1, 1, 2), (0, 0, 1)),
    )
    x, passes = torch.randn(1, 4, 4, 16, 16), ["patch_conv3d", ("chunk", {"max_elements": 10_000})]
    reference = check_passes(model, passes, x)
    with torch.set_grad_enabled(grad):
        with Kernels() as kernels:
            actual = model(x)
        assert_same(actual, reference(x))
    assert 3000 < max(map(max, kernels.sizes)) <= 10_000


class Foreign(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv3d(4, 4, 1)

    def forward(self, x):
        assert x.data_ptr() and self.conv(x).data_ptr()
        return x * 2


@pytest.mark.ranks(1, 2)
def test_an_excluded_module_gets_plain_tensors():
    model = Net(lambda x, foreign: foreign(x), Foreign())
    check_passes(model, [("patch_conv3d", {"exclude": Foreign}), "chunk"], torch.randn(1, 4, 2, 3, 7))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_model_draws_the_same_noise(reentrant):
    def gradient(model, seed):
        torch.manual_seed(seed)
        leaf = x.clone().requires_grad_()
        checkpoint(model, leaf, use_reentrant=reentrant).square().sum().backward()
        return leaf.grad

    model, x = Net(lambda h: F.dropout(h, 0.5)), torch.randn(1, 4, 2, 3, 8)
    expected = gradient(model, 0)
    assert_same(gradient(surgery.apply_passes(model, ["vae_fast"]), rank()), expected, 1e-3)


class Residual(Net):
    def forward(self, x):
        return x + self.conv(x)


@pytest.mark.ranks(2)
def test_a_residual_from_the_input_is_no_fallback():
    assert_pass_contract(Residual(None), ["vae_fast"], torch.randn(1, 4, 2, 3, 8))


@pytest.mark.ranks(2)
def test_all_ranks_refuse_a_channel_that_is_too_large_for_one():
    model = Net(lambda h: F.pad(h, [1, 0, 0, 0], value=0.5), channels=1)
    surgery.apply_passes(model, ["patch_conv3d", ("chunk", {"max_elements": 4096})])
    with pytest.raises(RuntimeError, match="one channel has"):
        counted(model, torch.randn(1, 1, 1, 64, 128))
