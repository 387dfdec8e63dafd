"""``pipeline_parallel``."""

import copy
import gc
import io
import pickle
import random
import weakref
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, inferred, rank
from stacks import Stack, assert_same_gradients, check_training
from support.costs import idle_modules, python_calls
from torch import nn
from torch.utils.checkpoint import checkpoint

from surgery import apply_passes, pipeline_step, stage_of, undo


@pytest.mark.ranks(3)
@pytest.mark.parametrize("microbatches", [1, 3])
def test_training_with_noise_a_skip_and_changing_shapes(microbatches):
    model = Stack(3, dropout=0.2, checkpointed=microbatches > 1)
    passes = [("pipeline_parallel", {"microbatches": microbatches})]
    check_training(model, passes, torch.randn(4, 6, 5), torch.randn(2, 3, 5))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "others", [["ulysses", "shard_weights"], ["tensor_parallel"], ["data_parallel"]], ids="+".join
)
def test_with_other_axes(others):
    passes = [("pipeline_parallel", {"microbatches": 2}), *others]
    check_training(Stack(2, checkpointed=True), passes, torch.randn(3, 6, 5))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("schedule", "first_stage"), [("gpipe", "FFFFBBBB"), ("1f1b", "FFFBFBBB")])
def test_schedules(schedule, first_stage):
    model, x, target = Stack(3), torch.randn(6, 4, 5), torch.randn(6, 4, 3)
    reference, order = copy.deepcopy(model), []
    apply_passes(model, [("pipeline_parallel", {"microbatches": 4})])

    def note(_, args):
        order.append("F")
        args[0].register_hook(lambda _: order.append("B"))

    model.blocks[0].up.register_forward_pre_hook(note)
    (expected := F.mse_loss(reference(x), target)).backward()
    assert_same(pipeline_step(model, {"x": x}, target, F.mse_loss, schedule=schedule), expected.detach())
    assert_same_gradients(model, reference)
    assert "".join(order) == ("" if rank() else first_stage)

    model.zero_grad()
    losses = iter([F.mse_loss, F.mse_loss, torch.sub, F.mse_loss])
    with pytest.raises((RuntimeError, TypeError), match="one element"):
        pipeline_step(model, x, target, lambda *args: next(losses)(*args), schedule=schedule)
    pipeline_step(model, x, target, F.mse_loss, schedule=schedule)
    with pytest.raises(RuntimeError, match="must match the size"), pytest.warns(match="target size"):
        pipeline_step(model, x, target[:2], F.mse_loss)
    assert_same_gradients(model, reference)


class Loop(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2))
        self.norm, self.body, self.calls = nn.BatchNorm1d(4), body, 0

    def forward(self, x):
        return self.body(self, *self.layers, x)


def with_writes_and_branches(model, first, second, x):
    collected = torch.zeros(2, *x.shape)
    collected[0] = x = first(x)
    x.mul_(2 if x.mean() > -9 else 3)
    x.unsqueeze_(0)
    collected[1] = second(x[0] + torch.randn_like(x[0]))
    model.calls += 1
    return model.norm(collected.sum(0)) * model.calls


@pytest.mark.ranks(2)
def test_code_between_the_blocks():
    for function in (
        with_writes_and_branches,
        lambda _, first, second, x: first(x),
        lambda _, first, second, x: second(x),
    ):
        check_training(Loop(function), ["pipeline_parallel"], torch.randn(5, 4), torch.randn(3, 4))


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.scaling = {"default": 1.0}
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        self.average = self.average.lerp(x.detach().mean(0), 0.5)
        return super().forward(x) * self.scaling["default"] * self.average + random.random()


class Adapted(nn.Module):
    """Sets an option in all blocks and resets it, skips some at random, and keeps a loss of its own."""

    def __init__(self):
        super().__init__()
        self.offset, self.layers = nn.Parameter(torch.randn(4)), nn.ModuleList(Scaled() for _ in range(4))

    def forward(self, x):
        self.penalty = self.offset.square().sum()
        for layer in self.layers:
            layer.scaling["default"] *= 0.5
        for layer in self.layers:
            x = x if random.random() < 0.2 else layer(x + self.offset)
        for layer in self.layers:
            layer.scaling["default"] /= 0.5
        return x


@pytest.mark.ranks(2)
def test_state_around_and_inside_the_blocks():
    model, x = Adapted(), torch.randn(3, 4)
    reference, outputs = copy.deepcopy(model), []
    apply_passes(model, ["pipeline_parallel"])
    for module in model, reference:
        random.seed(0)
        for _ in range(3):
            ((out := module(x)).sum() + module.penalty).backward()
        outputs.append(out.detach())
    assert_same(*outputs)
    assert_same_gradients(model, reference)
    assert_same(undo(model).layers[0].average, reference.layers[0].average)


