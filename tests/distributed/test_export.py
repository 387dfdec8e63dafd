"""A rank's graph gives what the untouched model does, or the export fails on every rank."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, inferred, rank
from stacks import Stack
from torch import fx, nn

import surgery
from examples import Decoder, example, example_input
from surgery import apply_passes


def collectives(graph):
    names = [str(node.target) for node in graph.graph.nodes if "c10d" in str(node.target)]
    assert all(name.startswith("_c10d_functional.") for name in names)
    return [name for name in names if "wait" not in name]


def check(model, passes, x, tolerance=1e-4, **options):
    """With other inputs and other weights than at the export."""
    reference = copy.deepcopy(model.eval())
    graph = surgery.export(apply_passes(model, passes, **options), x)
    with torch.no_grad():
        for parameter in *model.parameters(), *reference.parameters():
            parameter.mul_(0.9)
    x = torch.randn_like(x)
    assert_same(graph(x), inferred(reference, x), tolerance)
    assert_same(inferred(model, x), inferred(reference, x), tolerance)
    assert_same(graph(x), inferred(reference, x), tolerance)
    assert collectives(graph)
    assert {type(x) for x in graph.state_dict(keep_vars=True).values()} <= {torch.Tensor, nn.Parameter}
    return graph


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "name",
    ["patch_conv3d", "vae_fast", "ulysses", "ring", "data_parallel", "tensor_parallel", "shard_weights"],
)
def test_each_pass_with_uneven_shards_and_with_an_idle_rank(name):
    for size in 7, 2:
        check(example(name)[0], [name], example_input(name, size))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("passes", "mesh"),
    [
        (["ulysses", "ring"], {"ulysses": 2, "ring": 2}),
        (["tensor_parallel", "ring"], {"tensor": 2, "ring": 2}),
        (["data_parallel", "tensor_parallel"], {"data": 2, "tensor": 2}),
        (["data_parallel", "ulysses", "shard_weights"], {"data": 2, "ulysses": 2}),
        (["tensor_parallel", "ulysses", "shard_weights"], {"tensor": 2, "ulysses": 2}),
    ],
    ids=lambda value: "+".join(value),
)
def test_transformers_on_two_axes(passes, mesh):
    check(Stack(2, dim=16, heads=4), passes, torch.randn(3, 7, 5), mesh=mesh)


@pytest.mark.ranks(4)
def test_convolutions_on_two_axes():
    x = torch.randn(3, 4, 2, 5, 7)
    check(Decoder(), ["patch_conv3d"], x, mesh={"height": 2, "width": 2})
    check(Decoder(), ["data_parallel", "vae_fast", "shard_weights"], x, mesh={"data": 2, "width": 2})


@pytest.mark.ranks(2)
def test_halos_that_travel_during_the_convolution():
    check(nn.Sequential(nn.Conv2d(1, 2, 3, padding=1)), ["patch_conv3d"], torch.randn(1, 1, 3, 1200))


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_torchs_encoder_leaves_zeros_at_padded_positions():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]])
    expected = inferred(model, x, None, padding)
    with pytest.raises(RuntimeError, match="enable_nested_tensor=False"):
        surgery.export(model, (x, None, padding))
    graph = surgery.export(apply_passes(model, ["tensor_parallel"]), (x, None, padding.flip(0)))
    assert_same(graph(x, None, padding), expected)


@pytest.mark.ranks(2)
def test_transformed_weights_are_not_kept():
    model = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3))
    passes = ["patch_conv3d", "fold_upsample", ("fast_conv", {"algorithm": "winograd"})]
    check(model, passes, torch.randn(1, 8, 12, 12))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["vae_fast", "ring", "tensor_parallel"])
def test_half_precision(name):
    model, _, x = example(name)
    check(copy.deepcopy(model).bfloat16(), [name], x.bfloat16(), 5e-2)
    with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
        check(model, [name], x, 5e-2)


@pytest.mark.ranks(2)
def test_a_simulated_rank_has_the_collectives_and_the_weights_of_the_real_one():
    model, reference, x = example("ulysses")
    passes = ["tensor_parallel"]
    graphs = [
        surgery.export(apply_passes(model, passes), x),
        surgery.export(reference, x, passes=passes, world_size=2, rank=rank()),
    ]
    real, simulated = ({name: p.shape for name, p in graph.named_parameters()} for graph in graphs)
    assert real == simulated
    assert real["blocks.0.down.weight"] == (8, 8)
    assert collectives(graphs[0]) == collectives(graphs[1])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "change",
    [
        surgery.undo,
        nn.Module.double,
        lambda model: model.load_state_dict({"stem.bias": torch.zeros(8)}, strict=False, assign=True),
    ],
)
def test_split_weights_that_have_been_replaced(change):
    model, _, x = example("shard_weights")
    graph = surgery.export(apply_passes(model, ["shard_weights"]), x)
    change(model)
    with pytest.raises(RuntimeError, match="since this graph was exported"):
        graph(x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["vae_tile", "pipeline_parallel", "cfg_parallel"])
def test_passes_that_have_no_graph(name):
    model, _, x = example(name)
    with pytest.raises(ValueError, match=f"{name} has each rank run another part"):
        surgery.export(apply_passes(model, [name]), x)


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(2, 2, 3, padding=1), function

    def forward(self, x):
        return self.function(self.conv(x), x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y, x: y if y.sum() > 0 else -y, r"branches on the values(.|\n)*test_export.py"),
        (lambda y, x: y + 0 * (x.max().item() if rank() else 0), "branches on the values"),
        (lambda y, x: F.dropout(y), "draws random numbers"),
        (lambda y, x: (y, torch.distributed.all_reduce(x.clone())), "communicates with c10d.allreduce_"),
    ],
)
def test_every_rank_raises_and_the_model_still_works(function, message):
    model, x = apply_passes(Then(function), ["patch_conv3d"]), torch.randn(1, 2, 3, 6)
    with pytest.raises(RuntimeError, match=message):
        surgery.export(model, x)
    assert inferred(model, x).shape == x.shape


@pytest.mark.ranks(2)
def test_the_ranks_must_give_the_same_example():
    model = apply_passes(Decoder(), ["patch_conv3d"])
    with pytest.raises(RuntimeError, match="ranks"):
        surgery.export(model, example_input("patch_conv3d", 6 + rank()))


@pytest.mark.ranks(2)
def test_shards_are_not_taken_or_given():
    model, x = apply_passes(Decoder(), ["patch_conv3d"]), example_input("patch_conv3d")
    with pytest.raises(TypeError, match="x is a ShardedTensor"):
        surgery.export(model, surgery.from_local(x, dim=-1))
    model = apply_passes(Decoder(), ["patch_conv3d", ("place_output", {"on": "distributed"})])
    with pytest.raises(RuntimeError, match="returns a ShardedTensor"):
        surgery.export(model, x)


@pytest.mark.ranks(2)
def test_further_passes_keep_the_collectives():
    model, reference, x = example("ulysses")
    graph = surgery.export(apply_passes(model, ["ulysses"]), x)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    for each in graph, copy.deepcopy(graph), fx.Transformer(graph).transform():
        assert_same(each(x), inferred(reference, x))
    assert "all_to_all" in graph._repr_html_()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["patch_conv3d", "ulysses", "tensor_parallel"])
def test_torch_export_points_here(name):
    model, reference, x = example(name)
    apply_passes(model, [name])
    for strict in False, True:
        with pytest.raises(RuntimeError, match=r"surgery\.export"):
            torch.export.export(model, (x,), strict=strict)
    assert_same(inferred(model, x), inferred(reference, x))
