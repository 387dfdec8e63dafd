"""Other libraries' tensor subclasses, as inputs and as weights."""

import warnings

import pytest
import torch
from helpers import assert_same, counted
from stacks import assert_same_gradients
from support.subclasses import (
    Boxed,
    Centred,
    Int8,
    Noted,
    Quantised,
    Scaled,
    Tagged,
    convert_weights,
    converted,
    values,
)

import surgery
from examples import SPLIT_WEIGHTS, WHOLE_WEIGHTS, every_pass, example
from surgery import apply_passes


def assert_alike(model, reference, x, cls=None, mode=torch.enable_grad):
    """The outputs have the same class, attributes and values, and the gradients are equal."""
    runs = []
    for module in model, reference:
        module.zero_grad()
        leaf = x.clone().requires_grad_()
        with mode():
            out = module(leaf if cls is None else converted(leaf, cls))
        if out.requires_grad:
            out.square().sum().backward()
        runs.append((out, leaf.grad))
    (actual, grad), (expected, expected_grad) = runs
    assert type(actual) is type(expected)
    assert getattr(actual, "layers", None) == getattr(expected, "layers", None)
    assert_same(values(actual).detach(), values(expected).detach())
    if expected_grad is not None:
        assert_same(grad, expected_grad, 1e-3)


@pytest.mark.ranks(2)
@every_pass
def test_an_input_keeps_its_class_and_attributes(name):
    model, reference, x = example(name)
    apply_passes(model, [name])
    assert_alike(model, reference, x, Tagged, torch.inference_mode)
    for cls in Centred, Noted:
        assert_alike(model, reference, x, cls)
    assert_same_gradients(model, reference)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tiles run in turn
        assert_alike(model, reference, x, Boxed, torch.no_grad)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("passes", "mesh"),
    [
        (["data_parallel", "ulysses"], {"data": 2, "ulysses": 2}),
        (["tensor_parallel", "ring"], {"tensor": 2, "ring": 2}),
        ([("pipeline_parallel", {"microbatches": 2}), "ulysses"], {"pipeline": 2, "ulysses": 2}),
    ],
)
def test_an_input_keeps_its_class_on_two_axes(passes, mesh):
    model, reference, x = example("ulysses")
    assert_alike(apply_passes(model, passes, mesh=mesh), reference, x, Noted)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", WHOLE_WEIGHTS)
def test_a_weight_sees_its_layer_first(name):
    for cls in Scaled, Quantised, Int8:
        model, reference, x = example(name)
        apply_passes(convert_weights(model, cls), [name])
        assert_alike(model, convert_weights(reference, cls), x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["patch_conv3d", "data_parallel"])
def test_the_work_is_still_shared(name):
    model, reference, x = example(name)
    apply_passes(convert_weights(model, Int8), [name], strict=True)
    x = converted(x[..., :6], Noted)
    assert counted(model, x)[1] < 0.6 * counted(reference, x)[1]


@pytest.mark.ranks(2)
def test_a_wrapper_as_the_input_counts_as_a_gather():
    model, _, x = example("data_parallel")
    with pytest.raises(RuntimeError, match="an input of type Boxed"):
        apply_passes(model, ["data_parallel"], strict=True)(Boxed(x))


@pytest.mark.ranks(2)
def test_a_wrapper_is_refused_as_the_gradient_of_a_shard():
    model, reference, x = example("patch_conv3d")
    apply_passes(convert_weights(model, Boxed), ["patch_conv3d"])
    assert_alike(model, convert_weights(reference, Boxed), x, mode=torch.no_grad)
    with pytest.raises(RuntimeError, match="a gradient of type Boxed"):
        model(x.requires_grad_()).sum().backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", sorted({*SPLIT_WEIGHTS} - {"shard_weights"}))
def test_such_weights_can_only_be_stored_in_shards(name):
    with pytest.raises(ValueError, match="its weight is a Int8"):
        apply_passes(convert_weights(example(name)[0], Int8), [name])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["tensor_parallel", "shard_weights"])
def test_converting_weights_that_are_split(name):
    for cls in Int8, Scaled:
        model, reference, x = example(name)
        convert_weights(apply_passes(model, [name]), cls)
        weights = list(model.parameters())
        assert_alike(model, convert_weights(reference, cls), x)
        assert all(a is b for a, b in zip(model.parameters(), weights))
        assert_same_gradients(model, reference)
        if cls is Int8:
            assert_alike(surgery.undo(model), reference, x)
            assert type(model.blocks[0].up.weight.inner) is torch.Tensor
    with pytest.raises(RuntimeError, match="made a Scaled after it had been split"):
        surgery.undo(model)


@pytest.mark.ranks(2)
def test_converting_weights_that_are_on_stages():
    model, reference, x = example("pipeline_parallel")
    convert_weights(apply_passes(model, ["pipeline_parallel"]), Int8)
    with pytest.raises(RuntimeError, match=r"blocks\.0\..* was made a Int8 after pipeline_parallel"):
        model(x)
    assert_alike(surgery.undo(model), convert_weights(reference, Int8), x)
