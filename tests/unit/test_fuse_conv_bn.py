"""``fuse_conv_bn``."""

import copy
import pickle

import pytest
import torch
from helpers import assert_same, assert_same_run, device_type, outputs_and_gradients
from support.rewrites import Code, conv_block, operators, trained
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from surgery import apply_passes, report, undo
from surgery.testing import assert_pass_contract


def check(reference, x, norms_left=0, passes=("fuse_conv_bn",)):
    model = apply_passes(copy.deepcopy(trained(reference)), list(passes))
    assert operators(model, x)["batch_norm"] == norms_left
    assert_same_run(outputs_and_gradients(model, [x]), outputs_and_gradients(reference, [x]))
    return model


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize(
    ("kind", "options", "affine"),
    [
        ("Conv", {"padding": "same", "padding_mode": "reflect"}, True),
        ("Conv", {"groups": 2, "bias": False, "stride": 2}, False),
        ("ConvTranspose", {"stride": 2, "output_padding": 1, "bias": False}, True),
        ("ConvTranspose", {"groups": 2, "dilation": 2}, True),
    ],
)
def test_each_kind_of_convolution(dims, kind, options, affine):
    conv, norm = getattr(nn, f"{kind}{dims}d"), getattr(nn, f"BatchNorm{dims}d")
    check(nn.Sequential(conv(4, 6, 3, **options), norm(6, affine=affine)), torch.randn(2, 4, *[5] * dims))


def test_the_contract():
    assert_pass_contract(conv_block(), ["fuse_conv_bn"], torch.randn(2, 4, 5, 5), world_size=1)


def test_shared_layers_and_results():
    def code(x, conv, first, second):
        kept = conv(x)
        return first(conv(x)) * second(conv(x)) + conv(x) + first(kept) * kept

    check(Code(code, nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.BatchNorm2d(4)), torch.randn(2, 4, 3, 3), 1)


def test_parametrized_weights():
    model = conv_block()
    weight_norm(model[0])
    weight_norm(model[1][0], dim=None)
    check(model, torch.randn(2, 4, 5, 5))


def test_an_input_without_a_batch():
    check(nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)), torch.randn(4, 4), 1)


def test_a_root_that_cannot_be_traced():
    def code(x, block, conv, norm):
        return norm(conv(block(x))) if x.isfinite().all() else x

    model = check(Code(code, conv_block(), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), torch.randn(2, 4, 5, 5), 1)
    assert "control flow" in report(model).passes[0].skipped[""]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_child_is_called():
    model, x = nn.Sequential(*conv_block(), torch.jit.script(conv_block())), torch.randn(2, 4, 5, 5)
    expected = model(x)
    assert_same(apply_passes(model, ["fuse_conv_bn"])(x), expected)
    assert list(report(model).passes[0].matched) == ["forward"]


class Standardised(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight / weight.std(), bias)


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


def hooked(module):
    module.register_forward_hook(lambda *args: args[2].relu())
    return module


@pytest.mark.parametrize(
    ("conv", "norm", "reason"),
    [
        (Standardised(4, 4, 1), nn.BatchNorm2d(4), "has its own _conv_forward"),
        (nn.Conv2d(4, 4, 1), Activated(4), "has its own forward"),
        (hooked(nn.Conv2d(4, 4, 1)), nn.BatchNorm2d(4), "Conv2d has hooks"),
        (nn.Conv2d(4, 4, 1), hooked(nn.BatchNorm2d(4)), "BatchNorm2d has hooks"),
        (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, track_running_stats=False), "with running statistics"),
    ],
)
def test_what_is_left_alone(conv, norm, reason):
    with pytest.raises(ValueError, match=f"(?s)matched nothing.*{reason}"):
        apply_passes(nn.Sequential(conv, norm), ["fuse_conv_bn"])


def test_it_follows_the_model():
    reference, x, state = conv_block(), torch.randn(2, 4, 5, 5), conv_block().state_dict()
    model = apply_passes(copy.deepcopy(reference).train(), ["fuse_conv_bn"])
    for change, norms in [
        (nn.Module.train, 1),
        (nn.Module.eval, 0),
        (lambda m: m.load_state_dict(state), 0),
        (lambda m: m[1][0].running_var.data.mul_(2), 0),
        (lambda m: m.load_state_dict(copy.deepcopy(state), assign=True), 0),
        (lambda m: m[1].add_module("0", nn.Identity()), 0),
        (lambda m: m[1].add_module("0", nn.BatchNorm2d(4).eval()), 0),
        (lambda m: hooked(m[0]), 1),
    ]:
        change(model), change(reference)
        assert_same(model(x), reference(x))
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
        assert operators(copy.deepcopy(model), x)["batch_norm"] == norms


def test_copies_and_undo():
    model = check(reference := conv_block(), x := torch.randn(2, 4, 5, 5))
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert not operators(twin, x)["batch_norm"]
        nn.init.zeros_(model[0].weight)
        assert_same(twin(x), reference(x))
        assert operators(undo(twin), x)["batch_norm"] == 1


def test_low_precision():
    model = check(reference := conv_block(), x := torch.randn(2, 4, 5, 5))
    with torch.autocast(device_type(), torch.bfloat16):
        assert_same(model(x), reference(x), 3e-2)
    model[0].bfloat16(), reference[0].bfloat16()
    assert_same(model(x.bfloat16()), reference(x.bfloat16()), 3e-2)


@pytest.mark.parametrize("other", ["patch_conv3d", "vae_fast"])
@pytest.mark.parametrize("order", [1, -1])
def test_with_other_passes_on_one_rank(other, order):
    x = torch.randn(2, 4, 5, 5)
    model = check(reference := conv_block(), x, passes=["fuse_conv_bn", other][::order])
    loaded = pickle.loads(pickle.dumps(model))
    with torch.no_grad():
        assert_same(loaded(x), reference(x))
    assert not operators(loaded, x)["batch_norm"]
