"""The passes beside other tools, in both orders where there is an order."""

import copy

import accelerate
import peft
import pytest
import torch
from helpers import Net, assert_same, device_type
from stacks import Stack, assert_same_gradients
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from surgery import apply_passes, undo

WHOLE_WEIGHTS = ["vae_fast", "ulysses", "ring", "data_parallel"]
SPLIT_WEIGHTS = ["tensor_parallel", "pipeline_parallel", "shard_weights"]
every_pass = pytest.mark.parametrize("name", WHOLE_WEIGHTS + SPLIT_WEIGHTS)
whole_weights = pytest.mark.parametrize("name", WHOLE_WEIGHTS)
both_orders = pytest.mark.parametrize("pass_first", [True, False], ids=["pass_first", "tool_first"])


def example(name):
    """A model that suits the pass, a copy of it, and an input."""
    if name == "vae_fast":
        model = Net(
            lambda x, conv, linear: linear(conv(x).movedim(1, -1)), nn.Conv3d(4, 4, 3), nn.Linear(4, 3)
        )
        return model, copy.deepcopy(model), torch.randn(1, 4, 3, 3, 7)
    model = Stack(2, dim=8, heads=2)
    return model, copy.deepcopy(model), torch.randn(2, 5, 5)


def with_both(model, name, tool, pass_first):
    if pass_first:
        return tool(apply_passes(model, [name]))
    wrapped = tool(model)
    apply_passes(model, [name])
    return wrapped


def compare(model, reference, x, backward=False):
    with torch.set_grad_enabled(backward):
        outputs = [module(x) for module in (model, reference)]
    assert_same(*(out.detach() for out in outputs))
    for out in outputs if backward else ():
        out.square().sum().backward()


def lora_config():
    return peft.LoraConfig(
        r=2, target_modules=r".*(conv|up|down|attention\.out|more\.\d)", init_lora_weights=False
    )


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, lora_config())


@pytest.mark.ranks(2)
@every_pass
@both_orders
def test_lora_is_trained_swapped_fused_and_unloaded(name, pass_first):
    model, reference, x = example(name)
    both = with_both(model, name, with_lora, pass_first), with_lora(reference)
    compare(*both, x, backward=True)
    assert_same_gradients(*both)
    for module in both:
        torch.manual_seed(2)
        module.add_adapter("other", lora_config())
        module.set_adapter("other")
    compare(*both, x)
    for step in "merge_adapter", "unmerge_adapter", "merge_and_unload":
        for module in both:
            getattr(module, step)()
        compare(*both, x)
    compare(undo(model), reference, x)


@pytest.mark.ranks(2)
@whole_weights
@both_orders
def test_cpu_offload(name, pass_first):
    model, reference, x = example(name)
    with_both(model, name, lambda m: accelerate.cpu_offload(m, device_type()), pass_first)
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(3):
        compare(model, reference, x)
    assert len(calls) == 3


@pytest.mark.ranks(2)
@whole_weights
@both_orders
def test_ddp(name, pass_first):
    model, reference, x = example(name)
    wrapped = with_both(model, name, DistributedDataParallel, pass_first)
    for _ in range(2):
        compare(wrapped, reference, x, backward=True)
    assert_same_gradients(model, reference)


@pytest.mark.ranks(2)
@whole_weights
@both_orders
def test_fsdp(name, pass_first):
    def shard(model):
        mesh = init_device_mesh(device_type(), (2,))
        for module in *getattr(model, "blocks", ()), model:
            fully_shard(module, mesh=mesh)
        return model

    model, reference, x = example(name)
    compare(with_both(model, name, shard, pass_first), reference, x, backward=True)
    for weight, expected in zip(model.parameters(), reference.parameters()):
        assert_same(weight.grad.full_tensor(), expected.grad, 2e-3, 1e-2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", SPLIT_WEIGHTS)
def test_offloaded_weights_are_not_split(name):
    model, reference, x = example(name)
    accelerate.cpu_offload(model, device_type())
    with pytest.raises(ValueError, match="is offloaded"):
        apply_passes(model, [name])
    compare(model, reference, x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", SPLIT_WEIGHTS)
def test_split_weights_are_not_sharded_by_fsdp(name):
    model = apply_passes(example(name)[0], [name])
    with pytest.raises(RuntimeError, match="a pass has split already"):
        fully_shard(model, mesh=init_device_mesh(device_type(), (2,)))


@pytest.mark.ranks(2)
@every_pass
def test_compile(name):
    model, reference, x = example(name)
    torch.compiler.reset()
    compiled = torch.compile(apply_passes(model, [name]), backend="aot_eager")
    compare(compiled, reference, x)
    compare(compiled, reference, x, backward=True)
    assert_same_gradients(model, reference)
