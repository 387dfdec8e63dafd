"""Deferred pieces, and the passes for one device: ``fold_upsample``, ``fold_padding`` and ``chunk``."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, assert_same, counted, inferred
from support.tuning import ONE_DEVICE, Kernels
from torch import nn

import surgery
from surgery.local.lazy import LazyView


def test_a_lazy_view_pads_as_torch_does():
    x = torch.randn(2, 3, 4, 5)
    for mode in "constant", "replicate", "reflect", "circular":
        view = LazyView.of(x.shape).pad(3, 4, 1, mode).pad(2, 0, 3, mode)
        assert_same(view.writer([0, 2, 3, 1])([x]), F.pad(x, [4, 1, 0, 3], mode), 0)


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


def test_a_model_for_one_device_can_be_pickled_and_undone():
    model, x = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(4, 4, 3)), torch.randn(1, 4, 20, 20)
    expected, everything = counted(model, x)
    torch.save(surgery.apply_passes(model, ONE_DEVICE), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert counted(loaded, x)[1] < 0.5 * everything
    actual, mine = counted(surgery.undo(loaded), x)
    assert_same(actual, expected, 0)
    assert mine == everything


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


def test_a_very_long_dim_is_not_deferred():
    seen = []

    def join(h):
        seen.extend(torch.cat([part, part], 1).is_lazy for part in (h, h.flatten(1)))
        return h

    counted(surgery.apply_passes(Net(join), ["chunk"]), torch.randn(1, 4, 4, 32, 33))
    assert seen == [True, False]
