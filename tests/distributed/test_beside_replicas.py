"""DDP and FSDP2 across the replicas, with passes inside each."""

from contextlib import nullcontext

import pytest
import torch
from helpers import assert_same, device_type
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from examples import example, example_input
from surgery import apply_passes
from surgery.training import ReplicaLoader

AXES = {"ulysses": "ulysses", "ring": "ring", "patch_conv3d": "width"}


def with_ddp(model, mesh):
    return DistributedDataParallel(model, process_group=mesh.get_group())


def with_fsdp(model, mesh):
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh)
    return model


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", AXES)
@pytest.mark.parametrize("tool", [with_ddp, with_fsdp])
def test_gradients_are_the_mean_over_the_replicas(tool, name):
    """Over two steps, of which the second accumulates two batches."""
    model, reference, _ = example(name)
    data = torch.cat([example_input(name)[:1] for _ in range(6)])
    mesh = init_device_mesh(device_type(), (2, 2), mesh_dim_names=("replicas", AXES[name]))
    wrapped = tool(apply_passes(model, [name], mesh=mesh[AXES[name]]), mesh["replicas"])
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
    for number, (own, whole) in enumerate(zip(ReplicaLoader(DataLoader(data, 2), model), data.split(2))):
        with wrapped.no_sync() if number == 1 and tool is with_ddp else nullcontext():
            wrapped(own).square().mean().backward()
        reference(whole).square().mean().backward()
        if number == 1:
            continue
        for weight, expected in zip(model.parameters(), reference.parameters()):
            grad = weight.grad.full_tensor() if tool is with_fsdp else weight.grad
            assert_same(grad, expected.grad, 2e-3, 1e-2)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
