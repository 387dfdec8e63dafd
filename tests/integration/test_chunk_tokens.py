"""``chunk_tokens`` on the language models of transformers, and beside other tools."""

import copy
from functools import partial

import pytest
import torch
import transformers
from helpers import assert_same
from peft import LoraConfig, get_peft_model
from support.chunk_tokens import (
    CHUNKED,
    WIDE,
    WIDTH,
    WORDS,
    Peak,
    Rows,
    Tiny,
    batch,
    check_training,
    trained,
    was_chunked,
)
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import surgery
from surgery.sharding.tensor import full_tensor

SIZES = {"vocab_size": WORDS, "hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
GATED = {"intermediate_size": WIDE, "num_key_value_heads": 2, "pad_token_id": None}
MODELS = {
    "llama": GATED,
    "gemma2": GATED | {"head_dim": 4, "final_logit_softcapping": 0.05},
    "cohere": GATED,
    "phi3": GATED,
    "gpt2": {"n_inner": WIDE},
}


def language_model(name, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | MODELS[name] | options, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config)


def loss_of(model, **options):
    ids, labels = batch()
    return model(input_ids=ids, labels=labels, **options).loss


@pytest.mark.parametrize("name", MODELS)
def test_language_models(name):
    most = check_training(language_model(name), partial(loss_of, num_items_in_batch=torch.tensor(50)))
    assert was_chunked(most, WIDE, WORDS)


def peak_of_a_step(passes):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    model = language_model("llama", vocab_size=1000, hidden_size=16, intermediate_size=44, **heads)
    ids = torch.arange(512)[None]
    if passes:
        surgery.apply_passes(model, passes)
    with Peak() as peak:
        out = model(input_ids=ids, labels=ids)
        out.loss.backward()
    return peak.bytes


def test_the_peak_of_a_step(pool):
    whole, chunked = peak_of_a_step([]), ("chunk_tokens", {"tokens": 16})
    assert peak_of_a_step([chunked]) < 0.15 * whole
    assert max(pool.run(peak_of_a_step, ["ulysses", chunked])) < 0.1 * whole


def with_adapters(passes, mesh=None):
    config = LoraConfig(
        r=2, target_modules=["q_proj", "up_proj", "down_proj", "lm_head"], init_lora_weights=False
    )
    model = get_peft_model(language_model("llama"), config)
    model.activation_checkpointing_enable()
    assert was_chunked(check_training(model, loss_of, passes, mesh=mesh), WORDS)


def test_adapters_and_checkpoints(pool):
    with_adapters([CHUNKED])
    pool.run(with_adapters, ["ulysses", "shard_weights", CHUNKED], world_size=2)


def test_generation():
    model, (ids, _) = language_model("llama").eval(), batch()
    expected = model.generate(ids, max_new_tokens=3, do_sample=False)
    assert torch.equal(
        surgery.apply_passes(model, [CHUNKED]).generate(ids, max_new_tokens=3, do_sample=False), expected
    )


def tiny_loss(model):
    return model(*batch())[0]


def wrapped_by(name):
    torch.manual_seed(0)
    _, expected = trained(copy.deepcopy(model := Tiny()), tiny_loss)
    surgery.apply_passes(model, [CHUNKED])
    if name == "FSDP2":
        for module in *model.blocks, model:
            fully_shard(module)
    with Rows() as rows:
        trained(DistributedDataParallel(model) if name == "DDP" else model, tiny_loss)
    assert rows.most[WORDS] <= WIDTH
    for key, weight in model.named_parameters():
        grad = weight.grad.full_tensor() if name == "FSDP2" else full_tensor(weight.grad)
        assert_same(grad, expected[key], floor=1e-2)


@pytest.mark.parametrize("name", ["DDP", "FSDP2"])
def test_torchs_data_parallelism(pool, name):
    pool.run(wrapped_by, name, world_size=2)


@pytest.mark.parametrize("part", ["model", "block"])
def test_compiled(part):
    _, expected = trained(copy.deepcopy(model := Tiny()), tiny_loss)
    surgery.apply_passes(model, [CHUNKED])
    (model if part == "model" else model.blocks[0]).compile(backend="eager", fullgraph=True)
    for key, grad in trained(model, tiny_loss)[1].items():
        assert_same(grad, expected[key], floor=1e-2)
    assert "compiled" in str(surgery.report(model))


def test_exported():
    model, inputs = Tiny().eval(), batch()
    expected = model(*inputs)[1].detach()
    surgery.apply_passes(model, [CHUNKED])
    with torch.no_grad():
        assert_same(surgery.export(model, inputs)(*inputs)[1], expected)
        assert_same(torch.export.export(model, inputs).module()(*inputs)[1], expected)
