"""``"auto"`` on other libraries' stock models."""

from dataclasses import replace

import diffusers
import pytest
import torch
from helpers import Flops, assert_same, inferred
from support.pipelines import PIPELINES, flux, generate, stable_diffusion_with_controlnet, wan

import surgery
from surgery import Hardware, apply_passes, report
from surgery.auto.components import find_components

#: So slow at arithmetic that even tiny models are worth spreading.
SLOW = Hardware(
    memory=80e9, speed=1e6, bandwidth=1e6, latency=0, call_time=0, collective_time=0, communicator_memory=0
)


def check_auto(model, request, passes="auto", most=0.65):
    """The second request is counted: the first also plans, and learns the pattern of guidance."""
    with Flops() as alone:
        expected = request(model)
    apply_passes(model, passes)
    assert_same(request(model), expected)
    with Flops() as spread:
        actual = request(model)
    assert_same(actual, expected)
    assert spread.total <= most * alone.total
    assert not report(model).gathers
    assert not [entry.title for entry in report(model).passes if entry.unshared]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("build", PIPELINES)
def test_a_diffusers_pipeline(build):
    pipe, request = build()
    check_auto(pipe, lambda pipe: generate(pipe, request))


@pytest.mark.ranks(2)
def test_a_language_model():
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
    )
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(50, (1, 45))
    tokens = model.generate(ids, max_new_tokens=3, do_sample=False)
    check_auto(model, lambda model: inferred(model, ids))
    assert report(model).recipe == surgery.Recipe(["ulysses"], {"ulysses": 2})
    assert torch.equal(model.generate(ids, max_new_tokens=3, do_sample=False), tokens)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["UNet", "UNETR"])
def test_a_monai_network(name):
    from monai.networks import nets

    if name == "UNet":
        model = nets.UNet(3, 1, 2, channels=(4, 8, 16), strides=(2, 2), num_res_units=1)
    else:
        model = nets.UNETR(1, 2, (16, 16, 64), feature_size=2, hidden_size=24, mlp_dim=24, num_heads=2)
        assert find_components(model, "")[0].heads == 2  # and not its dim_head
    volume = torch.randn(1, 1, 16, 16, 64)
    check_auto(model.eval(), lambda model: inferred(model, volume))


@pytest.mark.ranks(2)
def test_the_report_says_what_was_chosen_and_what_was_left():
    pipe, request = stable_diffusion_with_controlnet()
    expected = generate(pipe, request)
    done = report(apply_passes(pipe, "auto"))
    assert set(done.recipe.passes) == {"unet", "controlnet", "vae"}
    (left,) = (entry for entry in done.passes if entry.target == "text_encoder")
    assert "left whole on every rank: it reads a prompt" in str(left)

    surgery.undo(pipe)
    assert not report(pipe).passes
    surgery.Recipe.from_json(done.recipe.to_json()).apply(pipe)
    assert_same(generate(pipe, request), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("build", "path", "mesh"),
    [
        (wan, "transformer", {"cfg": 2}),
        (flux, "transformer", {"ulysses": 2}),
        (stable_diffusion_with_controlnet, "unet", {"data": 2}),
    ],
)
def test_an_example_shows_how_a_pipeline_guides(build, path, mesh):
    pipe, request = build()
    passes = "auto", {"example": request | {"num_inference_steps": 3}, "hardware": SLOW}
    check_auto(pipe, lambda pipe: generate(pipe, request), passes)
    assert report(pipe).recipe.mesh[path] == mesh


@pytest.mark.ranks(2)
def test_offloaded_weights_are_not_split():
    import accelerate

    pipe, request = flux()
    expected = generate(pipe, request)
    for part in pipe.transformer, pipe.vae:
        accelerate.cpu_offload(part, torch.device("cpu"))
    apply_passes(pipe, ("auto", {"hardware": replace(SLOW, memory=3e5)}))
    assert not [entry.title for entry in report(pipe).passes if entry.name == "shard_weights"]
    assert_same(generate(pipe, request), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("change", ["step cache", "compiled"])
def test_an_example_on_a_pipeline_that_another_tool_has_changed(change):
    pipe, request = wan()
    pipe.transformer_2 = None
    pipe.register_to_config(boundary_ratio=None)
    if change == "step cache":
        pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.5))
    expected = generate(pipe, request)
    if change == "compiled":
        pipe.transformer = torch.compile(pipe.transformer, backend="eager")
    apply_passes(pipe, ("auto", {"example": request | {"num_inference_steps": 2}, "hardware": SLOW}))
    assert len(report(pipe).recipe.passes) == 2
    with torch.compiler.set_stance("force_eager"):
        assert_same(generate(pipe, request), expected)
