"""How ``fast_conv`` chooses, and what it keeps."""

import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, assert_same, counted, inferred
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import surgery
from surgery.local.algorithms import Algorithm
from surgery.local.winograd import Winograd


def large(**options):
    """A convolution that is worth measuring, its input, and its result."""
    model, x = nn.Conv3d(32, 32, 3, padding=1), torch.randn(1, 32, 4, 32, 32)
    expected = inferred(model, x)
    return surgery.apply_passes(model, [("fast_conv", options)]), x, expected


def choices(model):
    return list(surgery.report(model).passes[0].choices.values())


def measuring(**timings):
    return patch("surgery.local.autotune.time_algorithms", return_value=timings)


def test_it_measures_every_algorithm_and_saves_the_timings(tmp_path):
    model, x, expected = large(timings=tmp_path / "new folder" / "timings.json")
    assert_same(inferred(model, x), expected)
    (timings,) = json.loads((tmp_path / "new folder" / "timings.json").read_text())["timings"].values()
    assert timings.keys() >= {"torch", "conv2d", "winograd", "winograd3d"}
    assert choices(model)[0].partition(",")[0] == min(timings, key=timings.get)


def test_the_fastest_runs_and_is_measured_once(tmp_path):
    direct = counted(large(algorithm="torch")[0], torch.randn(1, 32, 4, 32, 32))[1]
    (tmp_path / "timings.json").touch()
    with measuring(torch=3.0, winograd3d=1.0) as measure:
        for _ in range(2):  # the second model loads the file
            model, x, _ = large(timings=str(tmp_path / "timings.json"))
            inferred(model, x[..., :30])
            assert counted(model, x)[1] < 0.5 * direct
            assert "winograd3d, 3.0x torch's speed" in str(surgery.report(model))
    assert measure.call_count == 1


def test_what_is_not_measured():
    with measuring(winograd=1.0) as measure:
        model, x, expected = large()
        inferred(model, x[..., :4, :4])
        model(x).sum().backward()
        assert not choices(model)
        torch.use_deterministic_algorithms(True)
        try:
            assert_same(inferred(model, x), expected)
        finally:
            torch.use_deterministic_algorithms(False)
    assert not measure.called and choices(model) == ["torch, not measured: deterministic mode"]


def test_measuring_stops_when_its_time_is_up():
    model, x, expected = large(max_seconds=0)
    with patch.object(Winograd, "prepare", side_effect=AssertionError):
        assert_same(inferred(model, x), expected)
    assert (
        choices(model) == ["torch, not measured: max_seconds ran out"]
        and not surgery.report(model).passes[0].kept
    )


def test_a_device_without_conv3d_gets_another_algorithm():
    model, x, expected = large()
    with (
        patch.object(Algorithm, "_plan_block", side_effect=NotImplementedError),
        pytest.warns(match="leaves out"),
    ):
        assert_same(inferred(model, x), expected)
    assert choices(model)[0] in ("conv2d", "winograd", "winograd3d")


