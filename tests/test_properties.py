"""Seeded property tests of the rules against plain torch, forward and backward. See ``--trials``."""

import copy
import random

import pytest
import torch
from helpers import assert_same_run, outputs_and_gradients
from programs import (
    Comparison,
    compute_step,
    index_step,
    random_layout,
    run_program,
    seeds,
    spatial_step,
    view_step,
    weight_shapes,
    write_step,
)
from torch import nn

from surgery import PatchConv3d
from surgery.comm.group import Level
from surgery.comm.mesh import Mesh

MIXED = 2 * [view_step, spatial_step] + 3 * [compute_step] + [index_step, write_step]


@pytest.mark.ranks(2, 3, 4)
def test_patch_conv3d_geometry(world_size, trial):
    compared = 0
    for seed in seeds(60, trial, world_size):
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
def test_views_alias_as_on_one_device(world_size, trial):
    for seed in seeds(70, trial, world_size):
        run_program(seed, [view_step, view_step, write_step], grad=seed % 2 == 0)


@pytest.mark.ranks(2, 3)
def test_mixed_programs(world_size, trial):
    for seed in seeds(60, trial, world_size):
        run_program(seed, MIXED)


@pytest.mark.ranks(3)
def test_mixed_programs_in_inference_mode(world_size, trial):
    for seed in seeds(50, trial, world_size + 10):
        with torch.inference_mode():
            run_program(seed, MIXED, grad=False)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("level", [Level.BATCH, Level.FEATURES], ids=lambda level: level.name.lower())
def test_pieces_that_are_sharded_again(level, trial):
    mesh = Mesh.of({"data": 2, "ulysses": 2})
    groups = mesh.group("data").at_level(level), mesh.group("ulysses")
    for seed in seeds(30, trial, 20 + level):
        run_program(seed, MIXED, groups=groups)


@pytest.mark.ranks(2, 3, 4)
def test_spatial_operations_need_no_gather(world_size, trial):
    for seed in seeds(150, trial, world_size):
        with Comparison(seed, strict=True) as both:
            rng = both.rng
            n = rng.randint(1, 3)
            shape = [rng.choice([1, 3]), 4, *(rng.choice([1, 2, 3, 6, 8, 11]) for _ in range(n))]
            dim = rng.choice([0, *range(2, n + 2), *range(2, n + 2)])
            x = both.tensor(shape, random_layout(rng, shape, dim, periods=dim == 0))
            weights = {name: both.tensor(size) for name, size in weight_shapes(rng, shape).items()}
            both.run(spatial_step(rng, shape), x=x, **weights)
