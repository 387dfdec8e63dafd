"""``fuse_attention`` and the fx helpers."""

import copy
import math
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, assert_same_run, check_passes, device_type, outputs_and_gradients
from torch import nn
from torch.overrides import TorchFunctionMode

from surgery import Pass, apply_passes, fx, report, undo


class Attention(nn.Module):
    """Projects to (batch, heads, tokens, features), and leaves the rest to a subclass."""

    def __init__(self):
        super().__init__()
        self.heads, self.qkv, self.out = 2, nn.Linear(8, 24), nn.Linear(8, 8)
        self.drop, self.softmax = nn.Dropout(0.25), nn.Softmax(-1)
        self.temperature = nn.Parameter(torch.rand(2, 1, 1) + 0.5)
        self.register_buffer("causal", torch.ones(16, 16).tril())

    def forward(self, x, mask=None):
        batch, tokens, width = x.shape
        q, k, v = self.qkv(x).reshape(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        return self.out(self.attend(q, k, v, mask).transpose(1, 2).reshape(batch, tokens, width))


class Operators(Attention):
    def attend(self, q, k, v, mask):
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
        if mask is not None:
            scores = scores.masked_fill(mask == 0, -1e9)
        return self.drop(scores.softmax(dim=-1)) @ v


class Functions(Attention):
    def attend(self, q, k, v, mask):
        scores = torch.matmul(q * 0.5, k.permute(0, 1, 3, 2))
        if isinstance(mask, torch.Tensor):
            scores = scores + (~mask).to(scores.dtype) * -30.0
        weights = F.softmax(scores, dim=3, dtype=torch.float32).to(q.dtype)
        return torch.matmul(F.dropout(weights, 0.1, self.training), v)


class InPlace(Attention):
    def attend(self, q, k, v, mask):
        scores = q.matmul(k.mT)
        scores *= self.temperature
        tokens = scores.size(-1)
        scores.masked_fill_(self.causal[:tokens, :tokens] == 0, float("-inf"))
        return self.softmax(scores).matmul(v)


class Einsum(Attention):
    def attend(self, q, k, v, mask):
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        scores = torch.einsum("b i h d, b j h d -> b h i j", q, k) * 0.3
        if mask is not None:
            scores = torch.where(mask, scores, -torch.finfo(torch.float32).max)
        return torch.einsum("bjhd,bhij->bihd", v, torch.softmax(scores.float(), -1)).transpose(1, 2)


class Batched(Attention):
    def attend(self, q, k, v, mask):
        flat = [t.flatten(0, 1) for t in (q, k, v)]
        scores = torch.baddbmm(flat[0].new_empty(1), flat[0], flat[1].transpose(1, 2), beta=0, alpha=0.5)
        return torch.einsum("...ij,...jd->...id", scores.softmax(-1), flat[2]).view(q.shape)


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


def padding_mask():
    """The second sample's last query sees no key at all."""
    mask = (torch.arange(7) < torch.tensor([7, 4])[:, None])[:, None, None].repeat(1, 1, 7, 1)
    mask[1, :, -1] = False
    return mask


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


@pytest.mark.ranks(3)
@pytest.mark.parametrize("sharding", ["ulysses", "ring"])
def test_fused_attention_is_resharded(sharding):
    for cls in Operators, InPlace, Einsum, Batched:
        check_passes(
            cls().eval(), ["fuse_attention", sharding], torch.randn(2, 7, 8), kwargs={"mask": padding_mask()}
        )
    with pytest.raises(ValueError, match="fuse_attention must be applied before"):
        apply_passes(Operators(), [sharding, "fuse_attention"])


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
