"""Each algorithm of ``fast_conv`` against torch's kernel, and the shards that it holds in its own layout."""

import random
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import Net, assert_same, check_passes, inferred, rank
from programs import Comparison, compute_step, random_layout, seeds, view_step, write_step
from torch import nn

import surgery
from surgery._scopes import setting
from surgery.local.autotune import Autotuner
from surgery.local.convolution import ALGORITHMS, chooser
from surgery.local.kept_weights import KeptWeights
from surgery.local.tuning import Budget, tuned

from .test_tuning import convolving_step, rearranging_step


@contextmanager
def convolving_by(algorithm, choices=None, **tuning):
    tuner = Autotuner(0, None, KeptWeights(None, {}), {} if choices is None else choices)
    with tuned(algorithm=algorithm, **tuning), setting(chooser, tuner):
        yield


@pytest.mark.ranks(1, 3)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_algorithm_on_random_geometry(algorithm, world_size, trial):
    choices = {}
    for seed in seeds(50, trial, world_size):
        rng = random.Random(f"{algorithm} {seed}")
        budget = rng.choice([None, None, Budget(rng.choice([20_000, 60_000]), 2**31), Budget(None, 3000)])
        folds = {"fold_repeats": rng.random() < 0.5, "fold_ends": rng.random() < 0.5}
        with (
            patch("surgery.local.folding._WEIGHT_COST", 0),
            patch("surgery.sharding.halos.overlap_share", return_value=rng.choice([0, 0.9])),
            patch("surgery.local.winograd.Winograd.channels_at_once", rng.choice([2, 16])),
            torch.set_grad_enabled(seed % 5 == 0),
            Comparison(seed, grad=seed % 10 == 0) as both,
        ):
            n = rng.choice([1, 2, 3, 3, 3])
            shape = [rng.choice([1, 2]), 4, *(rng.choice([1, 2, 3, 4, 5, 8, 11]) for _ in range(n))]
            layout = random_layout(rng, shape, rng.choice([0, *range(2, n + 2), n + 1]), periods=False)
            both.values.append(both.tensor(shape, layout))
            for _ in range(rng.randint(0, 2)):
                both.run(rearranging_step(rng, n), x=both.values[-1])
            kernel = [rng.choice([1, 2, 3, 3, 3, 4, 5, 7]) for _ in range(n)]
            weights = {"w": both.tensor([4, 4, *kernel]), "b": both.tensor([4])}
            plain = f"F.conv{n}d(x, w[:3], {rng.choice(['b[:3]', None])}, 1, {rng.randint(1, 3)})"
            with convolving_by(algorithm, choices, budget=budget, **folds):
                both.run(rng.choice([plain, convolving_step(rng, n)]), x=both.values[-1], **weights)
    assert sum(choice == algorithm for choice in choices.values()) >= 3


def held_step(rng, shape):
    """One that reads a held shard as it lies. ``b`` has an entry for each channel, and ``w`` is a weight."""
    n, dim = len(shape), rng.randrange(len(shape))
    return rng.choice(
        [
            f"F.conv{n - 2}d(x, w, b, 1, 1)",
            f"F.normalize(x, dim={rng.choice([1, dim])}, eps=0.1)",
            f"x * b.view({[-1, *[1] * (n - 2)]}) + 0.5",
            f"x * y.mean({dim}, True)",
            "F.silu(x * 1.5)",
            "F.relu(x, inplace=True)",
            "x * torch.sigmoid(x)",
            "(x + y) / 2",
            "x.clone()",
            "F.pad(x, [0, 0])",
            f"x.narrow({dim}, 0, {shape[dim]}).detach()",
            "F.group_norm(x, 2, b, b * b, eps=0.1)",
            "F.instance_norm(x, eps=0.1)",
            "F.batch_norm(x, b * 2, b.exp(), b, b * b)",
            "F.rms_norm(x.movedim(1, -1), [4], b, eps=0.1).movedim(-1, 1)",
            "b.mul_(0.9)",
        ]
    )


@pytest.mark.ranks(1, 3)
def test_random_programs_on_held_shards(world_size, trial):
    for seed in seeds(100, trial, world_size):
        rng = random.Random(seed)
        with (
            patch("surgery.local.sweep.cached_bytes", return_value=400),
            patch("surgery.local.normalization.cached_bytes", return_value=400),
            rng.choice([torch.no_grad, torch.inference_mode])(),
            Comparison(seed, grad=False) as both,
            convolving_by(rng.choice(list(ALGORITHMS))),
        ):
            n = rng.randint(2, 3)
            shape = (rng.choice([1, 2]), 4, *(rng.choice([2, 3, 5]) for _ in range(n)))
            x = both.tensor(shape, random_layout(rng, shape, rng.choice([0, n + 1, n + 1]), periods=False))
            weights = {"w": both.tensor([4, 4, *[3] * n]), "b": both.tensor([4])}
            both.run(f"F.conv{n}d(x, w, b, 1, 1)", x=x, **weights)
            assert (
                both.values[0][1].spec.is_held or not both.values[0][1].spec.layout.length or not x[0].is_cpu
            )
            for _ in range(10):
                alike = [pair for pair in both.values if pair[0].shape == shape and all(pair[0].stride())]
                step = rng.choice([*[held_step] * 5, view_step, write_step, compute_step])
                x = rng.choice([alike[-1], rng.choice(alike)])
                y = both.tensor(shape) if step is write_step else rng.choice(alike)
                both.run(step(rng, shape), x=x, y=y, **weights)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_gradients_and_the_strides_that_the_model_sees(algorithm):
    def rest(x, norm, conv):
        x = F.silu(norm(x))
        assert x.is_contiguous()
        return conv(x + torch.randn_like(x)).view(1, -1, 9)

    model = Net(rest, nn.GroupNorm(2, 4), nn.Conv3d(4, 4, 3, padding=1))
    x = torch.randn(1, 4, 3, 6, 9)
    reference, results = check_passes(model, [("vae_fast", {"algorithm": algorithm})], x), []
    for each in model, reference:
        torch.manual_seed(0)
        results.append(inferred(each, x))
    assert_same(*results)
    assert results[0].stride() == results[1].stride()


@pytest.mark.ranks(4)
def test_on_a_grid_and_a_split_batch():
    x = torch.randn(2, 4, 3, 9, 11)
    for passes, mesh in ([], {"height": 2, "width": 2}), (["data_parallel"], {"data": 2, "width": 2}):
        model = Net(
            lambda x, *rest: rest[1](F.silu(rest[0](x))) + x, nn.GroupNorm(2, 4), nn.Conv3d(4, 4, 3, 1, 1)
        )
        expected = inferred(model, x)
        surgery.apply_passes(
            model, [*passes, ("vae_fast", {"algorithm": "winograd"})], mesh=mesh, strict=True
        )
        assert_same(inferred(model, x), expected)
        assert "winograd" in {c for each in surgery.report(model).passes for c in each.choices.values()}


@pytest.mark.ranks(2)
def test_ranks_that_repeat_a_convolution_choose_alike():
    def time_algorithms(piece, names, *_):
        dist.barrier()
        return {"torch": 1.0, "winograd": [0.5, 2.0][rank()]}

    model = surgery.apply_passes(nn.Conv3d(32, 32, 3), [("fast_conv", {"max_seconds": 12.345})])
    with patch("surgery.local.autotune.time_algorithms", time_algorithms):
        out = inferred(model, torch.randn(1, 32, 6, 34, 34))
    outs = [None, None]
    dist.all_gather_object(outs, out.cpu())
    assert outs[0].equal(outs[1])
