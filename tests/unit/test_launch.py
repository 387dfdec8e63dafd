"""Which device a rank loads a job onto. No accelerator is involved: storages only claim to be on one."""

import os
import sys

import torch

from surgery.launch import worker
from surgery.launch.pickling import dumps, loads


def test_a_rank_loads_tensors_onto_its_own_device(monkeypatch):
    on_device, on_host, restored = torch.arange(3.0), torch.arange(4.0), []

    def tag(storage):
        return "cuda:0" if storage.data_ptr() == on_device.data_ptr() else None

    def restore(storage, location):
        restored.append(location)
        return storage

    monkeypatch.setattr(
        torch.serialization, "_package_registry", [(0, tag, restore), *torch.serialization._package_registry]
    )
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(worker, "init", lambda **_: torch.device("cuda:3"))
    task, _ = dumps(([], lambda *args: repr(args), (on_device, on_host, torch.device("cuda:0"))))
    job = worker.JobConfig(4, "", "cuda", torch.get_num_threads(), 60, os.getcwd(), list(sys.path))

    reply = worker._answer(3, job, [task])
    assert restored == ["cuda:3", "cpu"]
    assert loads(reply.content)[0] == repr((on_device, on_host, torch.device("cuda:3")))


def test_a_device_in_a_result_is_left_as_it_is():
    assert loads(dumps([torch.device("cuda:3"), torch.device])[0])[0] == [
        torch.device("cuda:3"),
        torch.device,
    ]
