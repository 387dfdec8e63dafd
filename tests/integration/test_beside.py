"""The passes beside other tools, in both orders where there is an order."""

import copy
import pickle
from functools import partial
from itertools import product

import accelerate
import diffusers
import peft
import pytest
import torch
from accelerate.hooks import remove_hook_from_module
from helpers import assert_same, check_passes, counted, device_type, inferred, rank
from stacks import Block, assert_same_gradients, held_share
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from examples import CONVOLUTIONAL, SPLIT_WEIGHTS, WHOLE_WEIGHTS, Residual, compare, every_pass, example
from surgery import apply_passes, undo

whole_weights = pytest.mark.parametrize("name", WHOLE_WEIGHTS)
both_orders = pytest.mark.parametrize("pass_first", [True, False], ids=["pass_first", "tool_first"])


def with_both(model, name, tool, pass_first):
    if pass_first:
        return tool(apply_passes(model, [name]))
    wrapped = tool(model)
    apply_passes(model, [name])
    return wrapped


def lora_config():
    return peft.LoraConfig(r=2, target_modules=r".*(conv|up|down|attention\.out)", init_lora_weights=False)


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
def test_lora_on_a_2d_convolution_after_the_pass():
    reference, x = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.SiLU()), torch.randn(1, 4, 3, 7)
    both = apply_passes(copy.deepcopy(reference), "vae_fast"), reference
    for module in both:
        torch.manual_seed(2)
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["0"], init_lora_weights=False), module)
    compare(*both, x, backward=True)
    assert_same_gradients(*both)
    compare(undo(both[0]), reference, x)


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
        for module in *getattr(model, "decoder", model).blocks, model:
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
@pytest.mark.parametrize("name", SPLIT_WEIGHTS)
def test_split_weights_are_offloaded(name):
    model, reference, x = example(name)
    accelerate.cpu_offload(apply_passes(model, [name]), device_type())
    if name == "pipeline_parallel":
        with pytest.raises(RuntimeError, match="needs them loaded, not offloaded"):
            model(x)
        return
    for _ in range(3):
        compare(model, reference, x)
    assert all(weight.is_meta for weight in model.parameters())
    remove_hook_from_module(model, recurse=True)
    assert held_share(model.blocks) < 0.9
    compare(undo(model), reference, x)


def diffusers_example(name):
    """A real model, a copy of it, and a function that calls either."""
    if name in CONVOLUTIONAL:
        model = diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2, sample_size=4).eval()
        model.use_tiling, latent = name == "vae_tile", torch.randn(1, 4, 3, 6)
        return model, copy.deepcopy(model), lambda m: m.decode(latent).sample
    sizes = {"attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8, "rope_max_seq_len": 8}
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, in_channels=2, num_layers=2, **sizes
    ).eval()
    inputs = torch.randn(2, 2, 1, 2, 10), torch.tensor([3, 5]), torch.randn(2, 3, 8)
    return model, copy.deepcopy(model), lambda m: m(*inputs).sample


def offload_in_groups(model, kind):
    model.enable_group_offload(torch.device(device_type()), offload_type=kind, num_blocks_per_group=1)


def offload_as_pipelines_do(model):
    accelerate.cpu_offload_with_hook(model, device_type())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["patch_conv3d", "vae_tile", "ulysses", "data_parallel"])
