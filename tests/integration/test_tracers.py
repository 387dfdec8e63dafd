"""What torch.fx, ``torch.export`` and ``torch.compile`` see of a rewritten model."""

import copy
import pickle
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, assert_same_run, outputs_and_gradients
from support.fuse_attention import Operators, padding_mask
from support.rewrites import Code, Swap, conv_block, operators, trained
from torch import nn
from torch._dynamo.testing import CompileCounter

from surgery import Pass, apply_passes, fx, undo

TRACERS = {
    "trace": lambda model, x: lambda y, graph=fx.trace(model, x): graph([y]),  # noqa: B008
    "symbolic_trace": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@dataclass(frozen=True)
class Shift(Pass):
    kind: Any
    by: int = 1

    def plan(self, plan):
        for path in plan.find(self.kind):
            plan.wrap(path, lambda method, *args, **kwargs: 2 * method(*args, **kwargs) + self.by)


class Activation(nn.Module):
    def forward(self, x):
        return torch.relu(x)


TO_GELU = Swap(torch.relu, F.gelu)


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("cls", [Activation, nn.ReLU])
@pytest.mark.parametrize("is_root", [True, False], ids=["root", "child"])
def test_a_trace_shows_the_rewrites(tracer, cls, is_root):
    x, y = torch.randn(2, 3, 5)
    for passes, expected in [
        ([TO_GELU], F.gelu(y)),
        ([TO_GELU, Swap(F.gelu, torch.cos)], y.cos()),
        ([Shift(cls), Shift(cls, 3)], 4 * y.relu() + 5),
        ([Shift(cls), TO_GELU], 2 * F.gelu(y) + 1),
    ]:
        model = apply_passes(cls() if is_root else nn.Sequential(cls()), passes)
        traced = TRACERS[tracer](model, x)
        assert_same(model(y), expected)
        if is_root or tracer != "trace":  # which calls the children
            undo(model)
        assert_same(traced(y), expected)
        assert_same(TRACERS[tracer](undo(model), x)(y), y.relu())


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_shows_a_match_across_modules(tracer):
    reference, x = conv_block(), torch.randn(2, 4, 5, 5)
    traced = TRACERS[tracer](apply_passes(copy.deepcopy(reference), ["fuse_conv_bn"]), x)
    assert_same(traced(x), reference(x))
    assert not operators(traced, x)["batch_norm"]


def test_a_symbolic_trace_can_be_pickled():
    model, x = apply_passes(conv_block(), ["fuse_conv_bn"]), torch.randn(2, 4, 5, 5)
    assert_same(pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model)))(x), model(x))


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_constant_of_the_code_outlasts_the_trace(tracer):
    model, x = apply_passes(Code(lambda x: x.relu() + torch.arange(3) * 2), [TO_GELU]), torch.randn(3)
    for function in TRACERS[tracer](model, x), TRACERS[tracer](model, x), model:
        assert_same(function(x), F.gelu(x) + torch.arange(3) * 2)


def test_a_wrapped_layer_that_cannot_be_entered_is_called():
    model, x = apply_passes(conv_block(), [Shift(nn.BatchNorm2d)]), torch.randn(2, 4, 5, 5)
    assert_same(torch.fx.symbolic_trace(model)(x), model(x))


def test_the_signature_of_a_rewritten_root():
    class Scaled(nn.Module):
        def forward(self, x, mask=None, *, gain=2):
            return x.relu() * gain if mask is None else x.relu() * mask

    class Open(nn.Module):
        def forward(self, x, **options):
            return x.relu()

    model, x = apply_passes(Scaled(), [TO_GELU]), torch.randn(3)
    assert_same(torch.fx.symbolic_trace(model, {"mask": None})(x, None, gain=3), 3 * F.gelu(x))
    with pytest.raises(fx.TraceError, match=r"surgery\.export"):
        torch.fx.symbolic_trace(apply_passes(Open(), [TO_GELU]))


def test_built_in_passes_on_one_rank():
    model, x = conv_block(), torch.randn(2, 4, 5, 5)
    for tracer in "trace", "symbolic_trace":
        assert_same(TRACERS[tracer](apply_passes(copy.deepcopy(model), ["patch_conv3d"]), x)(x), model(x))
        with pytest.raises(fx.TraceError, match=r"what fold_padding does\. Use surgery\.export"):
            TRACERS[tracer](apply_passes(copy.deepcopy(model), ["fold_padding"]), x)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_with_a_dynamic_batch(strict):
    model, x = apply_passes(conv_block(), ["fuse_conv_bn"]), torch.randn(5, 4, 5, 5)
    program = torch.export.export(
        model, (x[:2],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}], strict=strict
    )
    assert_same(program.module()(x), model(x))


def test_a_compiled_model_is_one_graph_that_follows_its_settings():
    reference, x = nn.Sequential(conv_block(), conv_block()).eval(), torch.randn(2, 4, 5, 5)
    model, counter = apply_passes(copy.deepcopy(reference), ["fuse_conv_bn", TO_GELU]), CompileCounter()
    reference[0][1][1] = reference[1][1][1] = nn.GELU()
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for change, graphs in [
        (nn.Module.eval, 1),
        (nn.Module.train, 2),
        (nn.Module.eval, 2),
        (lambda m: m[0][1].add_module("1", nn.Tanh()), 3),
    ]:
        change(model), change(reference)
        assert_same(compiled(x), reference(x))
        assert counter.frame_count == graphs


def test_compiled_blocks_share_a_graph_only_if_their_code_is_the_same():
    functions = [lambda x: x.relu().sin()] * 3 + [lambda x: x.relu().cos()]
    model, x = apply_passes(nn.Sequential(*map(Code, functions)), [TO_GELU]), torch.randn(4)
    outer, counter = [Code(lambda x, block: block(x) + 1, block) for block in model], CompileCounter()
    for block in outer:
        assert_same(torch.compile(block, backend=counter, fullgraph=True)(x), block(x))
    assert counter.frame_count == 2


def test_compiled_attention():
    reference, x = nn.ModuleList([Operators()]).eval(), torch.randn(2, 7, 8)
    model = apply_passes(copy.deepcopy(reference), ["fuse_attention"])
    compiled = torch.compile(lambda *args: model[0](*args), backend="aot_eager", fullgraph=True)
    for args in (x,), (x, padding_mask()):
        assert_same(compiled(*args), reference[0](*args))


def test_monais_unet():
    nets = pytest.importorskip("monai.networks.nets")
    reference = trained(nets.UNet(3, 1, 2, (2, 4, 8), (2, 2), num_res_units=2, norm="batch"))
    model, x = apply_passes(copy.deepcopy(reference), ["fuse_conv_bn"]), torch.randn(1, 1, 8, 8, 8)
    assert operators(reference, x)["batch_norm"] == 9 and not operators(model, x)["batch_norm"]
    assert_same_run(outputs_and_gradients(model, [x]), outputs_and_gradients(reference, [x]))
