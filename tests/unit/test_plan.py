"""What ``plan`` counts, advises, shows and refuses. ``test_plan_on_ranks`` checks it against real ranks."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from plan_models import Block, Transformer, VideoDecoder
from support.plan import FAST_LINKS, plan_large
from torch import nn
from torch.overrides import TorchFunctionMode

import surgery
from surgery import Hardware, plan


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
    piece = x.nbytes // ranks
    assert last.bytes_sent == (ranks - 1) * (3 * 4 * piece // ranks + piece)
    assert last.messages_sent == (ranks - 1) * (3 * 2 + 1)
    assert forecast.advice is forecast.best is None and "Modelled" not in repr(forecast)


def test_a_causal_ring_and_one_device_count_the_same_scores():
    forecast = plan(Block(8, 1, causal=True), "ring", torch.zeros(1, 12, 8), 3)
    assert sum(rank.flops for rank in forecast.ranks) == forecast.alone.most("flops")
    assert forecast.alone.most("flops") == 22 * 12 * 8**2 + 4 * 8 * (12 * 13 // 2)


def test_torchs_fused_layers_are_counted():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    forecast = plan(layer, "ulysses", torch.zeros(1, 10, 16), 1)
    assert forecast.ranks[0].flops == 2 * 10 * 16 * (4 * 16 + 2 * 32) + 4 * 10**2 * 16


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


class Calls(TorchFunctionMode):
    """Those of an untouched model that give a tensor, or several."""

    total = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.total += isinstance(result[0] if type(result) is tuple else result, torch.Tensor)
        return result


@pytest.mark.parametrize("passes", ["ulysses", "ring", "tensor_parallel", "patch_conv3d", "vae_fast"])
def test_every_host_makes_the_torch_calls_of_the_untouched_model(passes):
    """Most blocks and frames are played back."""
    model, method, x = Transformer(depth=5), "forward", torch.zeros(1, 12, 48)
    if passes in ("patch_conv3d", "vae_fast"):
        model, method, x = VideoDecoder(), "decode", torch.zeros(1, 4, 6, 4, 8)
    with Calls() as calls:
        getattr(model, method)(x)
    forecast = plan(model, passes, x, 2, method=method)
    assert {rank.torch_calls for rank in (*forecast.alone.ranks, *forecast.ranks)} == {calls.total}
    assert all(calls.total / 2 < rank.sharded_calls <= calls.total for rank in forecast.ranks)
    assert forecast.alone.most("collectives") == 0 < forecast.ranks[0].collectives


def test_tiles_share_out_the_hosts_work_and_the_dry_run_does_not_count():
    """Only the first rank that is simulated makes one."""
    job = VideoDecoder(tile=2), "vae_tile", torch.zeros(1, 4, 3, 4, 8), 2
    both, second = (plan(*job, method="decode", ranks=ranks) for ranks in ([0, 1], [1]))
    assert both.ranks[1].torch_calls == second.ranks[0].torch_calls < 0.6 * both.alone.most("torch_calls")


def test_a_slow_host_sets_the_time_and_is_warned_of():
    fast, slow = plan_large(), plan_large(call_time=1.0e-2, collective_time=1e-3)
    estimate, (rank, *_) = slow.featured.estimate, slow.ranks
    host = (rank.torch_calls + rank.sharded_calls) * 1e-2 + rank.collectives * 1e-3
    assert estimate.seconds == pytest.approx(host) and host > estimate.device_seconds
    assert fast.featured.estimate.seconds == estimate.device_seconds and not fast.warnings
    assert slow.warnings[0].startswith("The host is the limit on ulysses=8")
    assert slow.warnings[0] in repr(slow) and slow.warnings[0] in slow._repr_html_()
    assert slow.to_dict()["candidates"][0]["modelled"]["host_seconds"] == estimate.seconds


def test_communicators_take_memory():
    model, x = Transformer(depth=1), torch.zeros(2, 12, 48)
    hardware = Hardware(**FAST_LINKS | {"memory": 500e6})
    meshes = [{"data": 1, "ulysses": 4}, {"data": 2, "ulysses": 2}]
    forecast = plan(model, ["data_parallel", "ulysses"], x, mesh=meshes, hardware=hardware, ranks=[0])
    for count, candidate in enumerate((forecast.alone, *forecast.candidates)):
        assert candidate.most("communicators") == count and candidate.estimate.fits == (count < 2)
        assert 0 < candidate.most("peak_bytes") - count * 400e6 < 1e6


def test_users_text_stays_text():
    model = nn.Sequential()
    model.add_module("<script>", Then(lambda x: x.cumsum(-1)))
    forecast = plan(model, "patch_conv3d", IMAGE, 2, hardware=Hardware(**FAST_LINKS))
    assert "<script>  aten.cumsum.default" in repr(forecast)
    page = forecast._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page
    for shown in repr(forecast), page:
        assert shown.count("Counted:") == 4 and shown.count("Modelled, not measured") == 1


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
    "change",
    [
        {"memory": 80},
        {"speed": float("nan")},
        {"bandwidth": -1},
        {"latency": 5},
        {"call_time": 15},
        {"collective_time": -1},
        {"communicator_memory": 400},
    ],
)
def test_hardware_in_the_wrong_units(change):
    with pytest.raises(ValueError, match=f"{next(iter(change))} is in"):
        Hardware(**FAST_LINKS | change)


def test_an_all_to_all_holds_two_copies_at_most():
    class Attention(nn.Module):
        def forward(self, x):
            query, key, value = (x.mul(n).unflatten(-1, (8, -1)).transpose(1, 2) for n in (1, 2, 3))
            return nn.functional.scaled_dot_product_attention(query, key, value).sum()

    x = torch.empty(1, 8192, 512, device="meta")
    (rank,) = plan(Attention(), ["ulysses"], x, world_size=8, ranks=[1]).ranks
    shards = (rank.peak_activation_bytes - x.nbytes) / (x.nbytes / 8)
    assert 9 <= shards < 11  # q, k and v; the inbox; and the outbox or the results
