"""Graphs of other libraries' models."""

import copy

import pytest
import torch
from helpers import assert_same
from support.manual import load_vae
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

import surgery


def llama():
    config = LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_attention_heads=4, num_hidden_layers=2
    )
    return LlamaForCausalLM(config).eval()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["ring", "tensor_parallel"])
def test_llama_with_a_mask_that_the_example_did_not_use(name):
    model, (example, ids) = llama(), torch.randint(32, (2, 2, 7))
    reference, mask = copy.deepcopy(model), torch.ones(2, 7, dtype=torch.int64)
    graph = surgery.export(surgery.apply_passes(model, [name]), example, {"attention_mask": mask})
    mask[0, 2:4] = 0
    with torch.no_grad():
        actual, expected = graph(ids, mask), reference(ids, mask)
    assert type(actual) is type(expected)
    assert_same(actual.logits, expected.logits)
    assert_same(actual.past_key_values.layers[1].keys, expected.past_key_values.layers[1].keys)


def test_llama_keeps_its_causal_attention_and_takes_no_cache():
    model, ids = llama(), torch.randint(32, (1, 7))
    assert "None, 0.0, True" in surgery.export(model, ids, {"use_cache": False}).code
    with pytest.raises(RuntimeError, match=r"changes its argument .*layers"):
        surgery.export(model, (ids, None, None, cache := DynamicCache(config=model.config)))
    assert not cache.get_seq_length()


def test_llama_without_weights():
    with torch.device("meta"):
        model, ids = llama(), torch.randint(32, (1, 64))
    graph = surgery.export(
        model, (ids, torch.ones_like(ids)), passes=["tensor_parallel"], world_size=4, rank=3
    )
    assert graph.get_parameter("model.layers.1.mlp.down_proj.weight").shape == (16, 4)


@pytest.mark.ranks(2)
def test_an_encoder_returns_its_distribution():
    vae, (example, video) = load_vae(), torch.randn(2, 1, 3, 1, 8, 24)
    graph = surgery.export(surgery.apply_passes(vae, ["patch_conv3d"]), example, method="encode")
    with torch.no_grad():
        actual, expected = graph(video).latent_dist, load_vae().encode(video).latent_dist
    assert type(actual) is type(expected)
    assert_same(actual.mode(), expected.mode())
    assert_same(actual.std, expected.std)
