"""``fx.replace_pattern``."""

import copy
import pickle
import re
from collections import OrderedDict
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, assert_same_run, outputs_and_gradients
from support.rewrites import Code, Swap, conv_block, operators
from torch import nn

from surgery import apply_passes, fx, report, undo


def relu(x):
    return x.relu()


def swish(x):
    return x * x.sigmoid()


@pytest.mark.parametrize("pattern", [relu, torch.relu, F.relu, nn.ReLU(), nn.ReLU(inplace=True)])
@pytest.mark.parametrize("replacement", [F.gelu, nn.GELU(), partial(F.gelu, approximate="none")])
def test_every_spelling_matches_every_other(pattern, replacement):
    def spellings(x, module):
        return torch.stack([x.relu(), torch.relu(input=x), F.relu(x, False), module(x), (x + 0).relu_()])

    model, x = apply_passes(Code(spellings, nn.ReLU()), [Swap(pattern, replacement)]), torch.randn(6)
    assert_same(model(x), F.gelu(x).expand(5, 6))


@pytest.mark.parametrize(
    ("pattern", "same", "other"),
    [
        (lambda x: F.softmax(x, dim=1), lambda x: x.softmax(1), lambda x: x.softmax(0)),
        (
            lambda x: nn.functional.leaky_relu(x),
            lambda x: F.leaky_relu(x, 0.01),
            lambda x: F.leaky_relu(x, 0.2),
        ),
        (lambda x: x.mean(1, True), lambda x: torch.mean(x, dim=(1,), keepdim=True), lambda x: x.mean(1)),
        (lambda x: x.std(dim=1), lambda x: torch.std(x, 1), lambda x: x.std(True)),
        (lambda x: x.permute(1, 0), lambda x: torch.permute(x, dims=[1, 0]), lambda x: x.permute(0, 1)),
        (swish, lambda x: torch.mul(F.sigmoid(x), other=x), lambda x: x * x.exp().sigmoid()),
        (lambda x: x - 1, lambda x: x.sub(1, alpha=1), lambda x: 1 - x),
        (lambda x: x + 1, lambda x: 1 + x, lambda x: torch.add(x, 1, alpha=2)),
        (lambda x: x * 2, lambda x: x.multiply(2), lambda x: x[: x.size(0) * 2]),
        (lambda x: x[:, 1:], lambda x: x[:, 1:], lambda x: x[:, 2:]),
        (
            lambda x: torch.where(x > 0, x, 0),
            lambda x: x.where(x.gt(0), 0),
            lambda x: torch.where(x > 0, 0, x),
        ),
    ],
)
def test_arguments_are_compared_by_meaning(pattern, same, other):
    swap, x = Swap(pattern, torch.cos), torch.randn(3, 3)
    assert_same(apply_passes(Code(same), [swap])(x), x.cos())
    with pytest.raises(ValueError, match="matched nothing"):
        apply_passes(Code(other), [swap])


def test_a_variable_takes_a_constant_or_a_layers_weight():
    swap = Swap(lambda x, w, b, slope: F.leaky_relu(F.linear(x, w, b), slope), lambda x, w, b, s: x @ w.T * s)
    model, x = nn.Sequential(nn.Linear(3, 4, bias=False), nn.LeakyReLU(0.25, inplace=True)), torch.randn(2, 3)
    apply_passes(model, [swap])
    nn.init.normal_(model[0].weight)
    assert_same(model(x), model[0](x) / 4)


def test_only_the_innermost_module_around_a_match_is_rewritten():
    halves = Code(lambda x: (x, x.sigmoid())), Code(lambda pair: pair[0] * pair[1])
    model = nn.Sequential(
        nn.Sequential(*halves, nn.Tanh()), Code(swish), Code(lambda x: x if x.sum() else -x)
    )
    reference, x = copy.deepcopy(model), torch.randn(5)
    (entry,) = report(apply_passes(model, [Swap(swish, F.silu)])).passes
    assert list(entry.matched) == ["0.forward", "1.forward"] and "control flow" in entry.skipped["2"]
    assert [node.target for node in fx.trace(model[0], x).graph.nodes][2:-1] == [F.silu, "module.2"]
    assert_same(model(x), reference(x))
    assert operators(model, x)["silu"] == 2 and not operators(undo(model), x)["silu"]


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain


def test_the_weights_and_layers_of_a_module_stand_for_the_models():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Dropout(), Norm()).eval(), torch.randn(2, 3)
    reference = copy.deepcopy(model)
    reference[1] = nn.GELU()
    before, after = (nn.Sequential(nn.Linear(1, 1), act, nn.Dropout()) for act in (nn.ReLU(), nn.GELU()))
    apply_passes(model, [Swap(before, after), Swap(Norm(), lambda x, gain: F.rms_norm(x, (4,), gain, 1e-6))])
    assert operators(model, x)["rms_norm"] == 1 and model.state_dict().keys() == reference.state_dict().keys()
    for training in False, True:
        runs = []
        for each in model, reference:
            torch.manual_seed(0)
            runs.append(outputs_and_gradients(each.train(training), [x]))
        assert_same_run(*runs)


