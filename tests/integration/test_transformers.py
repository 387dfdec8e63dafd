"""Sequence parallelism on unmodified diffusers and transformers models."""

import diffusers
import pytest
import torch
import transformers
from helpers import apply_to_any_size, assert_same, check_passes, counted

from surgery import apply_passes, report, undo

LANGUAGE_MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/vit-base-patch16-224"


@pytest.fixture(scope="module")
def downloaded():
    """Once, so that the ranks find the files in the cache."""
    transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL)
    transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    transformers.AutoModelForImageClassification.from_pretrained(VISION_MODEL)


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("downloaded")
def test_a_pretrained_language_model():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        LANGUAGE_MODEL, dtype=torch.float32, local_files_only=True
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        LANGUAGE_MODEL, padding_side="left", local_files_only=True
    )
    prompts = ["The three largest planets of the solar system are", "Water boils at"]
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    logits, everything = counted(model, **inputs)
    tokens = model.generate(**inputs, max_new_tokens=6, do_sample=False)
    for passes in "ulysses", "ring":
        actual, mine = counted(apply_to_any_size(undo(model), passes, strict=True), **inputs)
        assert_same(actual, logits)
        assert mine < 0.6 * everything
        assert model.generate(**inputs, max_new_tokens=6, do_sample=False).equal(tokens)


@pytest.mark.ranks(3)
@pytest.mark.usefixtures("downloaded")
def test_a_pretrained_vision_model():
    model = transformers.AutoModelForImageClassification.from_pretrained(VISION_MODEL, local_files_only=True)
    pixels = torch.randn(1, 3, 224, 224)
    logits, everything = counted(model, pixels)
    for passes in "ulysses", "ring":
        actual, mine = counted(apply_passes(undo(model), passes, strict=True), pixels)
        assert_same(actual, logits)
        assert mine < 0.4 * everything


@pytest.mark.ranks(4)
@pytest.mark.parametrize("passes", [["ulysses"], ["ulysses", "ring"]], ids="+".join)
def test_sliding_window_gradients_and_a_cache_that_the_user_holds(passes):
    config = transformers.MistralConfig(
        vocab_size=50,
        hidden_size=48,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        sliding_window=5,
    )
    model, ids = transformers.MistralForCausalLM(config).eval(), torch.randint(50, (2, 23))
    reference = check_passes(model, passes, ids, kwargs={"use_cache": False})
    outputs = []
    for module in model, reference:
        cache = transformers.DynamicCache(config=config)
        options = {"past_key_values": cache, "max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
        first = module.generate(ids[:, :11], **options)
        outputs.append(module.generate(torch.cat([first, ids[:, 11:]], 1), **options))
    assert outputs[0].equal(outputs[1])


def wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=3,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        freq_dim=16,
        ffn_dim=32,
        num_layers=2,
        rope_max_seq_len=32,
    )
    return model, [torch.randn(2, 4, 3, 6, 10), torch.tensor([500, 20]), torch.randn(2, 7, 16)], {}


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 6, 6),
    )
    inputs = [torch.randn(2, 37, 4), torch.randn(2, 5, 16), torch.randn(2, 8)]
    return (
        model,
        inputs,
        {
            "timestep": torch.tensor([0.5, 0.1]),
            "img_ids": torch.rand(37, 3) * 9,
            "txt_ids": torch.zeros(5, 3),
        },
    )


@pytest.mark.ranks(4)
@pytest.mark.parametrize("passes", [["ulysses"], ["ring"], ["ulysses", "ring"]], ids="+".join)
@pytest.mark.parametrize("build", [wan, flux])
def test_diffusion_transformers(build, passes):
    model, inputs, kwargs = build()
    check_passes(model.eval(), passes, *inputs, kwargs=kwargs)
    assert not report(model).gathers
