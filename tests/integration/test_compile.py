"""``torch.compile`` on rewritten models."""

import copy

import pytest
import torch
import torch.nn.functional as F
from distributed.test_rules import FrameByFrame
from helpers import Net, assert_same, check_passes, main_tensor
from stacks import assert_same_gradients
from torch import nn
from torch._dynamo import graph_break
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import surgery
from examples import SPLIT_WEIGHTS, Residual, compare, example, example_input
from surgery import apply_passes

pytestmark = pytest.mark.ranks(2)


def compile_modules(modules, backend="aot_eager", **options):
    """Returns what counts the graphs."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    for module in modules:
        module.compile(backend=counter, **options)
    return counter


@pytest.mark.parametrize("name", ["ulysses", "ring", "patch_conv3d"])
def test_a_block_is_one_graph_forward_and_backward(name):
    model, reference, x = example(name)
    graphs = compile_modules(apply_passes(model, [name]).blocks[1:], fullgraph=True)
    compare(model, reference, x, backward=True)
    assert_same_gradients(model, reference)
    assert graphs.frame_count == 1


@pytest.mark.parametrize("name", ["ulysses", "patch_conv3d"])
def test_a_model_is_one_graph_for_each_shape(name):
    model, reference, _ = example(name)
    graphs = compile_modules([apply_passes(model, [name])], "eager", fullgraph=True)
    for size in 7, 9, 7, 9:
        compare(model, reference, example_input(name, size))
    assert graphs.frame_count == 2


def test_the_repeated_blocks_of_a_real_model_share_a_graph():
    from diffusers import WanTransformer3DModel

    sizes = {"attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8, "rope_max_seq_len": 8}
    model = WanTransformer3DModel(num_attention_heads=2, in_channels=2, num_layers=4, **sizes).eval()
    inputs = torch.randn(1, 2, 1, 2, 10), torch.tensor([3]), torch.randn(1, 3, 8)
    expected = main_tensor(model(*inputs)).detach()
    graphs = compile_modules(apply_passes(model, ["ulysses"], strict=True).blocks, "eager", fullgraph=True)
    with torch.no_grad():
        assert_same(main_tensor(model(*inputs)), expected)
    assert graphs.frame_count <= 2  # the first block gets other strides


def test_blocks_that_share_a_graph_keep_their_own_weights():
    model = nn.Sequential(nn.Conv3d(4, 4, 1), *(Net(lambda x, inner: inner(x), Residual()) for _ in range(3)))
    reference = copy.deepcopy(model)
    graphs = compile_modules(apply_passes(model, ["patch_conv3d"])[1:], "eager", fullgraph=True)
    compare(model, reference, example_input("patch_conv3d"), backward=True)
    assert_same_gradients(model, reference)
    assert graphs.frame_count == 1


@pytest.mark.parametrize("name", ["vae_fast", "vae_tile", "data_parallel", "cfg_parallel", *SPLIT_WEIGHTS])
def test_the_other_passes_give_the_right_result(name):
    for whole in True, False:
        model, reference, x = example(name)
        apply_passes(model, [name])
        compile_modules([model] if whole else getattr(model, "decoder", model).blocks)
        compare(model, reference, x)
        compare(model, reference, x, backward=True)
        assert_same_gradients(model, reference)


def compiled(function, *modules):
    model = Net(function, *modules)
    forward = torch.compile(lambda x, *more: function(x, *more), backend="aot_eager")
    model.function = lambda x, *more: (function if type(x) is torch.Tensor else forward)(x, *more)
    torch.compiler.reset()
    return model


def with_breaks(x):
    """One result gets no gradient, one a plain gradient; one is written to, and one needs a replica."""
    unused, summed, written = x.sin(), x.cos(), x * 2
    graph_break()
    written.mul_(3)
    folded = written[..., :6].reshape(1, 4, 2, 3, 2, 3)
    return folded * summed.sum() * (2 if torch.is_tensor(folded) else unused)


def checkpointed_noise(x, conv):
    return F.dropout(checkpoint(lambda y: conv(y.sin()), x, use_reentrant=False), 0.5)


def test_graph_breaks_checkpoints_and_noise():
    x = torch.randn(1, 4, 2, 3, 7)
    check_passes(compiled(with_breaks), ["patch_conv3d"], x)
    check_passes(compiled(checkpointed_noise, nn.Conv3d(4, 4, (1, 1, 3))), ["patch_conv3d"], x)


def write_to_a_view(x):
    doubled = x * 2
    view, of_input = doubled[:, :2], x[:, 1:]
    graph_break()
    replica = doubled[..., :6].view(1, 4, 2, 3, 2, 3)
    view.mul_(3)
    of_input.add_(1)
    return (doubled + x)[..., :6] * replica.flatten(-2)


def test_a_write_to_a_view_that_a_graph_returned():
    model, x = compiled(write_to_a_view), torch.randn(1, 4, 2, 3, 7)
    with torch.no_grad():
        expected = model(x)
        assert_same(apply_passes(model, ["patch_conv3d"])(x), expected)
    with pytest.raises(RuntimeError, match="a compiled graph or a model returned a view"):
        model(x)


@pytest.mark.parametrize("name", ["ulysses", "patch_conv3d"])
def test_a_checkpoint_around_a_compiled_block(name):
    model, reference, x = example(name)
    block = apply_passes(model, [name]).blocks[1]
    graphs = compile_modules([block], fullgraph=True)
    model.blocks[1] = checkpoint_wrapper(block)
    compare(model, reference, x, backward=True)
    model.blocks[1] = block
    assert_same_gradients(model, reference)
    assert graphs.frame_count == 1


@pytest.mark.parametrize("path", ["", "conv"])
def test_a_model_that_fills_a_buffer(path):
    model, x = FrameByFrame(), torch.randn(1, 2, 2, 3, 7)
    model.conv = nn.Sequential(model.conv, nn.SiLU())
    reference = copy.deepcopy(model)
    graphs = compile_modules([apply_passes(model, ["patch_conv3d"]).get_submodule(path)])
    compare(model, reference, x)
    assert graphs.frame_count


def resized(x):
    x = F.interpolate(F.pad(x, [1, 2, 0, 0, 0, 0], "reflect"), scale_factor=(1, 1, 1.3))
    return F.adaptive_avg_pool3d(F.interpolate(F.pad(x, [1, 0]), (2, 3, 9), mode="trilinear"), (2, 2, 4))


def test_pads_and_resizes_need_no_gather():
    model, x = compiled(resized), torch.randn(1, 4, 2, 3, 7)
    with torch.no_grad():
        expected = model(x)
        assert_same(apply_passes(model, ["patch_conv3d"], strict=True)(x), expected)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", ["ulysses", "patch_conv3d"])
def test_inductor_keeps_the_collectives_in_order(name, trials):
    """The pieces are uneven, so a scheduler that goes by sizes would order them differently on each rank."""
    if trials == 1:
        pytest.skip("it builds C++ kernels for minutes: use --trials 2")
    surgery.init(timeout=900)
    model, reference, x = example(name)
    compile_modules(apply_passes(model, [name]).blocks, "inductor", fullgraph=True)
    compare(model, reference, x, backward=True)
    assert_same_gradients(model, reference)
