"""Plans of training steps and of pipelines. ``test_plan_training_on_ranks`` has real ranks."""

import json
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from plan_models import Block, Transformer
from support.chunk_tokens import CHUNKED, Tiny, batch, flat_loss
from support.plan import FAST_LINKS
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint

from surgery import Hardware, plan

X = torch.zeros(8, 64, 48)
HARDWARE = Hardware(**FAST_LINKS | {"speed": 1e6, "call_time": 0, "collective_time": 0})


def step(model, passes="ulysses", x=X, **options):
    """On one device."""
    return plan(model, passes, x, 1, **{"train": True} | options).ranks[0]


def stages(microbatches):
    return [("pipeline_parallel", {"microbatches": microbatches})]


def test_the_figures_of_a_model_too_large_to_build():
    dim, tokens, ranks = 2**15, 2**20, 64
    with torch.device("meta"):
        model, x = Transformer(dim, heads=128, depth=2), torch.empty(1, tokens, dim, requires_grad=True)
    forecast = plan(model, ["ulysses", "shard_weights"], x, ranks, ranks=[-1], train=True)
    (last,), (alone,) = forecast.ranks, forecast.alone.ranks
    assert alone.flops == 2 * (3 * 22 * tokens * dim**2 + 14 * tokens**2 * dim) == ranks * last.flops
    assert alone.weight_bytes == alone.gradient_bytes == 4 * sum(p.numel() for p in model.parameters())
    for cost in alone, last:
        assert cost.gradient_bytes == cost.weight_bytes == pytest.approx(cost.optimizer_bytes / 2)
        assert cost.saved_activation_bytes < cost.peak_activation_bytes < cost.peak_bytes
    assert last.weight_bytes == pytest.approx(alone.weight_bytes / ranks, rel=0.01)


@pytest.mark.parametrize(
    ("train", "copies"),
    [
        ("sgd", 0),
        ("Adagrad", 1),
        (partial(torch.optim.SGD, momentum=0.9), 1),
        (partial(torch.optim.Adam, fused=True), 2),
    ],
)
def test_frozen_weights_have_no_gradient_and_no_state(train, copies):
    model = Transformer(depth=2).requires_grad_(False)
    trained = model[1].mlp[2].weight.requires_grad_()
    cost = step(model, train=train)
    assert cost.gradient_bytes == trained.nbytes
    assert 0 <= cost.optimizer_bytes - copies * trained.nbytes <= 4  # the number of the step
    assert cost.flops == step(model, train=False).flops + 2 * 8 * 64 * trained.numel()


def test_an_optimizer_that_reads_numbers_and_a_caller_in_inference_mode():
    model = Transformer(depth=1)
    with torch.inference_mode():
        cost = step(model, train="adafactor")
    assert 0 < cost.optimizer_bytes < cost.weight_bytes / 10


def test_a_gradient_for_the_input_of_a_frozen_grouped_convolution():
    model, x = nn.Conv3d(8, 8, 3, groups=4), torch.zeros(1, 8, 4, 8, 8)
    forward = step(model, "patch_conv3d", x, train=False).flops
    assert step(model, "patch_conv3d", x).flops == 2 * forward
    cost = step(model.requires_grad_(False), "patch_conv3d", x.requires_grad_())
    assert (cost.flops, cost.gradient_bytes, cost.optimizer_bytes) == (2 * forward, 0, 0)


class Checkpointed(Transformer):
    reentrant = None

    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=self.reentrant) if self.training else block(x)
        return x


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_trade_saved_activations_for_arithmetic(reentrant):
    model, x = Checkpointed(depth=3).eval(), X.clone().requires_grad_()
    model.reentrant = reentrant
    plain, cost = step(Transformer(depth=3), x=x), step(model, x=x)
    forward, last_products = step(model, train=False).flops, 3 * 2 * X.numel() * 4 * 48
    assert cost.flops == plain.flops + forward - (0 if reentrant else last_products)
    assert cost.saved_activation_bytes < 5 * X.nbytes < plain.saved_activation_bytes / 5
    assert cost.peak_bytes < plain.peak_bytes and cost.torch_calls > plain.torch_calls
    assert not model.training and x.grad is None and all(p.grad is None for p in model.parameters())


def test_mixed_precision_halves_activations_and_keeps_the_rest():
    model = Transformer(depth=2)
    full = step(model)
    with torch.autocast("cpu", torch.bfloat16):
        half = step(model)
    assert (half.gradient_bytes, half.optimizer_bytes) == (full.gradient_bytes, full.optimizer_bytes)
    assert 0.5 < half.saved_activation_bytes / full.saved_activation_bytes < 0.65


def test_gradients_take_the_place_of_activations():
    cost = step(Transformer(), train="sgd")
    assert 0 < cost.reused_bytes <= cost.gradient_bytes
    assert cost.peak_bytes < cost.weight_bytes + cost.gradient_bytes + cost.peak_activation_bytes


def test_an_input_in_shards_keeps_its_gradient():
    job = Transformer(depth=1), "ulysses", X.clone().requires_grad_(), 2
    whole, sharded = (plan(*job, ranks=[0], train=True, input_dim=dim).ranks[0] for dim in (None, 1))
    assert whole.flops == sharded.flops


def test_replicas_are_compared_in_batches_and_their_sums_overlap():
    passes = [("data_parallel", {"batch": "local"}), ("reduce_gradients", {"bucket_mb": 0.01})]
    hardware = Hardware(**FAST_LINKS | {"speed": 1e8, "bandwidth": 1e6})
    forecast = plan(Transformer(), passes, X, 4, hardware=hardware, ranks=[0], train=True)
    (cost,), best = forecast.ranks, forecast.best
    assert best.replicas == 4 and cost.flops == forecast.alone.most("flops")
    assert 3.5 < forecast.speed_up(best) < 4 and "one replica's batch" in repr(forecast)
    assert 0 < best.estimate.communication_seconds < cost.bytes_sent / 1e6 / 2


