"""``PatchConv3d`` and its pass, on one rank."""

import io

import pytest
import torch
from helpers import assert_same
from support.patch_conv3d import PASS, Causal, video
from torch import nn

import surgery
from surgery import PatchConv3d, apply_passes, report, undo


def test_from_conv_shares_the_weights_and_leaves_the_original():
    conv = Causal(4).eval()
    twin = PatchConv3d.from_conv(conv, dim="height")
    assert isinstance(twin, PatchConv3d) and isinstance(twin, Causal) and type(conv) is Causal
    assert twin.weight is conv.weight and not twin.training and "dim='height'" in repr(twin)
    assert_same(twin(x := video(), gain=2.0), conv(x, gain=2.0))
    with pytest.raises(TypeError, match="not a Conv2d"):
        PatchConv3d.from_conv(nn.Conv2d(1, 1, 1))
    with pytest.raises(ValueError, match="Did you mean 'width'"):
        PatchConv3d(1, 1, 1, dim="widht")


def test_parametrizations_come_and_go():
    model, x = nn.Sequential(Causal(4), nn.utils.parametrizations.weight_norm(Causal(4))), video()
    expected, classes = model(x), [type(conv) for conv in model]
    assert [type(conv) for conv in undo(apply_passes(model, PASS))] == classes
    apply_passes(model, PASS)
    nn.utils.parametrizations.weight_norm(model[0])
    nn.utils.parametrize.remove_parametrizations(model[1], "weight")
    assert all(isinstance(conv, PatchConv3d) for conv in model)
    assert_same(undo(model)(x), expected)
    assert not any(isinstance(conv, PatchConv3d) for conv in model)


def test_pickling_on_one_rank():
    model, file = apply_passes(nn.Sequential(Causal(4)), PASS), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert_same(loaded(x := video()), model(x))
    assert type(undo(loaded)[0]) is Causal


def test_what_is_skipped_and_why():
    model = nn.Sequential(nn.Conv3d(1, 1, 1), nn.Conv2d(1, 1, 1), nn.LazyConv3d(1, 1), PatchConv3d(1, 1, 1))
    (entry,) = report(surgery.apply_passes(model, [("patch_conv3d", {"dim": "depth"})])).passes
    assert entry.matched["0"] == "Conv3d -> PatchConv3d"
    assert entry.skipped == {
        "1": "it has no depth",
        "2": "it is lazy; run the model once first",
        "3": "it is sharded already",
    }
