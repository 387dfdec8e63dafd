"""``surgery.parallelize`` on a stock diffusers pipeline and a transformers model, and the example server."""

import copy
import http.client
import io
import json
import os
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy
import psutil
import pytest
import torch
from support.serving import have_ended
from torch.testing import assert_close

import surgery

EXAMPLE = Path(__file__).parents[2] / "examples/serve.py"
SIZES = {"height": 32, "width": 48, "num_inference_steps": 4}
example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


@pytest.fixture(scope="module")
def pair():
    from transformers import LlamaConfig, LlamaForCausalLM

    pipe = example.small_pipeline()
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    alone = SimpleNamespace(pipe=pipe, llm=LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes)).eval())
    passes = {"pipe.transformer": ["ulysses"], "pipe.vae": ["patch_conv3d"], "llm": ["tensor_parallel"]}

    def meshes():
        ranks = torch.distributed.get_world_size()
        return {"pipe.transformer": {"ulysses": ranks}, "llm": {"tensor": ranks}}

    with surgery.parallelize(alone, ["cpu", "cpu"], passes, mesh=meshes, timeout=60) as fast:
        yield fast, alone


def assert_same_video(pair, **options):
    ours, expected = (example.generate(each.pipe, 1, **SIZES, **options) for each in pair)
    assert_close(ours, expected, atol=1e-4, rtol=0)
    return expected


def test_a_pipelines_callbacks_and_progress_bar(pair, capsys):
    from diffusers.callbacks import MultiPipelineCallbacks, PipelineCallback

    class Stopping(PipelineCallback):
        tensor_inputs = ("latents", "prompt_embeds")

        def callback_fn(self, pipe, step, timestep, tensors):
            seen.append((step, pipe.num_timesteps, sorted(tensors)))
            pipe._interrupt = step == 1
            return tensors | {"latents": tensors["latents"] / 2}

    for callback in Stopping(), MultiPipelineCallbacks([Stopping()]):
        seen = []
        assert_same_video(pair, callback_on_step_end=callback)
        assert seen == [(step, 4, ["latents", "prompt_embeds"]) for step in (0, 1)] * 2
    capsys.readouterr()
    example.generate(pair[0].pipe, 1, **SIZES)
    assert capsys.readouterr().err.count("| 0/4") == 1


def test_a_pipeline_is_changed_between_requests_and_saved(pair, tmp_path):
    from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline
    from peft import LoraConfig, get_peft_model_state_dict

    fast, alone = pair
    trained = copy.deepcopy(alone.pipe.transformer)
    trained.add_adapter(
        LoraConfig(r=2, lora_alpha=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    )
    WanPipeline.save_lora_weights(tmp_path / "lora", get_peft_model_state_dict(trained))
    before = assert_same_video(pair)
    for each in pair:
        each.pipe.load_lora_weights(tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors")
    assert abs(assert_same_video(pair) - before).max() > 1e-3
    for each in pair:
        each.pipe.unload_lora_weights()
        each.pipe.vae.enable_tiling(32, 32, 24, 24)
        each.pipe.scheduler = FlowMatchEulerDiscreteScheduler.from_config(each.pipe.scheduler.config, shift=2)
    expected = assert_same_video(pair)
    assert fast.pipe.transformer.config.num_layers == 2 and fast.pipe.to("cpu").device == torch.device("cpu")

    fast.pipe.save_pretrained(tmp_path / "saved")
    loaded = WanPipeline.from_pretrained(tmp_path / "saved", tokenizer=None, text_encoder=None)
    loaded.vae.enable_tiling(32, 32, 24, 24)
    assert_close(example.generate(loaded, 1, **SIZES), expected, atol=1e-4, rtol=0)


def test_a_failed_request_leaves_nothing_in_a_step_cache(pair):
    from diffusers import FirstBlockCacheConfig

    for each in pair:
        each.pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=10.0))
    with pytest.raises(ZeroDivisionError):
        example.generate(pair[0].pipe, 2, **SIZES, callback_on_step_end=lambda *_: 1 / 0)
    assert_same_video(pair)
    for each in pair:
        each.pipe.transformer.disable_cache()


def test_generate_samples_streams_and_fills_the_callers_cache(pair):
    from transformers import DynamicCache, TextIteratorStreamer

    class Tokenizer:
        def decode(self, tokens, **_):
            return "".join(f"{token} " for token in tokens)

    def story(llm):
        streamer, cache = TextIteratorStreamer(Tokenizer(), timeout=60), DynamicCache()
        llm.generation_config.max_new_tokens = 5
        torch.manual_seed(3)
        with ThreadPoolExecutor(1) as thread:
            options = {"do_sample": True, "streamer": streamer, "past_key_values": cache}
            tokens = thread.submit(llm.generate, torch.tensor([[3, 4, 5]]), **options)
            text = "".join(streamer)
        with torch.no_grad():
            return text, tokens.result(), llm(tokens.result()[:, -1:], past_key_values=cache).logits

    (text, *ours), (expected_text, *expected) = (story(each.llm) for each in pair)
    assert text == expected_text and len(text.split()) == 8
    assert_close(ours, expected)


def test_the_example_server():
    def post(path, body):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("POST", path, json.dumps(body))
            return (response := connection.getresponse()).status, response.read()

    def listening_to_interrupts():  # a background job starts with them ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [sys.executable, EXAMPLE, "--devices=2", "--port=0"]
    options = {"env": {**os.environ, "CUDA_VISIBLE_DEVICES": ""}, "preexec_fn": listening_to_interrupts}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            expected = example.generate(example.small_pipeline(), 1, **SIZES)
            address, _, port = server.stdout.readline().rpartition(":")
            assert address.endswith("//127.0.0.1")
            port, ranks = int(port), [child.pid for child in psutil.Process(server.pid).children()]
            status, text = post("/generate", {"height": 7})
            assert status == 400 and b"divisible" in text
            assert post("/generate", {"colour": 1})[0] == 400 and post("/cancel", {}) == (200, b"false")
            status, video = post("/generate", {"seed": 1, **SIZES})
            assert status == 200
            assert_close(numpy.load(io.BytesIO(video)), expected, atol=1e-4, rtol=0)
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
        finally:
            server.kill()
    assert len(ranks) == 2 and have_ended(ranks)
