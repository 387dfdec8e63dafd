"""The folders that ``save_pretrained`` writes and ``from_pretrained`` reads."""

import copy
import json

import diffusers
import pytest
import torch
import transformers
from helpers import assert_same
from safetensors.torch import load_file, save_file
from support.checkpoint import IDS, assert_state, bytes_read, load, on_first_rank

from surgery import apply_passes, empty_weights, save_checkpoint, undo

SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def mixtral(**options):
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**SIZES, num_local_experts=12, **options)
    )


def stored(folder):
    return {key: x for file in folder.glob("*.safetensors") for key, x in load_file(file).items()}


def from_pretrained(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["pipeline_parallel", "tensor_parallel", "shard_weights"])
def test_packed_experts_are_read_in_shards_and_saved_as_the_library_does(name, tmp_path):
    reference, theirs, ours = mixtral(tie_word_embeddings=True).eval(), tmp_path / "theirs", tmp_path / "ours"
    if torch.distributed.get_rank() == 0:
        copy.deepcopy(reference).save_pretrained(theirs, max_shard_size="300KB")
    torch.distributed.barrier()
    with empty_weights():
        model = mixtral(tie_word_embeddings=True).eval()
    with bytes_read() as sizes:
        load(apply_passes(model, [name]), theirs)
    held = sum((x.to_local() if hasattr(x, "to_local") else x).nbytes for x in model.parameters())
    assert sum(sizes) == held < 0.55 * sum(x.nbytes for x in reference.parameters())
    with torch.no_grad():
        assert_same(model(IDS).logits, reference(IDS).logits)

    save_checkpoint(model, ours, max_shard_size="300KB")
    assert_state(stored(ours), stored(theirs))
    for file in "config.json", "generation_config.json":
        assert json.loads((ours / file).read_text()) == json.loads((theirs / file).read_text())
    assert_state(from_pretrained(type(reference), ours).state_dict(), reference.state_dict())


def test_either_spelling_of_the_keys_loads_and_a_missing_expert_does_not(tmp_path):
    reference, path = mixtral().bfloat16(), tmp_path / "model.safetensors"
    save_checkpoint(reference, tmp_path, max_shard_size="1GB")
    assert from_pretrained(type(reference), tmp_path).dtype is torch.bfloat16
    state = load_file(path)
    save_file({f"old.{key}": x for key, x in state.items()}, path)
    assert_state(
        load(mixtral().bfloat16(), path, key_mapping={r"^old\.": ""}).state_dict(), reference.state_dict()
    )
    for gone, message in [("w1", r"experts\.0\.w1.* can't be converted"), ("w2", r"down_proj is \(11, ")]:
        save_file({key: x for key, x in state.items() if f"experts.3.{gone}" not in key}, path)
        with pytest.raises(ValueError, match=message):
            load(mixtral(), path)
    save_checkpoint(reference, path)
    assert load_file(path).keys() == reference.state_dict().keys()
    assert_state(load(mixtral().bfloat16(), tmp_path).state_dict(), reference.state_dict())


def test_a_base_model_loads_into_one_with_a_tied_head(tmp_path):
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    reference = transformers.GPT2LMHeadModel(config)
    state = reference.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1)}  # as older versions saved
    save_file(state, tmp_path / "model.safetensors")
    assert_state(load(type(reference)(config), tmp_path).state_dict(), reference.state_dict())


def test_adapters_are_not_saved_under_keys_that_the_library_would_skip(tmp_path):
    import peft

    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), mixtral())
    with pytest.raises(ValueError, match="has adapters"):
        save_checkpoint(model, tmp_path, max_shard_size="1GB")


@pytest.mark.ranks(2)
def test_a_diffusers_model(tmp_path):
    reference = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=2)
    model = apply_passes(copy.deepcopy(reference), ["shard_weights"])
    for size in "1GB", "20KB":
        torch.distributed.barrier()
        save_checkpoint(model, tmp_path, max_shard_size=size)
        assert_state(from_pretrained(type(reference), tmp_path).state_dict(), reference.state_dict())
    assert (tmp_path / "diffusion_pytorch_model.safetensors.index.json").exists()

    old = {key.replace("to_q", "query"): x for key, x in reference.state_dict().items()}
    on_first_rank(save_file, old, path := tmp_path / "old.safetensors")
    other = apply_passes(type(reference).from_config(reference.config), ["shard_weights"])
    assert_state(undo(load(other, path)).state_dict(), reference.state_dict())
