"""Seeded property tests of the rules against plain torch, forward and backward. See ``--trials``."""

import copy
import random

import pytest
import torch
from helpers import assert_same_run, outputs_and_gradients
from programs import Comparison, compute_step, random_layout, run_program, view_step, write_step
from torch import nn

from surgery import PatchConv3d
from surgery.comm.group import Level
from surgery.comm.mesh import Mesh


def seeds(count, trials, world_size):
    return range(world_size * 10**6, world_size * 10**6 + count * trials)


@pytest.mark.ranks(2, 3, 4)
def test_patch_conv3d_geometry(world_size, trials):
    compared = 0
    for seed in seeds(60, trials, world_size):
        rng = random.Random(seed)

        def triple(*options, rng=rng):
            return tuple(rng.choice(options) for _ in range(3))

        groups = rng.choice([1, 1, 2, 4])
        padding = rng.choice([triple(0, 1, 1, 2, 4), triple(0, 1), "same", "valid"])
        torch.manual_seed(seed)
        kernel, stride = triple(1, 2, 3, 3, 4, 7), 1 if padding == "same" else triple(1, 1, 2, 3, 4)
        dilation, bias = triple(1, 1, 2), rng.random() < 0.5
        mode = rng.choice(["zeros", "reflect", "replicate", "circular"])
        conv = nn.Conv3d(4, 4, kernel, stride, padding, dilation, groups, bias, mode, dtype=torch.float64)
        x = torch.randn(*rng.choice([(), (1,), (2,)]), 4, *triple(3, 5, 9, 9, 14, 19), dtype=torch.float64)
        patched = PatchConv3d.from_conv(
            copy.deepcopy(conv), dim=rng.choice(["width", "width", "height", "depth"])
        )
        patched.sharding.context.strict = True
        try:
            expected = outputs_and_gradients(conv, [x])
        except RuntimeError:
            with pytest.raises(RuntimeError):
                patched(x)
            continue
        try:
            assert_same_run(outputs_and_gradients(patched, [x]), expected, 1e-12)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {patched} on {x.shape}") from error
        compared += 1
    assert compared > 25


@pytest.mark.ranks(2, 3, 4)
def test_views_alias_as_on_one_device(world_size, trials):
    for seed in seeds(80, trials, world_size):
        run_program(seed, [view_step, view_step, write_step], grad=seed % 2 == 0)


@pytest.mark.ranks(2, 3)
def test_mixed_programs(world_size, trials):
    for seed in seeds(80, trials, world_size):
        run_program(seed, [view_step, view_step, compute_step, compute_step, compute_step, write_step])


@pytest.mark.ranks(3)
def test_mixed_programs_in_inference_mode(world_size, trials):
    for seed in seeds(60, trials, world_size + 10):
        with torch.inference_mode():
            run_program(seed, [view_step, compute_step, write_step], grad=False)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("level", [Level.BATCH, Level.FEATURES], ids=lambda level: level.name.lower())
def test_pieces_that_are_sharded_again(level, trials):
    mesh = Mesh.of({"data": 2, "ulysses": 2})
    groups = mesh.group("data").at_level(level), mesh.group("ulysses")
    for seed in seeds(40, trials, 20 + level):
        run_program(seed, [view_step, compute_step, compute_step, write_step], groups=groups)


def spatial_step(rng, n):
    """Source text for an operation over ``n`` spatial dims of ``x``, with weight ``w`` and bias ``b``."""

    def each(*options):
        return tuple(rng.choice(options) for _ in range(n))

    linear = ["linear", "bilinear", "trilinear"][n - 1]
    target = rng.choice(
        [f"size={each(1, 2, 5, 8, 13, 20)}", f"scale_factor={each(0.5, 1.0, 1.3, 2.0, 2.0, 3.0)}"]
    )
    window = f"{each(1, 2, 3, 4)}, {each(1, 2, 3)}, {each(0, 0, 1, 2)}"
    flag, other = rng.random() < 0.5, rng.random() < 0.5
    pads = [rng.randint(0, 3) for _ in range(2 * n)]
    return rng.choice(
        [
            f"F.conv{n}d(x, w, b, {each(1, 2, 3)}, {each(0, 1, 3)}, {each(1, 2)})",
            f"F.conv_transpose{n}d(x, w, b, {each(1, 2, 4)}, {each(0, 1, 2)}, dilation={each(1, 2)})",
            f"F.conv_transpose{n}d(x, w, b, stride={each(2, 3)}, output_padding={each(0, 1)})",
            f"F.pad(x, {pads}, {rng.choice(['constant', 'reflect', 'replicate', 'circular'])!r})",
            f"F.interpolate(x, {target}, mode={rng.choice(['nearest', 'nearest-exact', 'area'])!r})",
            f"F.interpolate(x, {target}, mode={linear!r}, align_corners={flag})",
            f"F.interpolate(x, {target}, mode='bicubic', align_corners={flag})",
            f"F.max_pool{n}d(x, {window}, {each(1, 1, 2)}, ceil_mode={flag})",
            f"F.avg_pool{n}d(x, {window}, {flag}, {other})",
            f"F.adaptive_avg_pool{n}d(x, {each(1, 2, 5, None) if n > 1 else 3})",
            f"F.group_norm(x, {rng.choice([1, 2, 4])}, b, b * b)",
            "F.instance_norm(x, weight=b, bias=b * b)",
            f"F.batch_norm(x, b.detach() * 2, b.detach().exp(), b, b * b, {flag})",
            "F.prelu(x, b)",
            *(["F.pixel_shuffle(x, 2)", "F.pixel_unshuffle(x, 2)"] * (n == 2)),
        ]
    )


@pytest.mark.ranks(2, 3, 4)
def test_spatial_operations_need_no_gather(world_size, trials):
    for seed in seeds(150, trials, world_size):
        with Comparison(seed, strict=True) as both:
            rng = both.rng
            n = rng.randint(1, 3)
            shape = [rng.choice([1, 3]), 4, *(rng.choice([1, 2, 3, 6, 8, 11]) for _ in range(n))]
            dim = rng.choice([0, *range(2, n + 2), *range(2, n + 2)])
            x = both.tensor(shape, random_layout(rng, shape, dim, periods=dim == 0))
            w, b = both.tensor([4, 4, *(rng.randint(1, 4) for _ in range(n))]), both.tensor([4])
            both.run(spatial_step(rng, n), x=x, w=w, b=b)
