"""What needs more ranks than the shared pool has."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check_passes
from stacks import Stack

from distributed import test_grid, test_sequence
from surgery import RankPool, apply_passes, pipeline_step, stage_of, undo


@pytest.fixture(scope="module")
def pool():
    with RankPool(8, device="cpu", timeout=120) as ranks:
        yield ranks


@pytest.mark.ranks(8)
def test_three_optimizer_steps_on_data_tensor_and_pipeline():
    model = Stack(2)
    reference = copy.deepcopy(model)
    apply_passes(
        model, ["data_parallel", "tensor_parallel", ("pipeline_parallel", {"microbatches": 2})], strict=True
    )
    assert stage_of(model, "blocks.1.up.weight") == (1, (2, 3, 6, 7))
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, reference)]
    for size in 5, 4, 3:
        x, target = torch.randn(size, 4, 5), torch.randn(size, 4, 3)
        (expected := F.mse_loss(reference(x), target)).backward()
        assert_same(pipeline_step(model, x, target, F.mse_loss), expected.detach())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for actual, expected in zip(undo(model).state_dict().values(), reference.state_dict().values()):
        assert_same(actual, expected)


@pytest.mark.ranks(8)
def test_a_half_precision_ring_does_not_drift():
    test_sequence.test_a_half_precision_ring_does_not_drift()


@pytest.mark.ranks(8)
def test_three_spatial_dims(trial):
    check_passes(test_grid.unet(), ["patch_conv3d"], torch.randn(1, 2, 9, 12, 13), mesh=test_grid.CUBE)
    test_grid.spatial_operations(test_grid.CUBE, 25, trial)
    test_grid.programs(test_grid.CUBE, 8, trial)


@pytest.mark.ranks(8)
def test_a_spatial_grid_for_each_replica():
    passes, mesh = ["patch_conv3d", "data_parallel"], {"data": 2} | test_grid.SQUARE
    check_passes(test_grid.unet(), passes, torch.randn(3, 2, 6, 9, 9), mesh=mesh)
