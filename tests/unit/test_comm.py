"""Set-up, and the choice of device and backend."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import surgery
from surgery import _device as device


def test_one_process_needs_no_group():
    assert surgery.init(device="cpu") == torch.device("cpu") and not dist.is_initialized()


def test_bad_settings(monkeypatch):
    with pytest.raises(ValueError, match="rank= or the environment variable RANK"):
        surgery.init(world_size=2)
    with pytest.raises(ValueError, match="rank 2 is outside a world of 2"):
        surgery.init(rank=2, world_size=2)
    monkeypatch.setenv("WORLD_SIZE", "two")
    with pytest.raises(ValueError, match="WORLD_SIZE is 'two'"):
        surgery.init()


@pytest.mark.parametrize(("kind", "backend"), [("cuda", "nccl"), ("npu", "hccl")])
def test_backend_and_device_follow_the_hardware(kind, backend, monkeypatch):
    """Against a stand-in for the device module: no accelerator is involved."""
    selected = []
    module = SimpleNamespace(is_available=lambda: True, device_count=lambda: 4, set_device=selected.append)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch, kind, module, raising=False)
    monkeypatch.setattr(torch, "get_device_module", {kind: module}.get)
    monkeypatch.setattr(torch, "device", lambda type, index=None: SimpleNamespace(type=type, index=index))
    chosen = device.select_device(None, local_rank=6)
    assert (chosen.type, chosen.index) == (kind, 2) and selected == [chosen]
    assert device.backend_for(chosen) == f"cpu:gloo,{kind}:{backend}"
