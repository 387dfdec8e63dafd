"""Training steps of ``pipeline_parallel`` on the device."""

import copy

import pytest
import standin
import torch
import torch.nn.functional as F
from helpers import assert_same
from stacks import Stack, assert_same_gradients

from surgery import apply_passes, pipeline_step


@pytest.mark.ranks(2)
@pytest.mark.parametrize("backend", ["hccl"])
def test_a_warm_step_makes_no_blocking_copy():
    model, x, target = Stack(2, dim=8, heads=2), torch.randn(4, 3, 5).to("npu"), torch.ones(4, 3, 3).to("npu")
    for block in model.blocks:
        block.register_buffer("steps", torch.tensor(0))
        block.norm.register_forward_hook(lambda *_: None)
    reference = copy.deepcopy(model.to("npu"))
    apply_passes(model, [("pipeline_parallel", {"microbatches": 2})])
    for _ in range(2):
        model.zero_grad()
        with standin.counting() as counts:
            loss = pipeline_step(model, x, target, F.mse_loss)
    assert not counts.blocking_copies, counts.blocking_copies
    (expected := F.mse_loss(reference(x), target)).backward()
    assert_same(loss, expected.detach())
    assert_same_gradients(model, reference)
