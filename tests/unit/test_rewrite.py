"""The registry, and the edits that a user's own pass can make."""

import inspect
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Literal
from unittest.mock import patch

import pytest
import torch
from torch import nn

from surgery import Pass, PatchConv3d, apply_passes, list_passes, register_pass, report, undo
from surgery.registry import names
from surgery.sharding.plan import RULES, rule


@pytest.fixture(autouse=True)
def registry(monkeypatch):
    monkeypatch.setattr(names, "_registered", dict(names._registered))
    for name, cls in ("gelu", Gelu), ("scale", Scale), ("broken", Broken):
        register_pass(name, cls)


@dataclass(frozen=True)
class Gelu(Pass):
    approximate: Literal["none", "tanh"] = "none"

    def plan(self, plan):
        for path in plan.find(nn.ReLU):
            plan.replace(path, nn.GELU(self.approximate))


@dataclass(frozen=True)
class Scale(Pass):
    after = ("gelu",)
    conflicts = ("vae_tile",)

    factor: float = 2.0
    method: str = "forward"

    def plan(self, plan):
        plan.wrap(self.method, lambda method, *args: method(*args) * self.factor)


@dataclass(frozen=True)
class Broken(Pass):
    def plan(self, plan):
        plan.configure("", lambda: setattr(plan.model, "flag", 1))
        plan.wrap("forward", lambda method, x: None)
        plan.configure("", lambda: 1 / 0)


def build():
    relu = nn.ReLU()
    inner = nn.Sequential(nn.Conv3d(1, 1, 1), nn.ReLU(), relu)
    model = nn.Sequential()
    for name, module in {"first": relu, "block": inner, "last": relu}.items():
        model.add_module(name, module)
    return model


def state(model):
    return [
        (path, module, type(module), dict(vars(module)))
        for path, module in model.named_modules(remove_duplicate=False)
    ]


def test_passes_compose_and_are_undone():
    model, x = build(), torch.randn(1, 1, 2, 2, 2)
    before, expected = state(model), model(x)
    assert apply_passes(model, ["patch_conv3d", Gelu("tanh"), ("scale", {"factor": 3})]) is model
    plain = nn.Sequential(nn.GELU("tanh"), model.block[0], *[nn.GELU("tanh")] * 3)
    torch.testing.assert_close(model(x), 3 * plain(x))
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    assert [entry.name for entry in report(model).passes] == ["patch_conv3d", "gelu", "scale"]
    assert state(undo(model)) == before and torch.equal(model(x), expected)
    assert str(report(undo(model))) == "no passes applied"


def test_a_swap_keeps_sharing_hooks_and_mode():
    model, seen = build().eval(), []
    handle = model.first.register_forward_hook(lambda module, *_: seen.append(type(module)))
    apply_passes(model, ["gelu"])(x := torch.randn(1, 1, 1, 1, 1))
    assert model.first is model.last is model.block[2] and not model.first.training
    assert seen == [nn.GELU] * 3
    handle.remove()
    undo(model.train())(x)
    assert len(seen) == 3 and model.first.training


@dataclass(frozen=True)
class Bypass(Pass):
    def plan(self, plan):
        plan.replace("block", nn.Identity())
        plan.wrap("block.forward", lambda method, x: method(x) + 1)


def test_a_swapped_out_module_comes_back_as_it_should():
    model = build()
    apply_passes(model.block, ["patch_conv3d"])
    assert apply_passes(model, [Bypass()])(torch.tensor(2.0)) == 3
    undo(model.eval())
    assert type(model.block[0]) is nn.Conv3d and not any(module.training for module in model.modules())


def test_the_root_can_be_swapped():
    model = nn.ReLU()
    assert type(apply_passes(model, ["gelu", "scale"])) is nn.GELU and model(torch.tensor(10.0)) == 20
    assert type(undo(model)) is nn.ReLU and vars(model).keys() == vars(nn.ReLU()).keys()


@pytest.mark.parametrize(
    ("options", "swapped"),
    [
        ({"include": "block.1"}, ["block.1"]),
        ({"include": "b*", "exclude": "last"}, ["block.1"]),
        ({"include": ["first"]}, ["first"]),
        ({"include": lambda path, module: path.endswith("1")}, ["block.1"]),
        ({"exclude": [nn.Conv3d, "*.1"]}, ["first"]),
    ],
)
def test_include_and_exclude(options, swapped):
    (entry,) = report(apply_passes(build(), [("gelu", options)])).passes
    assert list(entry.matched) == swapped
    assert {*entry.matched, *entry.skipped} == {"first", "block.1"}


