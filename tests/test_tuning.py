"""Deferred pieces, and the passes for one device: ``fold_upsample``, ``fold_padding`` and ``chunk``."""

import copy
import io
import random
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, assert_same, check_passes, counted, device_type, inferred, rank
from programs import Comparison, random_layout, seeds, view_step, write_step
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from vaes import MODELS, build, build_tiled

import surgery
from surgery._meta import stride_order
from surgery.local.mosaic import Mosaic
from surgery.local.tuning import Budget, tuned
from surgery.testing import assert_pass_contract

ONE_DEVICE = ["fold_upsample", "fold_padding", "chunk"]


def rearranging_step(rng, n):
    """Source text for a step that can be deferred, on ``n`` spatial dims of ``x``."""
    pads = [rng.choice([0, 1, 1, 2, 3]) for _ in range(2 * rng.randint(1, n))]
    factors = tuple(rng.choice([1.0, 2.0, 2.0, 3.0]) for _ in range(n))
    dim, every = rng.choice([0, *range(2, n + 2)]), pads + [0] * (2 * n - len(pads))
    return rng.choice(
        [
            f"F.pad(x, {pads})",
            f"F.pad(x, {every}, {rng.choice(['reflect', 'circular'])!r})",
            f"F.pad(x, {every}, 'replicate')",
            f"F.interpolate(x, scale_factor={factors}, mode={rng.choice(['nearest', 'nearest-exact'])!r})",
            f"F.interpolate(x, scale_factor={factors})",
            f"torch.cat([x, x], {dim})",
            f"torch.cat([x.narrow({dim}, 0, 1) * 2, x], {dim})",
            "x.float().double()",
        ]
    )


def convolving_step(rng, n):
    def each(*options):
        return tuple(rng.choice(options) for _ in range(n))

    return rng.choice(
        [
            f"F.conv{n}d(x, w, b, 1, {each(0, 1, 2)})",
            f"F.conv{n}d(x, w, b, 1, 'same')",
            f"F.conv{n}d(x, w[:, :2], b, {each(1, 1, 2, 3)}, {each(0, 1, 3)}, {each(1, 1, 2)}, 2)",
            f"F.conv_transpose{n}d(x, w, b, {each(1, 2, 4)}, {each(0, 1, 2)}, dilation={each(1, 2)})",
            f"F.conv_transpose{n}d(x, w, b, stride={each(2, 3)}, output_padding={each(0, 1)})",
        ]
    )


@pytest.mark.ranks(1, 3)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions_of_deferred_pieces(world_size, trial):
    for seed in seeds(120, trial, world_size):
        rng = random.Random(-seed)
        budget = rng.choice([None, None, Budget(rng.choice([20_000, 60_000]), 2**31), Budget(None, 3000)])
        with (
            patch("surgery.local.folding._WEIGHT_COST", 0),
            patch("surgery.sharding.halos._OVERLAP_BELOW", rng.choice([0, 0.9])),
            Comparison(seed, grad=seed % 5 == 0) as both,
        ):
            n = rng.randint(1, 3)
            shape = [rng.choice([1, 2]), 4, *(rng.choice([1, 2, 3, 5, 8]) for _ in range(n))]
            dim = rng.choice([0, *range(2, n + 2), n + 1])
            both.values.append(both.tensor(shape, random_layout(rng, shape, dim, periods=dim == 0)))
            for _ in range(rng.randint(0, 3)):
                both.run(rearranging_step(rng, n), x=both.values[-1])
            x = both.values[-1]
            if not both.grad and rng.random() < 0.3:  # a write to a source, or to the result, through a view
                both.run(view_step(rng, (target := rng.choice(both.values))[0].shape), x=target)
                if both.values[-1][0].ndim and 0 not in both.values[-1][0].stride():
                    both.run(
                        write_step(rng, both.values[-1][0].shape),
                        x=both.values[-1],
                        y=both.tensor(both.values[-1][0].shape),
                    )
            w, b = both.tensor([4, 4, *(rng.randint(1, 4) for _ in range(n))]), both.tensor([4])
            with tuned(fold_repeats=rng.random() < 0.8, fold_ends=rng.random() < 0.8, budget=budget):
                both.run(convolving_step(rng, n), x=x, w=w, b=b)


def test_a_mosaic_pads_as_torch_does():
    x = torch.randn(2, 3, 4, 5)
    for mode in "constant", "replicate", "reflect", "circular":
        mosaic = Mosaic.of(x).pad(3, 4, 1, mode).pad(2, 0, 3, mode)
        assert_same(mosaic.write([0, 2, 3, 1]), F.pad(x, [4, 1, 0, 3], mode), 0)


def late_writes(x):
    """Each deferred result has a source, or a view, that is written to before it is read."""
    padded, doubled = F.pad(x, [1, 1]), F.interpolate(x, scale_factor=2.0)
    view = doubled.unsqueeze(1)
    again = F.pad(view, [0, 1])
    x.mul_(2)
    doubled.add_(1)
    view[..., 0].zero_()
    return torch.cat([tensor.sum(-1).flatten() for tensor in (padded, doubled, view, again, x)])


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_does_not_reach_a_deferred_copy(mode):
    model, x = Net(late_writes), torch.randn(1, 4, 2, 3, 7)
    with mode():
        expected = model(x)
        assert_same(surgery.apply_passes(model, ["vae_fast"])(x), expected)


