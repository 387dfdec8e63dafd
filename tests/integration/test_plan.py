"""``plan`` on other libraries' models, and its command."""

import json
import sys

import diffusers
import pytest
import torch
import transformers
import vaes
from support.plan import plan_large

from surgery import plan
from surgery.analysis.planning import simulate
from surgery.cli import main


def test_playing_back_repeated_calls_changes_no_figure(monkeypatch):
    model = vaes.diffusers.AutoencoderKLWan(**vaes.WAN, dim_mult=[1, 2], temperal_downsample=[True])
    calls = []
    forward = type(model.decoder).forward
    monkeypatch.setattr(type(model.decoder), "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    arguments = model.eval(), "patch_conv3d", torch.zeros(1, 4, 7, 6, 13), 4
    played = plan(*arguments, method="decode", ranks=[1])
    assert len(calls) <= 10
    monkeypatch.setattr(simulate, "Repeats", lambda *_: None)
    assert plan(*arguments, method="decode", ranks=[1]) == played


def test_a_language_model_may_branch_on_its_mask():
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    ids = torch.ones(1, 400, dtype=torch.long)
    causal, masked = (
        plan(model, "ulysses", {"input_ids": ids, "attention_mask": mask}, 2, ranks=[0]).ranks[0].flops
        for mask in (ids, ids.triu(5))
    )
    assert masked - causal == 4 * 8 * (400 * 399 // 2)


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(arguments):
        try:
            status = main(["plan", "support.plan:large", "-p", "ulysses", *arguments.split()])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_the_command(command):
    status, out, _ = command("-n 8 --memory 80GB --speed 1TFLOPS --bandwidth 8Tbit/s --latency 0us --json")
    assert status == 0 and json.loads(out) == {"ok": True, **plan_large().to_dict()}
    host = "--call-time 1ms --collective-time 2ms --communicator-memory 0"
    _, out, _ = command(f"-n 8 --memory 80GB --speed 1TFLOPS --bandwidth 8Tbit/s --latency 0us --json {host}")
    expected = plan_large(call_time=1e-3, collective_time=2e-3, communicator_memory=0)
    assert json.loads(out) == {"ok": True, **expected.to_dict()}
    status, out, _ = command("-n 2,8 --simulate 0 --memory 1MiB --speed 1e12 --bandwidth 1GB/s")
    assert status == 1 and "Nothing fits in 1.05 MB" in out and "ulysses=2" in out


def tiny_llama():
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2)).eval()


def test_the_command_plans_training(capsys, tmp_path):
    tiny_llama().save_pretrained(tmp_path)

    def counted(*flags):
        job = [str(tmp_path), "-p", "ulysses", "-n", "1", "-i", "2x256:int64", "labels=2x256:int64", "--json"]
        assert main(["plan", *job, *flags]) == 0
        return json.loads(capsys.readouterr().out)["alone"]["counted"][0]

    plain, lean = counted("--train"), counted("--train", "sgd", "--checkpointing", "--autocast", "bfloat16")
    assert plain["optimizer_bytes"] > 2 * plain["gradient_bytes"] > 0 == lean["optimizer_bytes"]
    assert (
        lean["flops"] > plain["flops"]
        and lean["saved_activation_bytes"] < plain["saved_activation_bytes"] / 2
    )


def test_the_experts_of_a_mixture_count_as_much_as_a_dense_model_of_their_active_width():
    sizes = {"vocab_size": 48, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    mixture = transformers.MixtralConfig(**sizes, intermediate_size=16, num_key_value_heads=2)
    dense = transformers.LlamaConfig(**sizes, intermediate_size=2 * 16)
    models = transformers.MixtralForCausalLM(mixture), transformers.LlamaForCausalLM(dense)
    ids = torch.ones(2, 15, dtype=torch.long)
    routed, plain = (plan(model, "ulysses", ids, 1, train=True).ranks[0].flops for model in models)
    assert routed - plain == 3 * 2 * ids.numel() * 16 * mixture.num_local_experts  # the router


def test_only_loras_own_weights_have_gradients_and_state():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(r=2))
    ids = torch.ones(2, 16, dtype=torch.long)
    (cost,) = plan(model, "ulysses", {"input_ids": ids, "labels": ids}, 2, ranks=[0], train="Adamax").ranks
    trained = [weight.nbytes for weight in model.parameters() if weight.requires_grad]
    assert (cost.gradient_bytes, cost.optimizer_bytes) == (sum(trained), 2 * sum(trained) + 4 * len(trained))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give --world-size"),
        ("-n 1000000", "1 to 4096 ranks"),
        ("-n 1,000", "expected whole numbers"),
        ("-n 8 --memory 80GB", "also needs --speed and --bandwidth"),
        ("-n 8 --bandwidth 400Gbps", "bits or bytes"),
        ("-n 8 --memory 80 --speed 1T --bandwidth 1G", "memory is in bytes"),
        ("-n 8 --checkpointing", "give --train too"),
        ("-n 8 --train --checkpointing", "needs a model that has"),
        ("-n 8 --train adamv", "Did you mean"),
        ("-n 8 --autocast float64", "takes bfloat16 or float16"),
        ("-n 8 -i 1x8x7", "can't simulate one device: in 0.qkv"),
    ],
)
def test_the_command_refuses(command, arguments, message):
    status, _, err = command(arguments)
    assert status == 2 and message in err


def test_cached_frames_are_played_back_on_a_grid():
    """Each local shard of the cache is a lazy sharded tensor itself."""
    with torch.device("meta"):
        vae, latents = diffusers.AutoencoderKLWan(base_dim=8, num_res_blocks=1), torch.empty(1, 16, 6, 8, 8)
    result = plan(vae.eval(), "vae_fast", latents, method="decode", mesh={"height": 2, "width": 2}, ranks=[0])
    assert result.ranks[0].flops < 0.3 * result.alone.ranks[0].flops
