"""Checkpoints of weights that are split on the device."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from stacks import Stack
from support.checkpoint import assert_state

from surgery import apply_passes, undo


@pytest.mark.ranks(2)
def test_shards_go_to_the_host_and_back(tmp_path):
    reference, group = Stack(2, dim=8, heads=2), dist.new_group(backend="gloo")
    model = apply_passes(copy.deepcopy(reference).to("npu"), ["shard_weights"])
    other = apply_passes(Stack(2, dim=8, heads=2).to("npu"), ["tensor_parallel"])
    writer = dcp.FileSystemWriter(tmp_path, thread_count=2)  # one thread would need the device's streams
    dcp.async_save(model.state_dict(), storage_writer=writer, process_group=group).result()
    dcp.load(other.state_dict(), checkpoint_id=tmp_path, process_group=group)
    assert_state(undo(other).cpu().state_dict(), reference.state_dict())


@pytest.mark.ranks(2)
def test_optimizer_state_from_the_host_is_sharded_on_the_device():
    reference = Stack(2, dim=8, heads=2)
    model = apply_passes(copy.deepcopy(reference).to("npu"), ["shard_weights"])
    saved, optimizer = (torch.optim.SGD(each.parameters(), momentum=0.9) for each in (reference, model))
    reference(torch.randn(4, 3, 5)).sum().backward()
    saved.step()
    optimizer.load_state_dict(saved.state_dict())
    for weight, expected in zip(model.parameters(), reference.parameters()):
        if weight.ndim > 1:
            momentum = optimizer.state[weight]["momentum_buffer"]
            assert momentum.placements == weight.placements and momentum.to_local().device.type == "npu"
            assert momentum.full_tensor().cpu().equal(saved.state[expected]["momentum_buffer"])