class Causal(nn.Conv3d):
    def __init__(self, mode):
        super().__init__(4, 4, 3, padding=(0, 1, 1))
        self.mode = mode

    def forward(self, x):
        return super().forward(F.pad(x, [0, 0, 0, 0, 2, 0], self.mode))


@pytest.mark.parametrize(
    ("name", "build_model", "frames", "share"),
    [
        ("fold_padding", lambda: Causal("constant"), 1, 1 / 3),
        ("fold_padding", lambda: Causal("replicate"), 2, 1 / 2),
        (
            "fold_upsample",
            lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv3d(4, 4, 3, padding=1)),
            4,
            8 / 27,
        ),
    ],
)
def test_folding_saves_arithmetic_and_follows_the_weights(name, build_model, frames, share):
    model, x = build_model(), torch.randn(1, 4, frames, 40, 40)
    reference = copy.deepcopy(model)
    surgery.apply_passes(model, [name])
    for _ in range(2):
        (actual, mine), (expected, everything) = counted(model, x), counted(reference, x)
        assert_same(actual, expected)
        assert mine < (share + 0.02) * everything
        for module in model, reference:
            for parameter in module.parameters():
                parameter.data.mul_(-1.5)  # a write that no version counter sees


@pytest.mark.ranks(3)
def test_uneven_pieces_fold_too(world_size):
    model = Net(lambda x, conv: conv(F.interpolate(x, scale_factor=(1, 1, 2.0))), nn.Conv3d(4, 64, (1, 1, 3)))
    x = torch.randn(1, 4, 2, 30, 61)
    _, before = counted(surgery.apply_passes(copy.deepcopy(model), ["patch_conv3d"]), x)
    expected = inferred(model, x)
    actual, after = counted(surgery.apply_passes(model, ["patch_conv3d", "fold_upsample"]), x)
    assert_same(actual, expected)
    assert after < 0.85 * before


