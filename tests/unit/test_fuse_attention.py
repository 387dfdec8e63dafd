"""``fuse_attention`` and the fx helpers."""

import builtins
import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, assert_same_run, device_type, outputs_and_gradients
from support.fuse_attention import Attention, Batched, Einsum, InPlace, Operators, padding_mask
from torch import nn
from torch.overrides import TorchFunctionMode

from surgery import Pass, apply_passes, fx, report, undo


class Functions(Attention):
    def attend(self, q, k, v, mask):
        scores = torch.matmul(q * 0.5, k.permute(0, 1, 3, 2))
        if isinstance(mask, torch.Tensor):
            scores = scores + (~mask).to(scores.dtype) * -30.0
        weights = F.softmax(scores, dim=3, dtype=torch.float32).to(q.dtype)
        return torch.matmul(F.dropout(weights, 0.1, self.training), v)


class OverQueries(Attention):
    def attend(self, q, k, v, mask):
        return (q @ k.mT).softmax(-2) @ v


class MildFill(Attention):
    def attend(self, q, k, v, mask):
        return (q @ k.mT).masked_fill(self.causal[:7, :7] == 0, -2.0).softmax(-1) @ v


class KeepsWeights(Attention):
    def attend(self, q, k, v, mask):
        self.weights = (q @ k.mT).softmax(-1)
        return self.weights @ v


class ReusesWeights(Attention):
    def attend(self, q, k, v, mask):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v + weights @ k


class Branches(Attention):
    def attend(self, q, k, v, mask):
        return (q @ k.mT).softmax(-1) @ v if q.size(2) > 1 else v


class Capped(Attention):
    def attend(self, q, k, v, mask):
        return (q @ k.mT).tanh().softmax(-1) @ v


class WithoutGrad(Attention):
    def attend(self, q, k, v, mask):
        with torch.no_grad():
            k = k * 2
        return (q @ k.mT).softmax(-1) @ v


class Overwrites(Attention):
    def attend(self, q, k, v, mask):
        weights = ((q := q.clone()) @ k.mT).softmax(-1)
        q[:, 0] = 0
        return weights @ v


class Calls(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func is F.scaled_dot_product_attention
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("cls", [Operators, Functions, InPlace, Einsum, Batched, OverQueries, MildFill])
def test_the_usual_spellings(cls, training):
    reference, x = cls().train(training), torch.randn(2, 7, 8)
    model = apply_passes(copy.deepcopy(reference), ["fuse_attention"])
    for mask in None, padding_mask():
        with Calls() as calls:
            torch.manual_seed(1)
            actual = outputs_and_gradients(model, [x], mask=mask)
        torch.manual_seed(1)
        assert_same_run(actual, outputs_and_gradients(reference, [x], mask=mask))
        assert calls.count == (cls not in (OverQueries, MildFill))
    assert not report(model).passes[0].skipped
    assert vars(undo(model)).keys() == vars(reference).keys()


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (KeepsWeights, "changes the module's state"),
        (ReusesWeights, "used elsewhere"),
        (Branches, "control flow"),
        (Capped, "not a scaled and masked matrix product"),
        (WithoutGrad, "switches autograd"),
        (Overwrites, "modified in place"),
    ],
)
def test_what_is_left_alone_is_reported(cls, reason):
    model, x = nn.Sequential(Operators(), cls()).eval(), torch.randn(2, 7, 8)
    reference = copy.deepcopy(model)
    (entry,) = report(apply_passes(model, ["fuse_attention"])).passes
    assert list(entry.matched) == ["0.forward"] and reason in entry.skipped["1"]
    assert vars(model[1]).keys() == vars(reference[1]).keys()
    assert_same(model(x), reference(x))


def test_later_changes_to_the_module_count():
    model, x, seen = apply_passes(Operators().eval(), ["fuse_attention"]), torch.randn(2, 7, 8), []
    model(x)
    model.heads, model.out = 4, nn.Linear(8, 3)
    assert_same(model(x), Operators.forward(model, x))
    model.drop.register_forward_hook(lambda module, args, out: seen.append(out.shape))
    model(x)
    assert seen == [(2, 4, 7, 7)] and "in some calls" in str(report(model))


