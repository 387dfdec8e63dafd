from functools import partial

import pytest
import standin
import torch

from surgery import RankPool


@pytest.fixture(scope="package", autouse=True)
def pool():
    """Ranks of its own, because a process can't unregister the device."""
    if not standin.SUPPORTED:
        pytest.skip("this release of torch can't have a device that is written in Python")
    if hasattr(torch, "npu"):
        pytest.skip("torch_npu has taken the place of the stand-in")
    with RankPool(4, device="cpu", timeout=60) as ranks:
        yield ranks


@pytest.fixture
def backend():
    """What the job is started with. This is the usual call, and it has no backend for host tensors."""
    return "hccl"


@pytest.fixture(autouse=True)
def rank_context(backend):
    return partial(standin.job, backend)
