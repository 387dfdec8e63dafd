"""``torch.compile`` on rewritten models."""

import copy
import operator
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from distributed.test_rules import FrameByFrame
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from helpers import Net, assert_same, check_passes, main_tensor
from stacks import Stack, assert_same_gradients
from torch import nn
from torch._dynamo import graph_break
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from examples import Residual, compare, example, example_input
from surgery import apply_passes
from surgery.sharding.subclass import PartialTensor

pytestmark = pytest.mark.ranks(2)


def twins(model):
    return model, copy.deepcopy(model)


def compile_modules(modules, backend="aot_eager", **options):
    """Returns what counts the graphs."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    for module in modules:
        module.compile(backend=counter, **options)
    return counter


def combined(passes, mesh=None):
    """A model under those passes, an untouched copy, and what makes an input of some length."""
    kind = "vae_fast" if {"patch_conv3d", "vae_fast"} & {*passes} else "ulysses"
    model, reference, _ = example(kind)
    return apply_passes(model, passes, mesh=mesh), reference, partial(example_input, kind)


def recorded_graphs():
    """A backend that runs the graphs as they are, and the list in which it collects their operators."""
    found = []

    def record(graph, _):
        assert all(len(node.args) == 2 for node in graph.graph.nodes if node.target is operator.mul)
        found.append([str(node.target) for node in graph.graph.nodes if node.op == "call_function"])
        return make_boxed_func(graph)

    torch.compiler.reset()
    return aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition), found


def collectives(operators):
    names = (name.split(".")[1] for name in operators if name.startswith("_c10d_functional."))
    return Counter(name for name in names if name != "wait_tensor")


def check_one_graph(passes, whole, mesh=None):
    model, reference, make = combined(passes, mesh)
    compare(model, reference, make(7), backward=True)  # tensor_parallel chooses its layouts
    backend, graphs = recorded_graphs()
    (model if whole else model.blocks[1]).compile(backend=backend, fullgraph=True)
    compare(model, reference, make(7), backward=True)
    assert_same_gradients(model, reference)
    assert len(graphs) == 2 and collectives(graphs[1])
    assert not any(name.startswith("surgery") for graph in graphs for name in graph)


@pytest.mark.parametrize(
    ("passes", "whole"),
    [
        ("ulysses", False),
        ("ring", False),
        ("patch_conv3d", False),
        ("vae_fast", True),
        ("data_parallel", True),
        ("tensor_parallel", False),
        ("ulysses+shard_weights", False),
    ],
)
def test_one_graph_forward_and_one_backward(passes, whole):
    check_one_graph(passes.split("+"), whole)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("passes", "mesh"), [("tensor_parallel+ulysses", None), ("patch_conv3d", {"height": 2, "width": 2})]
)
def test_one_graph_on_two_axes(passes, mesh):
    check_one_graph(passes.split("+"), False, mesh)


def test_tensor_parallel_chooses_its_layouts_before_it_is_compiled():
    model, reference = twins(Stack(1, dim=8, heads=2))
    backend, graphs = recorded_graphs()
    apply_passes(model, ["tensor_parallel"]).compile(backend=backend, fullgraph=True)
    for _ in range(4):
        compare(model, reference, example_input("tensor_parallel"))
    (graph,) = [graph for graph in graphs if collectives(graph)]
    assert collectives(graph).keys() == {"all_reduce", "all_gather_into_tensor"}
    assert collectives(graph)["all_reduce"] == 3  # two row layers, and the norm across the heads


class Squared(nn.Module):
    def forward(self, x):
        return x * x


def test_a_graph_that_is_given_a_pending_sum():
    model, reference = twins(nn.Sequential(nn.Linear(5, 8), nn.Linear(8, 6), Squared()))
    kinds = set()
    model[1].register_forward_hook(lambda *call: kinds.add(type(call[-1])))
    apply_passes(model, ["tensor_parallel"])
    compile_modules([model[2]], fullgraph=True)
    for backward in True, True, False:
        compare(model, reference, torch.randn(3, 5), backward)
    assert kinds == {PartialTensor}
    assert_same_gradients(model, reference)


def test_a_fully_sharded_weight_is_gathered_again_and_its_gradient_scattered():
    model, reference = twins(nn.Sequential(nn.Linear(5, 6, bias=False), nn.Linear(6, 4, bias=False)))
    backend, graphs = recorded_graphs()
    apply_passes(model, ["data_parallel", "shard_weights"]).compile(backend=backend, fullgraph=True)
    compare(model, reference, torch.randn(4, 5), backward=True)
    assert_same_gradients(model, reference)
    assert collectives(graphs[1]) == {"all_gather_into_tensor": 2, "reduce_scatter_tensor": 2}


@pytest.mark.parametrize("name", ["ulysses", "ring", "tensor_parallel"])
def test_one_graph_serves_sequences_of_any_length(name):
    model, reference, make = combined([name])
    compare(model, reference, make(7), backward=True)
    backend, graphs = recorded_graphs()
    (model if name == "ulysses" else model.blocks[1]).compile(backend=backend, fullgraph=True, dynamic=True)
    for size in 37, 50, 63:
        compare(model, reference, make(size), backward=name == "ulysses")
    assert_same_gradients(model, reference)
    assert len(graphs) == 1 + (name == "ulysses")


@pytest.mark.parametrize(("name", "dynamic"), [("ulysses", None), ("patch_conv3d", True)])
def test_a_graph_for_each_shape_by_default_and_for_a_convolution(name, dynamic):
    model, reference, make = combined([name])
    graphs = compile_modules([model], "eager", fullgraph=True, dynamic=dynamic)
    for size in 7, 9, 7, 9:
        compare(model, reference, make(size))
    assert graphs.frame_count == 2


def test_no_rank_falls_back_to_eager_code_alone():
    """At the first length only the second rank has a single token, which costs it a graph."""
    model = compiled(lambda x: x[..., 1:] - x[..., :-1], dynamic=True)
    inputs = [torch.randn(1, 4, 2, 3, size) for size in (3, 4, 3)]
    expected = [model(x) for x in inputs]
    apply_passes(model, ["patch_conv3d"])
    with torch._dynamo.config.patch(recompile_limit=1), torch.no_grad():
        for x, wanted in zip(inputs, expected):
            assert_same(model(x), wanted)
    assert counters["stats"]["unique_graphs"] >= 2


def test_a_size_that_only_the_layout_of_a_result_fixes():
    model = compiled(lambda x: (x * 2)[..., 3:], dynamic=True, fullgraph=True)
    inputs = [torch.randn(1, 4, 2, 3, size) for size in (21, 30)]
    expected = [model(x) for x in inputs]
    apply_passes(model, ["patch_conv3d"])
    for x, wanted in zip(inputs, expected):
        assert_same(model(x), wanted)


def differences(x):
    """To a rank that holds none of them, the two slices look alike."""
    return x[..., 0:2].cumsum(-1) - 2 * x[..., 1:3].cumsum(-1)


def test_collectives_that_look_alike_on_one_rank_stay_apart():
    check_passes(compiled(differences), ["patch_conv3d"], torch.randn(1, 4, 2, 3, 8), strict=False)


def test_a_view_across_the_ranks_is_a_copy_in_a_whole_graph():
    model = compiled(lambda x: (x * 2).unflatten(-1, (3, 2)), fullgraph=True)
    x = torch.randn(1, 4, 2, 3, 6)
    check_passes(model, ["patch_conv3d"], x)
    forward = model.function
    model.function = lambda x: forward(x).mul_(2)
    with torch.no_grad(), pytest.raises(RuntimeError, match="has copied this sharded tensor"):
        model(x)


def test_the_repeated_blocks_of_a_real_model_share_a_graph():
    from diffusers import WanTransformer3DModel

    sizes = {"attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8, "rope_max_seq_len": 8}
    model = WanTransformer3DModel(num_attention_heads=2, in_channels=2, num_layers=3, **sizes).eval()
    inputs = torch.randn(1, 2, 1, 2, 10), torch.tensor([3]), torch.randn(1, 3, 8)
    expected = main_tensor(model(*inputs)).detach()
    graphs = compile_modules(apply_passes(model, ["ulysses"], strict=True).blocks, "eager", fullgraph=True)
    with torch.no_grad():
        assert_same(main_tensor(model(*inputs)), expected)
    assert graphs.frame_count <= 2  # the first block gets other strides

    for block in model.blocks:
        del block._compiled_call_impl
    graphs = compile_modules([model], "eager", fullgraph=True)  # the blocks' class is allowed in graphs
    with torch.no_grad():
        assert_same(main_tensor(model(*inputs)), expected)
    assert graphs.frame_count == 1


def test_a_real_decoder_under_vae_fast():
    from diffusers import AutoencoderKLWan

    sizes = {
        "base_dim": 2,
        "z_dim": 2,
        "dim_mult": [1, 2],
        "num_res_blocks": 0,
        "temperal_downsample": [True],
    }
    vae, latents = AutoencoderKLWan(**sizes).eval(), torch.randn(1, 2, 3, 2, 5)
    with torch.no_grad():
        expected = vae.decode(latents).sample
        compile_modules([apply_passes(vae, ["vae_fast"]).decoder.up_blocks[0]], "eager", fullgraph=True)
        assert_same(vae.decode(latents).sample, expected)


def test_blocks_that_share_a_graph_keep_their_own_weights():
    model = nn.Sequential(nn.Conv3d(4, 4, 1), *(Net(lambda x, inner: inner(x), Residual()) for _ in range(3)))
    reference = copy.deepcopy(model)
    graphs = compile_modules(apply_passes(model, ["patch_conv3d"])[1:], "eager", fullgraph=True)
    compare(model, reference, example_input("patch_conv3d"), backward=True)
    assert_same_gradients(model, reference)
    assert graphs.frame_count == 1


@pytest.mark.parametrize("name", ["vae_tile", "cfg_parallel", "pipeline_parallel"])
def test_the_other_passes_give_the_right_result(name):
    for whole in True, False:
        model, reference, x = example(name)
        apply_passes(model, [name])
        compile_modules([model] if whole else getattr(model, "decoder", model).blocks)
        compare(model, reference, x)
        compare(model, reference, x, backward=True)
        assert_same_gradients(model, reference)


def compiled(function, *modules, **options):
    model = Net(function, *modules)
    forward = torch.compile(lambda x, *more: function(x, *more), backend="aot_eager", **options)
    model.function = lambda x, *more: (function if type(x) is torch.Tensor else forward)(x, *more)
    torch.compiler.reset()
    counters.clear()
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