@pytest.mark.ranks(2)
def test_a_call_leaves_nothing_for_the_garbage_collector():
    model, x = apply_passes(Stack(2), ["pipeline_parallel"]), torch.randn(2, 3, 5)
    gc.disable()
    try:
        out = model(x)
        references = [weakref.ref(x), weakref.ref(out)]
        del x, out
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def shares_memory(_, first, second, x):
    x = first(x)
    view = x[:, :2]
    y = second(x)
    x.add_(1)
    return y[:, :2] + view


@pytest.mark.ranks(2)
def test_what_can_not_be_done_raises_on_every_rank_and_the_next_call_works():
    model, x, outside = Loop(None), torch.randn(6, 4), torch.ones(4, requires_grad=True)
    reference = copy.deepcopy(model).eval()
    apply_passes(model, [("pipeline_parallel", {"microbatches": 2})]).eval()
    cases = {
        "needs the whole batch": lambda _, a, b, x: b(a(x) - x.mean(0)),
        "changes its arguments or the model": lambda m, a, b, x: setattr(m, "calls", m.calls + 1) or b(a(x)),
        "called again after a block of a later stage": lambda _, a, b, x: a(b(a(x))),
        "layers.0.0.bias is used outside its block": lambda _, a, b, x: b(a(x)) + a[0].bias,
        "neither a parameter": lambda _, a, b, x: b(a(x * outside)),
        "use_reentrant=False": lambda _, a, b, x: b(checkpoint(torch.sin, a(x), use_reentrant=True)),
        "another view of it": shares_memory,
        "division by zero": lambda _, a, b, x: b(a(x / (1 / rank()))),
    }
    for message, model.body in cases.items():
        with pytest.raises((RuntimeError, ZeroDivisionError), match=message):
            model(x)
    with pytest.raises(RuntimeError, match="can't be called by itself"):
        model.layers[0](x)
    model.body = reference.body = lambda _, a, b, x: b(a(x))
    with torch.inference_mode():
        assert_same(model(x), reference(x))
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    model.body = lambda _, a, b, x: a(b(x))
    with pytest.raises(RuntimeError, match="is on stage 0, but is called after a block of a later"):
        model(x)


@pytest.mark.ranks(2)
def test_the_python_of_a_warm_call_does_not_grow_with_idle_modules():
    x, counts = torch.randn(2, 3, 5), []
    for count in 6, 60:
        model = Stack(2)
        for owner in model, *model.blocks:
            owner.idle = idle_modules(count)
        apply_passes(model, [("pipeline_parallel", {"microbatches": 2})])
        calls = (
            partial(inferred, model, x),
            lambda model=model: model(x).sum().backward(),
            partial(pipeline_step, model, x, x[..., :3], F.mse_loss),
        )
        counts.append([python_calls(call) for call in calls])
    assert all(large - small < 50 for small, large in zip(*counts)), counts


@pytest.mark.ranks(2)
def test_changes_between_calls_are_seen():
    model, x = Loop(lambda m, a, b, x: m.norm(b(a(x)))), torch.randn(5, 4)
    reference, seen = copy.deepcopy(model), {}
    apply_passes(model, ["pipeline_parallel"])

    def collect(module):
        module.layers[0][0].register_forward_hook(lambda _, __, out: seen.update({module: out}))
        module.body = lambda m, a, b, x: m.norm(b(a(x))) + seen.pop(m)

    changes = (
        lambda module: None,
        lambda module: setattr(module, "norm", nn.BatchNorm1d(4)),
        lambda module: module.layers[0].append(nn.PReLU()),
        lambda module: module.layers[1][0].requires_grad_(False),
        lambda module: module.layers[0][1].eval(),
        collect,
        lambda module: module.double(),
    )
    for change in changes:
        outputs = []
        for module in model, reference:
            module.zero_grad()
            change(module)
            (out := module(x.to(module.norm.weight.dtype))).pow(3).sum().backward()
            outputs.append(out.detach())
        assert_same(*outputs)
        assert_same_gradients(model, reference)
    for actual, expected in zip(undo(model).buffers(), reference.buffers(), strict=True):
        assert_same(actual, expected)


@pytest.mark.ranks(2)
def test_a_pickle_of_one_rank_loads_on_one_rank_of_a_job():
    if rank():
        with zipfile.ZipFile(Path(__file__).parents[1] / "data/pickles-ff781c4.zip") as archive:
            model, x, expected, _ = torch.load(io.BytesIO(archive.read("pipeline")), weights_only=False)
        assert_same(inferred(pickle.loads(pickle.dumps(model)), x), expected)
        assert stage_of(model, "layers.1") == (0, (1,))
