"""What ``plan`` counts, advises, shows and refuses. ``test_plan_on_ranks`` checks it against real ranks."""

import copy
import json
import sys
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import transformers
import vaes
from plan_models import Block, Transformer, VideoDecoder
from torch import nn

import surgery
from surgery import Hardware, plan
from surgery.analysis.planning import simulate
from surgery.cli import main

FAST_LINKS = {"memory": 80e9, "speed": 1e12, "bandwidth": 1e12, "latency": 0}


def large():
    with torch.device("meta"):
        return Transformer(dim=1024, heads=8, depth=1), torch.empty(1, 16384, 1024)


def plan_large(passes="ulysses", world_size=8, **hardware):
    model, x = large()
    return plan(model, passes, x, world_size, hardware=Hardware(**FAST_LINKS | hardware))


class Then(nn.Module):
    """A convolution, then a function of its result and of the other arguments."""

    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(2, 2, 3, padding=1), function

    def forward(self, x, *others):
        return self.function(self.conv(x), *others)


IMAGE = torch.zeros(1, 2, 8, 16)


def test_the_figures_of_a_model_too_large_to_build():
    dim, tokens, ranks = 2**16, 2**20, 64
    with torch.device("meta"):
        model, x = Transformer(dim, heads=128, depth=3).bfloat16(), torch.empty(1, tokens, dim).bfloat16()
        forecast = plan(model, "ulysses", x, ranks, ranks=[-1])
    (last,), (alone,) = forecast.ranks, forecast.alone.ranks
    assert alone.flops == 3 * (22 * tokens * dim**2 + 4 * tokens**2 * dim) == ranks * last.flops
    assert last.rank == 63 and last.weight_bytes == 2 * sum(p.numel() for p in model.parameters())
    piece, handshake = x.nbytes // ranks, 16
    assert last.bytes_sent == (ranks - 1) * (3 * 4 * piece // ranks + piece + handshake)
    assert last.messages_sent == (ranks - 1) * (3 * 2 + 2)
    assert forecast.advice is forecast.best is None and "Modelled" not in repr(forecast)


def test_a_causal_ring_and_one_device_count_the_same_scores():
    forecast = plan(Block(8, 1, causal=True), "ring", torch.zeros(1, 12, 8), 3)
    assert sum(rank.flops for rank in forecast.ranks) == forecast.alone.most("flops")
    assert forecast.alone.most("flops") == 22 * 12 * 8**2 + 4 * 8 * (12 * 13 // 2)


def test_torchs_fused_layers_are_counted():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    forecast = plan(layer, "ulysses", torch.zeros(1, 10, 16), 1)
    assert forecast.ranks[0].flops == 2 * 10 * 16 * (4 * 16 + 2 * 32) + 4 * 10**2 * 16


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


def test_blocks_that_differ_are_not_taken_for_repeats():
    model, x = Transformer(dim=8, heads=2, depth=5), torch.zeros(1, 16, 8)
    each = plan(model[0], "ulysses", x, 1).ranks[0].flops
    assert plan(model, [("ulysses", {"exclude": "4"})], x, 2, ranks=[0]).ranks[0].flops == 3 * each


def test_the_model_the_inputs_and_the_noise_are_untouched():
    model, x = (
        Then(lambda x, counter: copy.deepcopy(x) + torch.rand(1) * counter.add_(1)),
        torch.randn(1, 2, 8, 16),
    )
    model.conv = nn.Sequential(model.conv, nn.BatchNorm2d(2))
    counter, noise = torch.zeros(()), torch.get_rng_state()
    before = repr(model), {name: value.clone() for name, value in model.state_dict().items()}
    plan(model, "patch_conv3d", (x, counter), 2)
    assert repr(model) == before[0] and not surgery.report(model).passes
    torch.testing.assert_close(dict(model.state_dict()), before[1], rtol=0, atol=0)
    assert counter == 0 and torch.get_rng_state().equal(noise) and not dist.is_initialized()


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


def test_paths_into_an_object_and_autocast():
    pipe, x = {"net": Transformer(depth=1)}, torch.zeros(1, 64, 48)
    options = {"method": "net", "ranks": [0]}
    full = plan(pipe, {"net": "ulysses"}, x, 2, **options).ranks[0]
    with torch.autocast("cpu", torch.bfloat16):
        half = plan(pipe, {"net": "ulysses"}, x, 2, **options).ranks[0]
    assert half.flops == full.flops and full.bytes_sent - half.bytes_sent == x.nbytes // 2


@dataclass(frozen=True)
class Relay(surgery.Pass):
    """Keeps a share of the weights, and passes its result to the next rank."""

    axes = ("relay",)

    def plan(self, plan):
        group, conv = plan.mesh.group("relay"), plan.model.conv
        if group.size == 3:
            raise ValueError("a relay can't have three")

        def relay(method, x):
            if group.size > 1:
                dist.isend(x, group.ranks[(group.rank + 1) % group.size], group=group.handle).wait()
                dist.recv(x, group.ranks[group.rank - 1], group=group.handle)
            return x.tolist() if group.size == 2 else x

        share = nn.Parameter(conv.weight.flatten()[:: group.size].clone())
        plan.configure("conv", lambda: setattr(conv, "weight", share))
        plan.wrap("forward", relay)


def test_a_pass_with_an_axis_and_messages_of_its_own():
    forecast = plan(Then(None), Relay(), IMAGE, [2, 3, 4], hardware=Hardware(**FAST_LINKS))
    assert [candidate.mesh for candidate in forecast.candidates] == [{"relay": 4}]
    assert {(r.weight_bytes, r.bytes_sent, r.bytes_received) for r in forecast.ranks} == {(44, 1024, 1024)}
    assert "the values that another rank sends" in forecast.refused["relay=2"]
    assert forecast.refused["relay=3"] == "a relay can't have three"
    assert "can't have three" in repr(forecast)


def test_every_mesh_is_ranked():
    forecast = plan_large(["ulysses", "ring"], bandwidth=1e10)
    assert [c.mesh["ring"] for c in forecast.candidates] == [1, 2, 4, 8]
    best = forecast.best
    assert best is forecast.candidates[0] and forecast.advice.startswith("Use ring=1 x ulysses=8")
    assert [rank.rank for rank in forecast.ranks] == [0, 1, 7] and not forecast.warnings
    assert best.estimate.seconds == pytest.approx(best.most("flops") / 1e12 + best.most("bytes_sent") / 1e10)


def test_slow_links_mean_not_to_split_unless_memory_forces_it():
    forecast = plan_large(bandwidth=1e7)
    assert forecast.best is forecast.alone and forecast.advice.startswith("Do not split")
    assert "Communication dominates on ulysses=8" in forecast.warnings[0]
    assert "More devices are slower" in forecast.warnings[1]
    forecast = plan_large(bandwidth=1e7, memory=forecast.alone.most("peak_bytes") - 1)
    assert forecast.best.world_size == 8 and "does not fit" in forecast.advice
    forecast = plan_large(memory=1e6)
    assert forecast.best is None and forecast.advice.startswith("Nothing fits in 1 MB")


def test_users_text_stays_text():
    model = nn.Sequential()
    model.add_module("<script>", Then(lambda x: x.cumsum(-1)))
    forecast = plan(model, "patch_conv3d", IMAGE, 2, hardware=Hardware(**FAST_LINKS))
    assert "<script>  aten.cumsum.default" in repr(forecast)
    page = forecast._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page
    for shown in repr(forecast), page:
        assert shown.count("Counted:") == 3 and shown.count("Modelled, not measured") == 1


def test_the_curves_show_the_figures():
    forecast = plan_large(world_size=[2, 8], memory=5e8)
    leaders = forecast.by_world_size
    memory, scaling = (
        {line.get_label(): line.get_xydata().tolist() for line in draw(forecast).axes[0].lines}
        for draw in (surgery.plot.memory, surgery.plot.scaling)
    )
    assert memory["activations (counted)"] == [
        [c.world_size, c.most("peak_activation_bytes")] for c in leaders
    ]
    assert scaling["total"] == [[c.world_size, c.estimate.seconds] for c in leaders]
    assert [size for size, _ in scaling["does not fit"]] == [
        c.world_size for c in leaders if not c.estimate.fits
    ]
    assert [size for size, _ in scaling["communication"]] == [2, 8]


OUTSIDE = torch.zeros(1)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * x.max().item(), "needs the values"),
        (lambda x: x[x > 0], "needs the values"),
        (lambda x: x.tolist(), "tolist needs the values"),
        (lambda x: torch.zeros(1).add_(x.sum()).numpy(), "numpy needs the values"),
        (lambda x: OUTSIDE.add_(1), "writes to a tensor that is kept outside"),
        (lambda x: x @ x, "Expected size|reduction dim"),
    ],
)
def test_what_cannot_be_simulated_names_the_module(function, cause):
    with pytest.raises(RuntimeError, match=f"can't simulate one device: in 0, .*({cause})"):
        plan(nn.Sequential(Then(function)), "patch_conv3d", IMAGE, 2)
    assert OUTSIDE == 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"world_size": 10**6}, ValueError, "1 to 4096 ranks, not 1000000"),
        ({"world_size": range(10**12)}, ValueError, "1 to 4096 ranks, not 0"),
        ({"world_size": "8"}, TypeError, "whole number"),
        ({"world_size": []}, ValueError, "world_size is empty"),
        ({"world_size": range(1, 400)}, ValueError, "over 128 meshes"),
        ({}, TypeError, "needs world_size"),
        ({"mesh": {"width": 2**40}}, ValueError, "1 to 4096 ranks"),
        ({"mesh": {"width": 4}, "world_size": 8}, ValueError, "mesh has 4 ranks, but world_size is 8"),
        ({"mesh": {"widht": 2}}, ValueError, "Did you mean 'width'"),
        ({"world_size": 2, "ranks": [2]}, ValueError, "ranks in a world of 2"),
        ({"world_size": 2, "method": "froward"}, ValueError, "Did you mean 'forward'"),
        ({"world_size": 2, "hardware": FAST_LINKS}, TypeError, "surgery.Hardware"),
        ({"world_size": 2, "passes": "ulysses"}, ValueError, "matched nothing"),
        ({"world_size": 2, "inputs": torch.empty(2**29, 2**29, device="meta")}, ValueError, "too large"),
        ({"world_size": 2, "model": nn.LazyConv2d(2, 3)}, ValueError, "lazy"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        plan(**{"model": Then(torch.relu), "passes": "patch_conv3d", "inputs": IMAGE} | options)


def test_a_rewritten_model_is_refused():
    with pytest.raises(ValueError, match="already rewritten by patch_conv3d"):
        plan(surgery.apply_passes(VideoDecoder(), "patch_conv3d"), "chunk", IMAGE, 2)


@pytest.mark.parametrize(
    "change", [{"memory": 80}, {"speed": float("nan")}, {"bandwidth": -1}, {"latency": 5}]
)
def test_hardware_in_the_wrong_units(change):
    with pytest.raises(ValueError, match=f"{next(iter(change))} is in"):
        Hardware(**FAST_LINKS | change)


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(arguments):
        try:
            status = main(["plan", "test_plan:large", "-p", "ulysses", *arguments.split()])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_the_command(command):
    status, out, _ = command("-n 8 --memory 80GB --speed 1TFLOPS --bandwidth 8Tbit/s --latency 0us --json")
    assert status == 0 and json.loads(out) == {"ok": True, **plan_large().to_dict()}
    status, out, _ = command("-n 2,8 --simulate 0 --memory 1MiB --speed 1e12 --bandwidth 1GB/s")
    assert status == 1 and "Nothing fits in 1.05 MB" in out and "ulysses=2" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give --world-size"),
        ("-n 1000000", "1 to 4096 ranks"),
        ("-n 1,000", "expected whole numbers"),
        ("-n 8 --memory 80GB", "also needs --speed and --bandwidth"),
        ("-n 8 --bandwidth 400Gbps", "bits or bytes"),
        ("-n 8 --memory 80 --speed 1T --bandwidth 1G", "memory is in bytes"),
        ("-n 8 -i 1x8x7", "can't simulate one device: in 0.qkv"),
    ],
)
def test_the_command_refuses(command, arguments, message):
    status, _, err = command(arguments)
    assert status == 2 and message in err