@pytest.mark.parametrize("algorithm", ["winograd", "winograd3d"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_error_suits_the_dtype(algorithm, dtype):
    model, x = nn.Conv3d(16, 8, 3).to(dtype), torch.randn(1, 16, 6, 10, 10).to(dtype)
    exact = inferred(copy.deepcopy(model).cpu().double(), x.cpu().double())
    actual = inferred(surgery.apply_passes(model, [("fast_conv", {"algorithm": algorithm})]), x)
    assert actual.dtype == dtype and choices(model) == [algorithm]
    assert_same(actual.cpu().double(), exact, max(torch.finfo(dtype).eps, 2e-5))


def test_winograd_needs_exact_products():
    model, x, _ = large(algorithm="winograd")
    inferred(model, x)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert inferred(model, x).dtype == torch.bfloat16
    assert choices(model) == ["winograd", "torch, since winograd does not suit it"]
    if x.is_cpu:
        with patch.object(type(torch.backends.mkldnn.matmul), "fp32_precision", "bf16", create=True):
            inferred(model, x)
        assert choices(model)[2].startswith("torch")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weight_is_transformed_again_only_when_it_changes(mode):
    model, x, _ = large(algorithm="winograd", weight_budget=1 << 30)
    changes = [
        lambda: model.weight.data.mul_(2),
        lambda: model.weight.data.copy_(model.weight.flip(-1)),
        lambda: setattr(model, "weight", nn.Parameter(torch.randn_like(model.weight))),
        model.double if x.is_cpu else model.reset_parameters,
    ]
    with patch.object(Winograd, "prepare", autospec=True, side_effect=Winograd.prepare) as prepare:
        for count, change in enumerate(changes, 1):
            change()
            for _ in range(2):
                with mode():
                    x = x.to(model.weight.dtype)
                    assert_same(model(x), F.conv3d(x, model.weight, model.bias, padding=1))
            assert prepare.call_count == count


@pytest.mark.parametrize("budget", [0, 40_000, 1 << 20])
def test_kept_weights_stay_within_their_budget(budget):
    model, x = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1) for _ in range(6))), torch.randn(1, 8, 8, 8)
    expected = inferred(model, x)
    surgery.apply_passes(model, [("fast_conv", {"algorithm": "winograd", "weight_budget": budget})])
    assert_same(inferred(model, x), expected)
    kept, each = sum(surgery.report(model).passes[0].kept.values()), 5 * model[0].weight.nbytes
    assert kept == {0: 0, 40_000: 2 * each, 1 << 20: 6 * each}[budget]
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same(inferred(twin, x), expected)


class LargeResults(TorchDispatchMode):
    """The operators that have allocated a tensor of at least ``size`` elements."""

    def __init__(self, size):
        super().__init__()
        self.size, self.names = size, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, nn.Parameter}:
            return NotImplemented
        out = func(*args, **(kwargs or {}))
        is_new = isinstance(out, torch.Tensor) and not func.is_view and not func._schema.is_mutable
        self.names += [func.overloadpacket.__name__] * (
            is_new and out.numel() >= self.size and not out.is_meta
        )
        return out


@pytest.mark.parametrize("norm", [lambda x: F.normalize(x) * 2.0 + 1, lambda x: F.group_norm(x, 2)])
def test_a_norm_and_its_activation_between_convolutions_make_one_tensor(norm):
    if torch.get_default_device().type != "cpu":
        pytest.skip("only the host sweeps")
    model = Net(lambda x, conv: conv(F.silu(norm(x))), nn.Conv3d(8, 1, 1), channels=8)
    x = torch.randn(1, 8, 4, 16, 16)
    expected = inferred(model, x)
    surgery.apply_passes(model, [("fast_conv", {"algorithm": "channels_last"})])
    with (
        patch("surgery.local.sweep.cached_bytes", return_value=4096),
        patch("surgery.local.normalization.cached_bytes", return_value=4096),
        LargeResults(x.numel()) as results,
    ):
        assert_same(inferred(model, x), expected)
    assert results.names == ["convolution", "empty_permuted"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"[]", "does not hold timings"),
        (b'{"version": 1, "timings": {"a": {"torch": 0}}}', "does not hold timings"),
        (b'{"version": 2, "timings": {}}', "version is 2"),
    ],
)
def test_a_bad_file_is_refused_and_kept(tmp_path, content, cause):
    (path := tmp_path / "timings.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"timings.json.*{cause}"):
        large(timings=path)
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    "options", [{"algorithm": "fft"}, {"max_seconds": -1}, {"max_seconds": torch.nan}, {"weight_budget": -1}]
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        large(**options)


def test_vae_fast_takes_a_part_without_attention():
    model, x = Net(F.silu), torch.randn(1, 4, 2, 3, 5)
    expected = inferred(model, x)
    assert_same(inferred(surgery.apply_passes(model, [("vae_fast", {"include": "conv"})]), x), expected)


def test_vae_fast_beside_one_of_its_members(tmp_path):
    for passes in ["vae_fast", "lazy_masks"], ["lazy_masks", ("vae_fast", {"timings": tmp_path / "t.json"})]:
        model = surgery.Recipe.from_json(surgery.Recipe(passes).to_json()).apply(Net(F.silu))
        assert [each.name for each in surgery.report(model).passes].count("lazy_masks") == 1


def test_plan_measures_nothing(tmp_path):
    model = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3), nn.Conv2d(64, 64, 3))
    passes = [("vae_fast", {"timings": tmp_path / "timings.json"})]
    assert "fast_conv" in str(surgery.plan(model, passes, torch.empty(1, 64, 64, 64), world_size=2))
    assert not list(tmp_path.iterdir())


