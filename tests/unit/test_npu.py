"""What the package knows of NPUs, where none is present."""

import pytest
import torch

import surgery
from surgery.local import attention as kernels


def test_what_the_fused_attention_cannot_take():
    assert kernels.npu_kernel(torch.empty(1, 1, 1, 512), None)
    assert not kernels.npu_kernel(torch.empty(1, 1, 1, 513), None)
    assert not kernels.npu_kernel(torch.empty(1, 1, 1, 8, dtype=torch.float64, device="cpu"), None)


@pytest.mark.skipif(hasattr(torch, "npu"), reason="torch_npu is loaded")
def test_asking_for_an_npu_that_is_not_there():
    with pytest.raises(RuntimeError, match="torch_npu is not loaded"):
        surgery.init(device="npu:0")
