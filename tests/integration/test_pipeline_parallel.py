"""``pipeline_parallel`` on a transformers model."""

import copy

import pytest
import torch
import transformers
from helpers import assert_same
from stacks import assert_same_gradients

from surgery import apply_passes


@pytest.mark.ranks(3)
def test_caches_collected_outputs_and_tied_embeddings():
    config = transformers.LlamaConfig(
        vocab_size=31,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=3,
        num_attention_heads=2,
        initializer_range=0.3,
        tie_word_embeddings=True,
        attn_implementation="eager",
    )
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(31, (2, 6))
    reference = copy.deepcopy(model)
    apply_passes(model, ["pipeline_parallel"])
    runs = []
    for module in model, reference:
        cache = transformers.DynamicCache(config=config)
        tokens = module.generate(
            ids, past_key_values=cache, max_new_tokens=3, do_sample=False, pad_token_id=0
        )
        out = module(ids, labels=ids, output_hidden_states=True, output_attentions=True)
        (out.loss + out.hidden_states[1].sum()).backward()
        runs.append([tokens, cache.layers[0].keys, out.logits, *out.hidden_states, *out.attentions])
    assert len(runs[0]) == len(runs[1]) == 10
    for actual, expected in zip(*runs):
        assert_same(actual.detach(), expected.detach())
    assert_same_gradients(model, reference)