@pytest.mark.parametrize(
    ("passes", "error", "message"),
    [
        (["gelu", "patch_conv"], ValueError, "unknown pass 'patch_conv'. Did you mean 'patch_conv3d'"),
        ([" Patch_Conv3D"], ValueError, "Did you mean 'patch_conv3d'"),
        ([("gelu", {"aproximate": "tanh"})], ValueError, "for gelu. Did you mean 'approximate'"),
        ([("gelu", {"approximate": "tan"})], ValueError, "Did you mean 'tanh'"),
        ([("scale", {"factor": "2"})], TypeError, "'factor' of scale must be float"),
        ([Scale(factor=True)], TypeError, "must be float"),
        ([("gelu", {"include": 3})], TypeError, "a module type, a glob"),
        ([("patch_conv3d", {"methods": "forward"})], TypeError, "'methods'"),
        (["gelu", ("scale", {"exclude": "blok"})], ValueError, "Did you mean 'block'"),
        (["gelu", ("scale", {"method": "blck.forward"})], ValueError, "Did you mean 'block'"),
        (["scale", "gelu"], ValueError, "gelu must be applied before scale"),
        (["vae_tile", "scale"], ValueError, "vae_tile conflicts with scale"),
        (["gelu", "gelu"], ValueError, "already applied"),
        (["gelu", Gelu("tanh")], ValueError, "gelu matched nothing in Sequential"),
        (["patch_conv3d", "gelu", "broken"], ZeroDivisionError, "division"),
        ([], ValueError, "empty"),
        ([3], TypeError, "a pass is a name"),
        ({"gelu"}, TypeError, "a list of passes"),
        ({"block": ["gelu"], "frist": ["gelu"]}, ValueError, "Did you mean 'first'"),
        ({"block": ["gelu"], "first": ["patch_conv3d"]}, ValueError, "matched nothing in ReLU"),
    ],
)
def test_a_call_that_fails_names_the_cause_and_changes_nothing(passes, error, message):
    model = build()
    before = state(model)
    with pytest.raises(error, match=message):
        apply_passes(model, passes)
    assert state(model) == before


def test_order_holds_across_calls():
    model = apply_passes(build(), "scale")
    with pytest.raises(ValueError, match="before scale"):
        apply_passes(model, ["gelu"])
    assert len(report(model).passes) == 1


def test_paths_into_any_object():
    pipe = SimpleNamespace(vae=build(), parts={"a": [build()]})
    with pytest.raises(TypeError, match="by path"):
        apply_passes(pipe, ["gelu"])
    apply_passes(pipe, {"vae": ["patch_conv3d"], "parts.a.0.block": ["gelu"]})
    assert isinstance(pipe.vae.block[0], PatchConv3d)
    assert [entry.target for entry in report(pipe).passes] == ["vae", "parts.a.0.block"]
    assert not report(undo(pipe)).passes and vars(pipe).keys() == {"vae", "parts"}
    assert type(pipe.parts["a"][0].block[1]) is nn.ReLU


def test_undo_below_another_librarys_wrapper():
    model = apply_passes(nn.Identity(), ["scale"])
    inner = model.forward
    model.forward = lambda x: inner(x) + 1
    assert undo(model)(torch.tensor(5.0)) == 6


def test_a_named_list_is_a_pass():
    register_pass("both", ["gelu", ("scale", {"factor": 3})])
    model = apply_passes(nn.Sequential(nn.ReLU()), [("both", {"approximate": "tanh"})])
    assert model[0].approximate == "tanh" and model(torch.tensor(10.0)) == 30
    register_pass("loop", ["gelu", "loop"])
    with pytest.raises(ValueError, match="contains itself"):
        apply_passes(model, ["loop"])


def test_registration():
    assert {"patch_conv3d", "vae_tile", "gelu"} <= set(list_passes())
    assert register_pass("gelu")(Gelu) is Gelu
    with pytest.raises(ValueError, match="registered already"):
        register_pass("gelu", Scale)
    register_pass("gelu", Scale, overwrite=True)
    with pytest.raises(TypeError, match="takes a name first"):
        register_pass(Gelu)
    with pytest.raises(TypeError, match=r"subclass of surgery\.Pass"):
        register_pass("other", int)
    with pytest.raises(TypeError, match="needs @dataclass"):

        @register_pass("other")
        class Undecorated(Gelu):
            size: int = 1


def test_a_pass_from_another_package(tmp_path, monkeypatch):
    (tmp_path / "their_passes.py").write_text("NAMED_LIST = ['gelu']\n")
    (info := tmp_path / "their_passes-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: their-passes\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[surgery.passes]\ntheirs = their_passes:NAMED_LIST\nlost = no_such:x\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert {"theirs", "lost"} <= set(list_passes())
    assert type(apply_passes(build(), ["theirs"]).first) is nn.GELU
    with pytest.raises(ImportError, match="'lost' could not be loaded from no_such:x"):
        apply_passes(build(), ["lost"])


def test_a_rule_may_be_defined_again_but_not_replaced():
    def operation():
        pass

    with patch.dict(RULES):
        for answer in 1, 2:
            rule(operation)(lambda call, answer=answer: answer)
        assert RULES[operation](None) == 2
        with pytest.raises(ValueError, match="already has the rule"):
            rule(operation)(operation)
