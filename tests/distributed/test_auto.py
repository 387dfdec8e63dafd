"""``"auto"`` on real ranks."""

import copy

import pytest
import torch
from helpers import assert_same, check_passes, inferred, rank
from stacks import Stack
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import surgery
from examples import Decoder, Tiled
from surgery import Hardware, Recipe, Topology, apply_passes, report


@pytest.mark.ranks(3)
def test_gradients_with_whole_and_with_split_weights():
    check_passes(Decoder(), "auto", torch.randn(1, 4, 2, 4, 7))
    model = Stack(4, dim=48)
    size = sum(weight.nbytes for weight in model.parameters())
    tight = Hardware(memory=size, speed=1e9, bandwidth=1e9)
    check_passes(model, ("auto", {"hardware": tight}), torch.randn(2, 7, 5))
    assert report(model).recipe == Recipe(["ulysses", "shard_weights"], {"ulysses": 3}, strict=True)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", ["by path", "device mesh", "ranks apart"])
def test_each_component_has_its_own_mesh(kind):
    pipe = nn.ModuleDict({"denoiser": Stack(2), "vae": Tiled()}).eval()
    original, x, latents = copy.deepcopy(pipe), torch.randn(2, 7, 5), torch.randn(1, 4, 2, 4, 7)
    if kind == "by path":
        mesh = {"denoiser": {"data": 2, "ring": 2}, "vae": {"height": 2, "width": 2}}
        apply_passes(pipe, dict.fromkeys(mesh, "auto"), mesh=mesh)
        assert report(pipe).recipe.mesh == mesh
    elif kind == "device mesh":
        apply_passes(pipe, "auto", mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("ulysses", "width")))
    else:
        apply_passes(pipe, "auto", mesh=Topology(ulysses=2, width=2, separate_vae=True))
    recipe = Recipe.from_json(report(pipe).recipe.to_json())
    assert set(recipe.passes) == {"denoiser", "vae"}
    for each in pipe, recipe.apply(copy.deepcopy(original)):
        assert_same(inferred(each["denoiser"], x), inferred(original["denoiser"], x))
        assert_same(inferred(each["vae"].decode, latents), inferred(original["vae"].decode, latents))


@pytest.mark.ranks(2)
def test_ranks_that_would_choose_differently_are_refused():
    model = Stack(4, dim=48)
    size = sum(weight.nbytes for weight in model.parameters())
    with pytest.raises(RuntimeError, match="shard_weights"):
        apply_passes(
            model, ("auto", {"hardware": Hardware(memory=size * 9 ** rank(), speed=1e9, bandwidth=1e9)})
        )
    with pytest.raises(RuntimeError, match="auto"):
        apply_passes(model, "ulysses" if rank() else "auto")
    assert not report(model).passes


def test_verify_takes_it():
    assert surgery.verify(Stack(2), "auto", torch.randn(1, 7, 5), world_size=2, gradients=True)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_layer_inside_a_component():
    pipe = nn.ModuleDict({"denoiser": Stack(1), "vae": Decoder()}).eval()
    inputs = {"denoiser": torch.randn(1, 7, 5), "vae": torch.randn(1, 4, 2, 4, 7)}
    for owner in pipe["denoiser"].blocks[0], pipe["vae"]:
        owner.up = torch.jit.script(owner.up)
    expected = {name: inferred(pipe[name], x) for name, x in inputs.items()}
    apply_passes(pipe, "auto")
    for name, x in inputs.items():
        assert_same(inferred(pipe[name], x), expected[name])
