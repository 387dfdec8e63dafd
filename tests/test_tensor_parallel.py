"""``tensor_parallel``."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from helpers import assert_same, counted, inferred
from stacks import Stack, assert_same_gradients, check_training, held_share
from torch import nn

from surgery import apply_passes, report, undo
from surgery.comm import collectives


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize(
    "options",
    [{}, {"fused": True, "key_heads": 6}, {"fused": True}, {"heads": 2, "key_heads": 1, "dropout": 0.2}],
    ids=["grouped", "fused", "fused_grouped", "few_heads"],
)
def test_training(options):
    found = check_training(
        Stack(1, **options), ["tensor_parallel"], torch.randn(2, 7, 5), torch.randn(1, 4, 5)
    )
    kinds = {path: text.split()[0] for path, text in found.passes[0].matched.items()}
    assert kinds["blocks.0.attention.inputs.0"] == kinds["blocks.0.up"] == "column"
    assert kinds["blocks.0.attention.out"] == kinds["blocks.0.down"] == "row"


@pytest.mark.ranks(2)
def test_fused_projections_learn_to_keep_their_outputs_in_place():
    model, x = Stack(1, fused=True, key_heads=6), torch.randn(2, 7, 5)
    expected, _ = counted(model, x)
    apply_passes(model, ["tensor_parallel"], strict=True)
    for _ in range(3):
        with torch.inference_mode():
            assert_same(model(x), expected)
    block = model.blocks[0]
    assert [layer.weight.placements[0].outer for layer in (block.attention.inputs[0], block.up)] == [3, 2]

    with mock.patch.object(collectives, "start_exchange", wraps=collectives.start_exchange) as exchanges:
        counted(model, x)
    assert exchanges.call_count == 3  # the handshake, the scale and the shift


@pytest.mark.ranks(4)
def test_with_a_sequence_that_is_cut_too_and_checkpointing():
    model = Stack(1, checkpointed=True)
    check_training(model, ["ulysses", "tensor_parallel"], torch.randn(2, 7, 5), torch.randn(1, 4, 5))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["tensor_parallel", "pipeline_parallel", "shard_weights"])
def test_a_rank_holds_its_share_also_after_copying_and_casting(name):
    model, x = Stack(dim=96, heads=8, key_heads=4), torch.randn(2, 3, 5)
    reference = copy.deepcopy(model).double()
    apply_passes(model, [name])
    counted(model, x)
    assert held_share(model.blocks) < 0.28

    twin = copy.deepcopy(model)
    assert held_share(twin.blocks) < 0.28
    twin.double().load_state_dict(reference.state_dict())
    assert_same(inferred(twin, x.double()), inferred(reference, x.double()), 1e-10)
    assert all(type(p) is nn.Parameter for p in undo(twin).parameters())
    assert held_share(model.blocks) < 0.28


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


@pytest.mark.ranks(2)
def test_layers_with_no_safe_split_stay_whole_and_are_reported():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(5)), nn.Linear(64, 2))
    model[1].weight = model[0].weight
    nn.utils.parametrizations.weight_norm(model[2])
    skipped = check_training(model, ["tensor_parallel"], torch.randn(3, 64)).passes[0].skipped
    assert {path: text.split()[-1] for path, text in skipped.items()} == {
        "0": "module's",
        "1": "module's",
        "2": "parameter",
        "5": "narrow",
    }


@pytest.mark.ranks(2)
def test_a_weight_that_is_in_use_is_named_and_the_model_is_unchanged():
    model = Stack(1)
    view = model.blocks[0].down.weight[0]
    with pytest.raises(RuntimeError, match=r"blocks\.0\.down\.weight can't be split"):
        apply_passes(model, ["tensor_parallel"])
    assert all(type(p) is nn.Parameter for p in model.parameters())
    assert view.equal(model.blocks[0].down.weight[0])