@pytest.mark.parametrize(("microbatches", "schedule"), [(1, None), (2, "gpipe"), (4, "1f1b")])
def test_the_bubble_is_the_textbooks(microbatches, schedule):
    model, x = Transformer(depth=3), X.clone().requires_grad_()
    options = {"train": "sgd", "schedule": schedule} if schedule else {}
    forecast = plan(model, stages(microbatches), x, 3, hardware=HARDWARE, **options)
    bubble = 2 / (microbatches + 2)
    assert [cost.stage for cost in forecast.ranks] == [0, 1, 2]
    assert [cost.bubble for cost in forecast.ranks] == pytest.approx([bubble] * 3, rel=1e-3)
    assert forecast.speed_up(forecast.featured) == pytest.approx(3 * (1 - bubble), rel=1e-3)
    assert microbatches > 2 or "use more micro-batches" in forecast.warnings[0]
    saved = [cost.saved_activation_bytes for cost in forecast.ranks]
    if schedule == "1f1b":
        assert saved == sorted(saved, reverse=True) and saved[0] > 2 * saved[2]


def test_one_rank_brings_its_stages_and_all_is_shown():
    passes, mesh = [*stages(2), "ulysses"], {"pipeline": 2, "ulysses": 3}
    forecast = plan(Transformer(depth=2), passes, X, mesh=mesh, train=True)
    assert [(cost.rank, cost.stage) for cost in forecast.ranks] == [(0, 0), (3, 1)]
    assert all(0.3 < cost.bubble < 0.4 and not cost.bubble_seconds for cost in forecast.ranks)
    for shown in repr(forecast), forecast._repr_html_():
        for words in "step with AdamW", "gradients", "optimizer state", "saved activations", "stage by stage":
            assert words in shown
    (entry,) = json.loads(json.dumps(forecast.to_dict()))["candidates"]
    assert entry["counted"][1]["optimizer_bytes"] == forecast.ranks[1].optimizer_bytes
    assert entry["modelled"]["bubble"] == [cost.bubble for cost in forecast.ranks]


def test_inference_shows_nothing_of_training():
    forecast = plan(Transformer(depth=1), "ulysses", X, 2, hardware=HARDWARE)
    for shown in repr(forecast), json.dumps(forecast.to_dict()):
        assert not any(word in shown for word in ("gradient", "optimizer", "bubble", "stage", "exposed"))


class Backwards(Transformer):
    def forward(self, x):
        return self[0](self[1](x))


def test_stages_follow_the_order_of_the_calls_and_a_loss_that_needs_the_whole_batch():
    def root(output, target):
        return F.mse_loss(output, target).sqrt()

    options = {"train": True, "loss_fn": root, "target": X.to("meta"), "schedule": "1f1b"}
    with pytest.warns(RuntimeWarning, match="all forward passes first"):
        forecast = plan(Backwards(depth=2), stages(2), X, 2, **options)
    assert sum(cost.flops for cost in forecast.ranks) == forecast.alone.most("flops")


class Picky(Block):
    def forward(self, x):
        if threading.current_thread() is not threading.main_thread():
            raise KeyError("no luck")
        return super().forward(x)


def test_a_stage_that_fails_ends_them_all():
    model, threads = nn.Sequential(Block(48, 6, False), Picky(48, 6, False)), threading.active_count()
    noise = torch.get_rng_state()
    with pytest.raises(RuntimeError, match=r"can't simulate rank . of 2: .*no luck"):
        plan(model, stages(2), X, 2, train=True)
    assert threading.active_count() <= threads and not is_in_torch_dispatch_mode()
    assert torch.get_rng_state().equal(noise)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"train": "adamv"}, ValueError, "Did you mean"),
        ({"train": torch.optim.SGD([X])}, TypeError, "function that makes one"),
        ({"train": list}, RuntimeError, "must make an optimizer"),
        ({"train": lambda _: torch.optim.Adam([X])}, ValueError, "parameters that it is given"),
        ({"train": False, "loss_fn": F.mse_loss}, ValueError, "pass train=True"),
        ({"target": X}, ValueError, "second argument of loss_fn"),
        ({"loss_fn": lambda output, _: output}, RuntimeError, "one element, not one of shape"),
        ({"loss_fn": lambda output, _: output.detach().sum()}, RuntimeError, "depends on no weight"),
        ({"schedule": "1b1f"}, ValueError, "schedule"),
        ({"schedule": "1f1b"}, RuntimeError, "needs pipeline_parallel"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        step(Transformer(depth=1), **options)


def test_weights_outside_the_model_get_no_fake_gradient():
    teacher = nn.Linear(1, 1)

    def loss_fn(output, _):
        return teacher(output.mean().view(1))

    with pytest.raises(RuntimeError, match="freeze that, or make it a part of the model"):
        step(Transformer(depth=1), loss_fn=loss_fn)
    assert teacher.weight.grad is None and teacher.bias.grad is None
    teacher.requires_grad_(False)
    step(Transformer(depth=1), loss_fn=loss_fn)


@pytest.mark.parametrize("other", ["ulysses", "tensor_parallel"])
def test_a_loss_of_deferred_logits_outside_the_model(other):
    ids, labels = batch(length=12)
    options = {
        "train": True,
        "loss_fn": lambda output, target: flat_loss(output[1], target),
        "target": labels,
    }
    whole, chunked = (plan(Tiny(), [other, *more], ids, 2, **options).ranks[0] for more in ([], [CHUNKED]))
    assert chunked.saved_activation_bytes < whole.saved_activation_bytes
