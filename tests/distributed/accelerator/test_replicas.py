"""Replicas on the device, where a result appears only when it is waited for."""

import copy

import pytest
import standin
import torch
from helpers import rank
from stacks import Stack, assert_same_gradients

from surgery import apply_passes


@pytest.mark.ranks(4)
@pytest.mark.parametrize("others", [[], ["shard_weights"]], ids="+".join)
def test_a_training_step_makes_no_blocking_copy(others):
    reference, batches = Stack(3, dim=8, heads=2).to("npu"), torch.randn(2, 2, 7, 5).to("npu")
    passes = [("data_parallel", {"batch": "local"}), "ulysses", *others]
    model = apply_passes(copy.deepcopy(reference), passes, strict=True)
    for _ in range(2):
        with standin.counting() as counts:
            model(batches[rank() // 2]).square().mean().backward()
        reference(batches.flatten(0, 1)).square().mean().backward()
    assert_same_gradients(model, reference)
    assert not counts.blocking_copies, counts