def test_half_precision():
    model, x = Functions().eval(), torch.randn(2, 7, 8)
    expected = model(x, padding_mask())
    apply_passes(model, ["fuse_attention"])
    with torch.autocast(device_type()):
        assert_same(model(x, padding_mask()).float(), expected, 3e-2)
    assert_same(model.bfloat16()(x.bfloat16(), padding_mask()).float(), expected, 3e-2)


def relu_to_gelu(graph, root):
    nodes = [node for node in graph.nodes if fx.operation(node) == "relu"]
    for node in nodes:
        node.op, node.target, node.args, node.kwargs = (
            "call_function",
            F.gelu,
            (fx.argument(node, 0, "input"),),
            {},
        )
    return bool(nodes)


@dataclass(frozen=True)
class Smooth(Pass):
    def plan(self, plan):
        fx.rewrite_forward(plan, "", relu_to_gelu)


class Spellings(nn.Module):
    def forward(self, x, gain=1):
        return [x.relu() + torch.relu(input=x) + F.relu(x) * gain]


def test_a_users_own_graph_pass():
    x = torch.randn(5)
    assert_same(fx.trace(Spellings(), x, gain=2)([x])[0], 4 * x.relu())
    out = apply_passes(Spellings(), [Smooth()])(x, gain=3)
    assert type(out) is list
    assert_same(out[0], 5 * F.gelu(x))


def test_another_thread_sees_nothing_of_a_trace():
    other, x, seen = nn.Linear(8, 8), torch.randn(2, 7, 8), []

    def look():
        shared = builtins.isinstance, sys.modules["math"].sqrt, nn.Module.__call__
        seen.append((*shared, type(other(x)), type(model.temperature)))
        seen.append(torch.rand(1).item())

    class Pausing(Operators):
        def attend(self, *args):
            with ThreadPoolExecutor(1) as thread:
                thread.submit(look).result()
            return super().attend(*args)

    model = Pausing().eval()
    look()
    graph = fx.trace(model, x)
    look()
    assert seen[0] == seen[2] and len({*seen[1::2]}) == 3
    assert_same(graph([x]), model(x))


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(3, 3), function
        self.listed, self.bound, self.closure = [self.linear], self.project, lambda: self.linear

    def project(self, x):
        return self.linear(x)

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda self, x: self.listed[0](x) + self.bound(x) * self.linear.bias, None),
        (lambda self, x: x + isinstance(x, torch.Tensor) + torch.is_tensor(x) + isinstance(x, tuple), None),
        (lambda self, x: x + isinstance(x + 1, torch.Tensor), "type of a computed value"),
        (lambda self, x: x + isinstance(x.mT, torch.Tensor), "type of a computed value"),
        (lambda self, x: self.closure()(x), "calls a module"),
        (lambda self, x: x + 2 * self.closure().bias, "computes with a weight"),
        (lambda self, x: x + torch.rand(3), "random numbers"),
        (lambda self, x: self.listed.append(x), "changes the module's state"),
    ],
)
def test_a_trace_equals_the_code_or_is_refused(function, reason):
    model, x, state = Calling(function), torch.randn(2, 3), torch.get_rng_state()
    if reason:
        with pytest.raises(fx.TraceError, match=reason):
            fx.trace(model, x)
    else:
        graph = fx.trace(model, x)
        nn.init.ones_(model.linear.bias)
        assert_same(graph([x]), model(x))
    assert state.equal(torch.get_rng_state()) and len(model.listed) == 1 and sys.getprofile() is None


def test_a_query_whose_scores_are_wiped_out_keeps_its_gradient():
    class Additive(Attention):
        def attend(self, q, k, v, mask):
            return (q @ k.mT + mask).softmax(-1) @ v

    model, kept = Additive(), torch.arange(7) < 4
    inputs = [torch.randn(2, 7, 8)]
    mask = {"mask": torch.zeros(7, 7).masked_fill(~(kept[:, None] & kept), -1e9)}
    expected = outputs_and_gradients(model, inputs, **mask)
    assert_same_run(outputs_and_gradients(apply_passes(model, ["fuse_attention"]), inputs, **mask), expected)