def test_a_write_in_place_is_still_seen():
    def reads_afterwards(x, activation):
        y = 2 * x
        activation(y[:3])
        return y

    model, x = Code(reads_afterwards, nn.ReLU(inplace=True)), torch.randn(6)
    reference = Code(lambda x: torch.cat([F.gelu(2 * x[:3]), 2 * x[3:]]))
    apply_passes(model, [Swap(relu, F.gelu)])
    assert_same_run(outputs_and_gradients(model, [x]), outputs_and_gradients(reference, [x]))


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (lambda x: (gate := x.sigmoid()) * x + gate, "used elsewhere too"),
        (lambda x: (gate := x.sigmoid(), x.add_(1), gate * x)[2], "in the middle"),
        (lambda x: x * x.sigmoid_(), "modifies a tensor"),
    ],
)
def test_a_match_that_would_change_the_result_is_refused(code, reason):
    with pytest.raises(ValueError, match=f"(?s)matched nothing.*{reason}"):
        apply_passes(Code(code), [Swap(swish, F.silu)])


def test_later_changes_to_an_entered_child_count():
    model, x = nn.Sequential(Code(torch.sigmoid), nn.Tanh()), torch.randn(4)
    apply_passes(model, [Swap(lambda x: x.sigmoid().tanh(), torch.cos)])
    assert_same(model(x), x.cos())
    with model[0].register_forward_hook(lambda *args: args[2] + 1):
        assert_same(model(x), (x.sigmoid() + 1).tanh())
    with nn.modules.module.register_module_forward_hook(lambda *args: args[2] + 1):
        assert_same(model(x), (x.sigmoid() + 1).tanh() + 2)
    assert_same(model(x), x.cos())
    model[0].function = torch.exp
    assert_same(model(x), x.exp().tanh())


def test_rules_stack_and_survive_copies():
    model, x = nn.Sequential(Code(swish), nn.ReLU()), torch.randn(4)
    apply_passes(model, [Swap(swish, F.silu), Swap(nn.Sequential(nn.SiLU(), nn.ReLU()), torch.exp)])
    apply_passes(model, [Swap(torch.exp, torch.cos)])
    for twin in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same(twin(x), x.cos())
        assert twin is model or undo(twin)(x).equal(swish(x).relu())


def test_a_rule_on_a_child_is_undone_under_a_later_one():
    model, x = nn.Sequential(Code(lambda x: x.relu().exp())), torch.randn(4)
    apply_passes(model[0], [Swap(relu, torch.sin)])
    assert_same(apply_passes(model, [Swap(torch.exp, torch.cos)])(x), x.sin().cos())
    undo(model[0])
    assert_same(model(x), x.relu().cos())


def test_a_replacement_is_not_matched_again_and_need_not_be_traceable():
    model, x = Code(lambda x: x.exp().exp().exp()), torch.rand(4) / 4
    apply_passes(model, [Swap(lambda x: x.exp().exp(), lambda x: (-x).exp())])
    assert_same(model(x), (-x).exp().exp())
    model = apply_passes(Code(relu), [Swap(relu, lambda x: x if x.sum() > 0 else -x)])
    assert_same(model(-x), x)


def test_exclude_keeps_a_match_out_of_a_child():
    model, x = nn.Sequential(nn.Sigmoid(), nn.Tanh(), nn.Sigmoid(), nn.Tanh()), torch.randn(4)
    apply_passes(model, [Swap(lambda x: x.sigmoid().tanh(), torch.cos, exclude="3")])
    assert_same(model(x), x.cos().sigmoid().tanh())


class Doubling(nn.Identity):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize(
    ("code", "child", "reason"),
    [
        (lambda x, child: child(x.relu()), Doubling(), "__call__ of its own"),
        (lambda x, child: (child(xs := [x.relu()]), xs)[1], Code(list.pop), "passes a list"),
        (lambda x, _: type("Output", (dict,), {})(y=x.relu()), nn.Identity(), "plain container"),
    ],
)
def test_code_that_a_graph_would_change_is_left_alone(code, child, reason):
    with pytest.raises(ValueError, match=reason):
        apply_passes(Code(code, child), [Swap(relu, F.gelu)])


def test_a_childs_none_is_not_mistaken_for_a_value():
    def code(x, child):
        extra = child(x)
        return OrderedDict(y=x.relu()) if extra is None else OrderedDict(y=x.relu(), extra=extra)

    model = apply_passes(Code(code, Code(lambda x: x if x.sum() > 0 else None)), [Swap(relu, F.gelu)])
    assert type(model(torch.ones(2))) is OrderedDict
    with pytest.raises(RuntimeError, match="returned None for 'extra'"):
        model(-torch.ones(2))


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("relu", relu, "pattern must be a function or a module"),
        (relu, nn.GELU, "replacement must be a function or a module"),
        (relu, lambda x, y: x, r"replacement must take \(x\)"),
        (relu, nn.PReLU(), "'weight' .* is not in the pattern"),
        (lambda x: x, relu, "compute and return one value"),
        (lambda x: (x.relu(), x.exp()), relu, "compute and return one value"),
        (lambda x, y: x.relu(), torch.add, "does not depend on 'y'"),
        (lambda x: x.relu() if x.sum() else x, relu, "pattern can't be traced"),
    ],
)
def test_a_bad_rule_is_refused(pattern, replacement, message):
    model = Code(relu)
    with pytest.raises((TypeError, ValueError), match=message):
        apply_passes(model, [Swap(pattern, replacement)])
    assert "forward" not in vars(model)


def test_the_example_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/extending/writing-a-pass.md").read_text()
    (source,) = (x for x in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "class FoldNorms" in x)
    exec(source, variables := {"__name__": "__main__"})
    reference, x = nn.Sequential(conv_block(), conv_block()).eval(), torch.randn(2, 4, 5, 5)
    reference[1][0].bias = None
    model = apply_passes(copy.deepcopy(reference), [variables["FoldNorms"]()])
    assert not operators(model, x)["batch_norm"]
    for training in False, True:
        assert_same_run(*(outputs_and_gradients(each.train(training), [x]) for each in (model, reference)))
