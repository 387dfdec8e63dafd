"""What needs more ranks than the shared pool has."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same
from stacks import Stack

from distributed import test_sequence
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
