"""The gradient reducer, and ``no_sync``."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, rank
from stacks import Calling, Stack, assert_same_gradients, check_training
from support.costs import Traffic
from torch import nn
from torch.utils.checkpoint import checkpoint

import surgery
from surgery import apply_passes


def layers(count=6, width=8):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


def beside_reference(model, passes, **options):
    return apply_passes(copy.deepcopy(model), passes, **options), model


def traffic_of_backward(loss):
    with Traffic() as traffic:
        loss.backward()
    return traffic


class Scaled(nn.Module):
    """Uses weights in pointwise operations, through a cast and through views, and one of them twice."""

    def __init__(self):
        super().__init__()
        self.scale, self.shift, self.matrix = (nn.Parameter(torch.randn(s)) for s in (8, 8, (8, 8)))
        self.narrow, self.unused = nn.Parameter(torch.randn(8).bfloat16()), nn.Linear(2, 2)
        self.activation = nn.PReLU(8)

    def forward(self, x):
        x = self.activation(self.scale * x + self.shift.view(1, -1))
        return F.linear(x * (1 + self.scale), self.matrix.t()) * self.narrow.float()


@pytest.mark.ranks(3)
def test_all_uses_of_all_weights_make_one_sum_for_each_dtype():
    (model, reference), x = beside_reference(Scaled(), ["data_parallel"]), torch.randn(4, 8)
    traffic = traffic_of_backward(model(x).square().sum())
    reference(x).square().sum().backward()
    assert sorted(str(m.dtype) for m in traffic.messages if m.kind == "all-reduce") == [
        "torch.bfloat16",
        "torch.float32",
    ]
    assert_same(model.narrow.grad, reference.narrow.grad, 2e-2)
    model.narrow.grad = reference.narrow.grad = None
    assert_same_gradients(model, reference)
    assert {type(p.grad) for p in model.parameters()} == {torch.Tensor, type(None)}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("passes", [["data_parallel", "ulysses"], ["tensor_parallel", "ring"]], ids="+".join)
def test_the_number_of_sums_does_not_grow_with_the_weights(passes):
    counts = []
    for options in [], [("reduce_gradients", {"bucket_mb": 0})]:
        (model, reference), x = beside_reference(Stack(2), passes + options), torch.randn(2, 8, 5)
        counts.append(traffic_of_backward(model(x).sum()).kinds.count("all-reduce"))
        reference(x).sum().backward()
        assert_same_gradients(model, reference)
    assert counts[0] <= counts[1] - 10, counts


@pytest.mark.ranks(4)
@pytest.mark.parametrize("others", [[], ["shard_weights"]], ids="+".join)
def test_a_stage_sums_its_gradients_once_for_all_micro_batches(others):
    passes = ["data_parallel", *others, ("pipeline_parallel", {"microbatches": 2})]
    (model, reference), (x, y) = beside_reference(layers(), passes), torch.randn(2, 8, 8)
    with Traffic() as traffic:
        surgery.pipeline_step(model, x, y, F.mse_loss)
    F.mse_loss(reference(x), y).backward()
    assert_same_gradients(model, reference)
    assert traffic.kinds.count("all-reduce") == 1, traffic.kinds


@pytest.mark.ranks(2)
def test_a_loss_inside_the_model():
    model = Calling(lambda net, x: net.layers(x).square().mean(), layers=layers())
    (model, reference), x = beside_reference(model, ["data_parallel"]), torch.randn(4, 8)
    assert traffic_of_backward(model(x)).kinds == ["all-reduce"]
    reference(x).backward()
    assert_same_gradients(model, reference)


@pytest.mark.ranks(2)
def test_buckets_set_out_while_the_backward_pass_goes_on():
    options = {"bucket_mb": 2 * 72 * 2 / 2**20, "dtype": "bfloat16"}
    model, reference = beside_reference(layers(), ["data_parallel", ("reduce_gradients", options)])
    x, started = torch.randn(4, 8), []
    model[0].register_forward_hook(
        lambda _, __, out: out.register_hook(lambda _: started.extend(traffic.kinds)) and None
    )
    loss = model(x).sum()
    with Traffic() as traffic:
        loss.backward()
    reference(x).sum().backward()
    assert started.count("all-reduce") == 2
    assert [m.dtype for m in traffic.messages if m.kind == "all-reduce"] == [torch.bfloat16] * 3
    for weight, expected in zip(model.parameters(), reference.parameters()):
        assert_same(weight.grad, expected.grad, 2e-2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("between", ["nothing", "read", "zero", "drop", "step"])
def test_accumulation_skips_the_sum_and_a_gradient_is_right_whenever_it_is_read(between):
    (model, reference), batches = beside_reference(layers(2), ["data_parallel"]), torch.randn(3, 4, 8)
    for x in batches[:2]:
        with surgery.no_sync(model):
            assert "all-reduce" not in traffic_of_backward(model(x).square().sum()).kinds
        reference(x).square().sum().backward()
    if between == "read":
        assert_same_gradients(model, reference)
    for each in model, reference:
        if between in ("zero", "drop"):
            each.zero_grad(set_to_none=between == "drop")
        if between == "step":
            nn.utils.clip_grad_norm_(each.parameters(), 1.0)
            torch.optim.AdamW(each.parameters(), foreach=True).step()
    assert traffic_of_backward(model(batches[2]).square().sum()).kinds.count("all-reduce") == 1
    reference(batches[2]).square().sum().backward()
    assert_same_gradients(model, reference)
    assert all(type(p.grad) is torch.Tensor for p in model.parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook"])
@pytest.mark.parametrize("others", [[], ["shard_weights"]], ids="+".join)
def test_a_hook_on_one_rank_sees_the_whole_gradient(kind, others):
    (model, reference), x = beside_reference(layers(2), ["data_parallel", *others]), torch.randn(4, 8)
    seen, loss = [], model(x).square().sum()
    if rank() == 0:
        getattr(model[0].bias, kind)(lambda t: seen.append((t if t.grad is None else t.grad).clone()))
    loss.backward()
    reference(x).square().sum().backward()
    assert_same_gradients(model, reference)
    for grad in seen if rank() else [*seen, seen[0]]:
        assert_same(grad, reference[0].bias.grad)


@pytest.mark.ranks(2)
def test_a_gradient_that_is_read_during_the_backward_pass():
    (model, reference), x = beside_reference(layers(3), ["data_parallel"]), torch.randn(4, 8)
    seen = []
    for each in model, reference:
        leaf = x.clone().requires_grad_()
        leaf.register_hook(lambda _, each=each: seen.append(each[2].weight.grad.mul_(2).clone()))
        each(leaf).square().sum().backward()
    assert_same(*seen)
    assert_same_gradients(model, reference)


@pytest.mark.ranks(2)
def test_a_hook_on_a_view_of_a_weight():
    def forward(net, x):
        (view := net.layer.weight.t()).retain_grad()
        net.views = [view]
        return F.linear(x, view)

    model, reference = beside_reference(Calling(forward, layer=nn.Linear(8, 8)), ["data_parallel"])
    x = torch.randn(4, 8)
    for each in model, reference:
        each(x).square().sum().backward()
    assert_same(model.views[0].grad, reference.views[0].grad)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("others", [[], ["shard_weights"]], ids="+".join)
def test_chosen_gradients_and_second_derivatives(others):
    model, reference = beside_reference(layers(2).insert(1, nn.Tanh()), ["data_parallel", *others])
    x, found = torch.randn(4, 8), []
    for each in model, reference:
        found.append(torch.autograd.grad(each(x).square().sum(), each[0].bias)[0])
        assert all(p.grad is None for p in each.parameters())
        each(x).square().sum().backward(inputs=[each[2].weight])
        (slope,) = torch.autograd.grad(
            each(leaf := x.clone().requires_grad_()).sum(), leaf, create_graph=True
        )
        slope.square().sum().backward()
    assert_same(*found)
    assert_same_gradients(model, reference)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("others", [[], ["shard_weights"]], ids="+".join)
def test_reentrant_checkpoints_around_a_shared_layer(others):
    def forward(net, x):
        for layer in (*net.layers, net.layers[0]):
            x = checkpoint(partial(through_a_view, layer), x, use_reentrant=True).tanh()
        return x

    def through_a_view(layer, x):
        return layer(x) * layer.bias.view(1, -1)

    check_training(Calling(forward, layers=layers(3)), ["data_parallel", *others], *torch.randn(2, 4, 8))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("others", [[], ["shard_weights"]], ids="+".join)
def test_training_goes_on_after_a_backward_pass_has_raised(others):
    def fail(_):
        raise MemoryError

    (model, reference), x = beside_reference(layers(), ["data_parallel", *others]), torch.randn(4, 8)
    handle = model[2].register_forward_hook(lambda _, __, out: out.register_hook(fail) and None)
    with pytest.raises(MemoryError):
        model(x).sum().backward()
    handle.remove()
    model.zero_grad()
    for each in model, reference:
        each(x).square().sum().backward()
    assert_same_gradients(model, reference)


@pytest.mark.ranks(2)
def test_no_sync_on_one_rank_is_refused():
    model = apply_passes(layers(1), ["data_parallel"])
    loss, other = model(torch.ones(2, 8)).sum(), apply_passes(layers(1), ["data_parallel"])
    with pytest.raises(RuntimeError, match="under no_sync"), surgery.no_sync(other if rank() else model):
        loss.backward()


@pytest.mark.ranks(2)
def test_a_model_with_pending_gradients_is_freed():
    model = apply_passes(layers(2), [("data_parallel", {"batch": "local"}), "shard_weights"])
    with surgery.no_sync(model):
        model(torch.ones(2, 8)).sum().backward()
    weight = weakref.ref(model[0].bias)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.ranks(2)
def test_two_models_share_a_weight():
    first, second = layers(2), layers(2)
    second[0].weight = first[1].weight
    reference, x = copy.deepcopy(pair := nn.Sequential(first, second)), torch.randn(4, 8)
    for each in first, second:
        apply_passes(each, ["data_parallel"])
    for each in pair, reference:
        each(x).square().sum().backward()
    assert_same_gradients(pair, reference)


@pytest.mark.parametrize(
    "options, message",
    [({"bucket_mb": -1}, "zero or a positive"), ({"dtype": "bf16"}, "bfloat16"), ({"include": "0"}, "whole")],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        apply_passes(layers(1), [("reduce_gradients", options)])
    with pytest.raises(ValueError, match="has none"), surgery.no_sync(layers(1)):
        pass