class Kernels(TorchDispatchMode):
    """The most elements that each convolution, pad and upsample kernel has read or written."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, nn.Parameter}:
            return NotImplemented
        out = func(*args, **(kwargs or {}))
        if any(word in func.__name__ for word in ("convolution.", "pad", "upsample")):
            self.sizes.append((args[0].numel(), out.numel()))
        return out


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("grad", [False, True])
def test_no_kernel_passes_the_limit_on_elements(grad):
    model = nn.Sequential(
        nn.ConstantPad3d((1, 1, 1, 1, 2, 2), 0.5),
        nn.Conv3d(4, 4, (5, 3, 3)),
        nn.Upsample(scale_factor=2, mode="trilinear"),
        nn.ReplicationPad3d((0, 0, 1, 1, 0, 0)),
        nn.Conv3d(4, 4, (1, 3, 1)),
        nn.MaxPool3d(2),
        nn.Upsample(scale_factor=2),
        nn.ConvTranspose3d(4, 4, (1, 1, 4), (1, 1, 2), (0, 0, 1)),
    )
    x, passes = torch.randn(1, 4, 4, 16, 16), ["patch_conv3d", ("chunk", {"max_elements": 10_000})]
    reference = check_passes(model, passes, x)
    with torch.set_grad_enabled(grad):
        with Kernels() as kernels:
            actual = model(x)
        assert_same(actual, reference(x))
    assert 3000 < max(map(max, kernels.sizes)) <= 10_000


def test_blocks_keep_within_the_budget():
    conv, x = nn.Conv2d(8, 8, 3, padding=1), torch.randn(2, 8, 50, 70)
    expected = conv(x)
    with Kernels() as kernels:
        assert_same(surgery.apply_passes(conv, [("chunk", {"budget": 50_000})])(x), expected)
    assert 25_000 < 4 * max(map(sum, kernels.sizes)) <= 50_000


def test_bad_limits():
    model = nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(1, 1, 1))
    for options, message in ({"budget": 64}, "in bytes"), ({"max_elements": 2**31}, "from 4096 to"):
        with pytest.raises(ValueError, match=message):
            surgery.apply_passes(model, [("chunk", options)])
    surgery.apply_passes(model, [("chunk", {"max_elements": 5000})])
    with pytest.raises(ValueError, match="conflicts with itself"):
        surgery.apply_passes(model, ["chunk"])
    with pytest.raises(RuntimeError, match="one channel has 6400"):
        model(torch.randn(1, 1, 40, 40))


@pytest.mark.parametrize("name", MODELS)
def test_vaes_on_one_device(name):
    model, latent, _ = build(name)
    kwargs, reference = {"num_frames": 3} if name == "svd" else {}, copy.deepcopy(model)
    surgery.apply_passes(model, [*ONE_DEVICE[:2], ("chunk", {"budget": 300_000})], strict=True)
    runs = []
    for module in model, reference:
        torch.manual_seed(1)
        runs.append(counted(module.decode, latent, **kwargs))
    (actual, mine), (expected, everything) = runs
    assert_same(actual, expected)
    assert stride_order(actual[0]) == stride_order(expected[0])
    assert mine <= everything


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["wan", "hunyuan"])
def test_vae_fast(name):
    model, latent, _ = build(name)
    reference = check_passes(model, ["vae_fast"], latent[:, :, :1, :2], method="decode")
    assert_same(inferred(model.decode, latent), inferred(reference.decode, latent))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("passes", [["vae_fast", "vae_tile"], ["vae_tile", *ONE_DEVICE]], ids="+".join)
def test_tiles_are_folded(passes):
    model, latent = build_tiled("wan")
    latent = latent[:, :, :1, :4, :12]
    expected, everything = counted(model.decode, latent)
    actual, mine = counted(surgery.apply_passes(model, passes, strict=True).decode, latent)
    assert_same(actual, expected)
    assert mine < 0.4 * everything


@pytest.mark.parametrize("mode", ["autocast", "bfloat16"])
@pytest.mark.parametrize("name", ["wan", "hunyuan"])
def test_half_precision_is_as_accurate_as_before(name, mode):
    model, latent, _ = build(name)
    latent = latent[:, :, :2, :2, :3]
    exact = inferred(model.decode, latent)
    if mode == "bfloat16":
        model, latent = model.bfloat16(), latent.bfloat16()
    with torch.autocast(device_type(), enabled=mode == "autocast"):
        expected = inferred(model.decode, latent)
        actual = inferred(surgery.apply_passes(model, ONE_DEVICE).decode, latent)
    assert actual.dtype == expected.dtype
    assert (actual - exact).norm() <= 1.5 * (expected - exact).norm()


@pytest.mark.ranks(1, 2)
def test_activation_checkpointing():
    model, latent, _ = build("hunyuan")
    model.enable_gradient_checkpointing()
    check_passes(model, [("vae_fast", {"budget": 100_000})], latent[:, :, :1, :2, :3], method="decode")


class Foreign(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv3d(4, 4, 1)

    def forward(self, x):
        assert x.data_ptr() and self.conv(x).data_ptr()
        return x * 2


@pytest.mark.ranks(1, 2)
def test_an_excluded_module_gets_plain_tensors():
    model = Net(lambda x, foreign: foreign(x), Foreign())
    check_passes(model, [("patch_conv3d", {"exclude": Foreign}), "chunk"], torch.randn(1, 4, 2, 3, 7))


def test_a_model_for_one_device_can_be_pickled_and_undone():
    model, x = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(4, 4, 3)), torch.randn(1, 4, 20, 20)
    expected, everything = counted(model, x)
    torch.save(surgery.apply_passes(model, ONE_DEVICE), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert counted(loaded, x)[1] < 0.5 * everything
    actual, mine = counted(surgery.undo(loaded), x)
    assert_same(actual, expected, 0)
    assert mine == everything


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_model_draws_the_same_noise(reentrant):
    def gradient(model, seed):
        torch.manual_seed(seed)
        leaf = x.clone().requires_grad_()
        checkpoint(model, leaf, use_reentrant=reentrant).square().sum().backward()
        return leaf.grad

    model, x = Net(lambda h: F.dropout(h, 0.5)), torch.randn(1, 4, 2, 3, 8)
    expected = gradient(model, 0)
    assert_same(gradient(surgery.apply_passes(model, ["vae_fast"]), rank()), expected, 1e-3)


class Streaming(Net):
    def forward(self, window, newest):
        before = F.pad(window, [1, 1])
        newest.add_(1)  # a view of the window
        return self.conv(window) + self.conv(before)[..., 2:], window


def test_the_input_keeps_its_aliases():
    model, x = Streaming(None), torch.randn(1, 4, 2, 3, 4)
    expected = inferred(model, twin := x.clone(), twin[..., -1:])
    with torch.no_grad():
        actual, window = surgery.apply_passes(model, ["chunk"])(x, x[..., -1:])
    assert_same(actual, expected)
    assert window is x


class Residual(Net):
    def forward(self, x):
        return x + self.conv(x)


@pytest.mark.ranks(2)
def test_a_residual_from_the_input_is_no_fallback():
    assert_pass_contract(Residual(None), ["vae_fast"], torch.randn(1, 4, 2, 3, 8))


@pytest.mark.ranks(2)
def test_all_ranks_refuse_a_channel_that_is_too_large_for_one():
    model = Net(lambda h: F.pad(h, [1, 0, 0, 0], value=0.5), channels=1)
    surgery.apply_passes(model, ["patch_conv3d", ("chunk", {"max_elements": 4096})])
    with pytest.raises(RuntimeError, match="one channel has"):
        counted(model, torch.randn(1, 1, 1, 64, 128))


def test_a_very_long_dim_is_not_deferred():
    seen = []

    def join(h):
        seen.extend(torch.cat([part, part], 1).deferred for part in (h, h.flatten(1)))
        return h

    counted(surgery.apply_passes(Net(join), ["chunk"]), torch.randn(1, 4, 4, 32, 33))
    assert [deferred is not None for deferred in seen] == [True, False]