@both_orders
def test_the_offloads_of_diffusers(name, pass_first):
    for tool in (
        partial(offload_in_groups, kind="block_level"),
        partial(offload_in_groups, kind="leaf_level"),
        offload_as_pipelines_do,
    ):
        model, reference, call = diffusers_example(name)
        with_both(model, name, tool, pass_first)
        expected, everything = counted(call, reference)
        for _ in range(2):
            actual, mine = counted(call, model)
            assert_same(actual, expected)
        assert mine < 0.85 * everything


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["vae_fast", "vae_tile", "ulysses", *SPLIT_WEIGHTS])
def test_save_pretrained(name, tmp_path):
    model, reference, call = diffusers_example(name)
    apply_passes(model, [name])
    if name in SPLIT_WEIGHTS:
        with pytest.raises(RuntimeError, match=r"use surgery\.save_checkpoint"):
            model.save_pretrained(tmp_path / str(rank()))
        undo(model)
    if rank() == 0:
        model.save_pretrained(tmp_path / "saved")
        loaded = type(reference).from_pretrained(tmp_path / "saved")
        torch.testing.assert_close(loaded.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert_same(inferred(call, model), inferred(call, reference))


@pytest.mark.ranks(2)
@every_pass
@both_orders
def test_checkpointed_blocks(name, pass_first):
    model, reference, x = example(name)
    tool = partial(apply_activation_checkpointing, check_fn=lambda m: isinstance(m, (Block, Residual)))
    with_both(model, name, tool, pass_first)
    tool(reference)
    compare(model, reference, x, backward=True)
    assert_same_gradients(model, reference)


@pytest.mark.ranks(2)
@every_pass
def test_precisions_and_modes(name):
    """In half precision, the error is at most twice that of one device."""
    model, reference, x = example(name)
    exact = reference(x).detach()
    apply_passes(model, [name])
    with torch.inference_mode():
        assert_same(model(x), exact)
    for dtype, autocast in product([torch.bfloat16, torch.float16], [True, False]):
        runs = []
        for module in map(copy.deepcopy, (model, reference)):
            with torch.no_grad(), torch.autocast(device_type(), dtype, enabled=autocast):
                runs.append(module(x) if autocast else module.to(dtype)(x.to(dtype)))
        actual, expected = runs
        assert actual.dtype == expected.dtype
        assert (actual - exact).abs().max() <= 2 * (expected - exact).abs().max()
    compare(model, reference, x)
    compare(model.double(), reference.double(), x.double(), backward=True)
    assert_same_gradients(model, reference)


@pytest.mark.ranks(1, 2)
@every_pass
def test_copies_and_pickles(name, world_size):
    model, reference, x = example(name)
    compare(apply_passes(model, [name]), reference, x)
    twin = pickle.loads(pickle.dumps(model)) if world_size == 1 else copy.deepcopy(model)
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
    compare(twin, reference, x, backward=True)
    assert_same_gradients(twin, reference)
    compare(undo(twin), reference, x)
    if world_size > 1:
        with pytest.raises(TypeError, match="can't be pickled: save its state_dict"):
            pickle.dumps(model)


class Scale(torch.autograd.Function):
    """Written with ``multiply``: torch's own operations, NumPy, or an operator that has no rule."""

    @staticmethod
    def forward(ctx, multiply, x, scale):
        ctx.multiply = multiply
        ctx.save_for_backward(x, scale)
        return multiply(x, scale)

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return None, ctx.multiply(grad, scale), ctx.multiply(grad, x)


@torch.library.custom_op("beside::multiply", mutates_args=())
def foreign_multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    assert a.data_ptr() and b.data_ptr()
    return a * b


def by_pointer(a, b):
    assert a.data_ptr()
    return a * b


def by_numpy(a, b):
    return torch.tensor(a.numpy(force=True) * b.numpy(force=True))


class Scaled(nn.Module):
    """A sharded activation, then a parameter and an input that are whole, meet in a custom function."""

    def __init__(self, inner, like, multiply):
        super().__init__()
        self.inner, self.scale, self.multiply = inner, nn.Parameter(torch.randn_like(like)), multiply

    def forward(self, x, gain):
        return Scale.apply(self.multiply, Scale.apply(self.multiply, self.inner(x), self.scale), gain)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["patch_conv3d", "ulysses", "data_parallel"])
def test_custom_functions_and_foreign_kernels_lose_no_gradient(name):
    for multiply in torch.mul, by_numpy, lambda a, b: foreign_multiply(a, b):
        _, inner, x = example(name)
        gain = inner(x).detach()
        check_passes(model := Scaled(inner, gain, multiply), [name], x, gain, strict=False)
        model(x, gain.requires_grad_() * 2).sum().backward()
        assert type(gain.grad) is torch.Tensor
        weight = nn.Parameter(gain.detach())
        assert type(*torch.autograd.grad(model(x, gain=weight).sum(), weight)) is torch.Tensor
        assert not weight._backward_hooks
    model = apply_passes(Scaled(example(name)[0], gain, by_pointer), [name])
    with pytest.raises(RuntimeError, match=r"in Scaled: the memory of a sharded tensor"):
        model(x, gain)
