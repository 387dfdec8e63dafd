"""``ulysses`` with ``heads=`` on the device, where a result appears only when it is waited for."""

import copy

import pytest
import standin
import torch
from helpers import assert_same
from stacks import Stack, assert_same_gradients

from surgery import apply_passes


@pytest.mark.ranks(4)
@pytest.mark.parametrize("ring", [[], ["ring"]], ids=["ulysses", "hybrid"])
def test_rounds_make_no_blocking_copy(ring):
    reference = Stack(1, dim=18, heads=9, key_heads=3, checkpointed=True).to("npu")
    model = apply_passes(copy.deepcopy(reference), [("ulysses", {"heads": 2}), *ring], strict=True)
    x = torch.randn(2, 11, 5).to("npu")
    for _ in range(2):
        with standin.counting() as counts:
            (out := model(x)).sum().backward()
        (expected := reference(x)).sum().backward()
    assert_same(out.detach(), expected.detach())
    assert_same_gradients(model, reference)
    assert counts.collectives["all_to_all"] >= 12 and not counts.blocking_copies, counts
