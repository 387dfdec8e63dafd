"""Each pass on the device, against the untouched model there."""

import copy

import pytest
import standin
import torch
from helpers import assert_same, outputs_and_gradients, rank
from stacks import Stack, assert_same_gradients
from support.fuse_attention import Operators
from torch import nn

from examples import CONVOLUTIONAL, example, example_input
from surgery import apply_passes

ALONE = [
    *CONVOLUTIONAL,
    *("ulysses", "ring", "tensor_parallel", "data_parallel", "cfg_parallel"),
    *("shard_weights", "pipeline_parallel", "fuse_attention"),
]
TOGETHER = [
    "patch_conv3d+vae_tile",
    "ulysses+ring",
    "fuse_attention+ulysses",
    "tensor_parallel+ulysses",
    "data_parallel+ulysses",
    "data_parallel+shard_weights",
    "pipeline_parallel+tensor_parallel",
]


def on_device(passes, dtype=torch.float32):
    """A rewritten model, an untouched copy, and an input whose length no world size divides."""
    names = passes.split("+")
    if "fuse_attention" in names:
        model, x = nn.Sequential(Operators(), Operators()).eval(), torch.randn(2, 7, 8)
    elif names[0] in CONVOLUTIONAL:
        model, _, x = example(names[-1])
    else:
        model, x = Stack(3, dim=8, heads=2), example_input(names[0])
    model, x = model.to("npu", dtype), x.to("npu", dtype)
    reference = copy.deepcopy(model)
    return apply_passes(model, names, strict=True), reference, x


def check_training_step(passes):
    model, reference, x = on_device(passes)
    with standin.counting() as counts:
        actual = outputs_and_gradients(model, [x])
    expected = outputs_and_gradients(reference, [x])
    assert_same(actual[0], expected[0])
    assert_same(actual[1][0], expected[1][0], 2e-3)
    assert_same_gradients(model, reference)
    assert not counts.lost_float64, counts.lost_float64
    assert counts.collectives or passes == "fuse_attention"


def check_warm_call(passes, backward):
    model, reference, x = on_device(passes)

    def call():
        with torch.set_grad_enabled(backward), standin.counting() as counts:
            out = model(x)
            if backward:
                out.sum().backward()
        return out.detach(), counts

    for _ in range(2):
        call()
    out, counts = call()
    assert_same(out, reference(x).detach())
    assert not counts.blocking_copies, counts.blocking_copies


@pytest.mark.ranks(3)
@pytest.mark.parametrize("backend", ["hccl", "cpu:gloo,npu:hccl"])
@pytest.mark.parametrize("passes", ALONE)
def test_forward_and_backward(passes):
    check_training_step(passes)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("passes", TOGETHER)
def test_forward_and_backward_on_two_axes(passes):
    check_training_step(passes)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("passes", ALONE)
def test_half_precision(passes):
    model, reference, x = on_device(passes, torch.bfloat16)
    with torch.inference_mode():
        assert_same(model(x), reference(x), 3e-2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("backward", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("passes", ALONE)
def test_a_warm_call_makes_no_blocking_copy(passes, backward):
    check_warm_call(passes, backward)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("passes", TOGETHER)
def test_a_warm_call_on_two_axes_makes_no_blocking_copy(passes):
    check_warm_call(passes, backward=False)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("on", "host"), [("first", False), ("sharded", False), ("all", True)])
@torch.no_grad()
def test_place_output(on, host):
    model, reference, x = on_device("patch_conv3d+vae_tile")
    apply_passes(model, [("place_output", {"on": on, "host": host})])
    out, expected = model.decode(x), reference.decode(x)
    if on == "first" and rank():
        assert out.is_meta and out.shape == expected.shape
        return
    assert out.is_cpu == host
    assert_same(out.cpu(), (expected.tensor_split(4, -1)[rank()] if on == "sharded" else expected).cpu())
