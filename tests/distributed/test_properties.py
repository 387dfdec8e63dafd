"""Seeded property tests of the rules against plain torch, forward and backward. See ``--trials``."""

import copy
import random

import pytest
import torch
from helpers import assert_same_run, outputs_and_gradients
from programs import (
    MIXED,
    Comparison,
    random_layout,
    run_program,
    seeds,
    spatial_step,
    view_step,
    weight_shapes,
    write_step,
)
from support.replanning import checking_plans
from torch import nn

from surgery import PatchConv3d
from surgery.comm.group import Group, Role
from surgery.mesh.mesh import Mesh
from surgery.sharding.context import Context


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


@pytest.mark.ranks(2)
def test_cached_plans_equal_fresh_ones(world_size, trial):
    """Each program runs in every mode on one cache, so a plan that is kept for the wrong mode shows."""
    context, modes = Context(defers=True), [torch.enable_grad, torch.no_grad, torch.inference_mode]
    with checking_plans() as checked:
        for seed in seeds(15, trial, world_size + 30):
            for mode in modes * 2:
                with mode():
                    run_program(seed, MIXED, grad=mode is torch.enable_grad, context=context)
    assert len(checked) > 200


@pytest.mark.ranks(4)
@pytest.mark.parametrize("role", [Role.BATCH, Role.FEATURES], ids=lambda role: role.name.lower())
def test_shards_that_are_sharded_again(role, trial):
    mesh = Mesh.of({"data": 2, "ulysses": 2})
    groups = mesh.group("data").with_role(role), mesh.group("ulysses")
    for seed in seeds(30, trial, 18 + role.value):
        run_program(seed, MIXED, groups=groups)


@pytest.mark.ranks(4)
def test_operands_on_groups_that_overlap(trial):
    """As when the input of a tensor-parallel model is in shards, or two models have different meshes."""
    mesh = Mesh.of({"data": 2, "ulysses": 2})
    ranks = mesh.group("data"), mesh.group("ulysses"), Group.world()
    for seed in seeds(60, trial, 40):
        rng = random.Random(seed)
        roles = Role.BATCH, rng.choice([Role.BATCH, Role.FEATURES]), Role.POSITIONS
        run_program(seed, MIXED, groups=[rng.choice(ranks).with_role(role) for role in roles])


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