def test_a_weight_that_was_folded_under_autocast_serves_only_there():
    model, x = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(4, 4, 3)), torch.randn(1, 4, 32, 32)
    expected = inferred(model, x)
    surgery.apply_passes(model, [("vae_fast", {"algorithm": "torch", "weight_budget": 1e6})])
    with torch.autocast(x.device.type, torch.bfloat16):
        inferred(model, x)
    assert_same(inferred(model, x), expected)


def test_a_weight_may_move_to_other_memory():
    model, x = nn.Conv2d(4, 4, 1), torch.randn(1, 4, 5, 5)
    expected = inferred(model, x)
    inferred(surgery.apply_passes(model, [("fast_conv", {"algorithm": "channels_last"})]), x)
    old, model.weight.data = model.weight.data, model.weight.data.clone()
    old.zero_()
    assert_same(inferred(model, x), expected)
    torch.utils.swap_tensors(model.weight, nn.Parameter(model.weight.detach().clone()))
    assert_same(inferred(model, x), expected)


def test_a_selective_checkpoint_around_a_frozen_convolution():
    def gradient():
        scale = torch.ones((), requires_grad=True)
        contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
        checkpoint(
            lambda: (model(x) * scale).sin(), use_reentrant=False, context_fn=contexts
        ).sum().backward()
        return scale.grad

    model, x = nn.Conv2d(4, 4, 3).requires_grad_(False), torch.randn(1, 4, 8, 8)
    expected = gradient()
    surgery.apply_passes(model, [("fast_conv", {"algorithm": "winograd"})])
    assert_same(gradient(), expected)


def test_a_write_to_a_local_shard_does_not_reach_a_waiting_step():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 3)), torch.randn(1, 4, 8, 8)
    expected = 2 * inferred(model, x)
    surgery.apply_passes(
        model, [("vae_fast", {"algorithm": "torch"}), ("place_output", {"on": "distributed"})]
    )
    with torch.no_grad():
        doubled = (out := model(x)) * 2
        out.to_local().zero_()
        assert_same(doubled.full_tensor(), expected)


def test_threads_share_the_kept_weights():
    model, x = nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1) for _ in range(20))), torch.randn(1, 4, 8, 8)
    expected = inferred(model, x)
    surgery.apply_passes(model, [("fast_conv", {"algorithm": "winograd"})])
    with ThreadPoolExecutor(4) as threads:
        for out in threads.map(partial(inferred, model), [x] * 4):
            assert_same(out, expected)


class Attend(nn.Module):
    def forward(self, x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask)


@pytest.mark.parametrize("how", ["in place", "wrapped"])
def test_a_compiled_block_gets_a_dense_mask(how):
    def rest(x, attend):
        positions = torch.arange(1024)
        return attend(x.flatten(2).mT[None].contiguous(), positions[:, None] >= positions)

    model, x = Net(rest, Attend()), torch.randn(1, 4, 1, 32, 32)
    expected = inferred(model, x)
    surgery.apply_passes(model, ["lazy_masks"])
    if how == "in place":
        model.more[0].compile(backend="aot_eager", fullgraph=True)
    else:
        model.more[0] = torch.compile(model.more[0], backend="aot_eager", fullgraph=True)
    assert_same(inferred(model, x), expected)
