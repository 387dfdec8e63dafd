"""``tensor_parallel`` on a transformers model."""

import copy

import pytest
import torch
import transformers
from stacks import assert_same_gradients

from surgery import apply_passes, report


@pytest.mark.ranks(3)
def test_transposed_layers_and_generation():
    config = transformers.GPT2Config(vocab_size=31, n_embd=24, n_layer=1, n_head=4, initializer_range=0.3)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(31, (2, 6))
    reference = copy.deepcopy(model)
    apply_passes(model, ["tensor_parallel"])
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    assert model.generate(ids, **options).equal(reference.generate(ids, **options))
    for module in model, reference:
        module(ids, labels=ids).loss.backward()
    assert_same_gradients(model, reference)
    assert report(model).passes[0].matched["transformer.h.0.mlp.c_proj"].startswith("row")
