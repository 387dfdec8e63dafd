"""What a graph takes, gives and refuses, in one process."""

import copy
import ctypes
import inspect
import pickle
import random
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, counted, inferred
from stacks import Stack
from torch import fx, nn
from torch.testing._internal.two_tensor import TwoTensor

import surgery
from examples import Decoder, example_input
from surgery._torch.bindings import bindings
from surgery._torch.subclasses import guard_data_assignment

aten = torch.ops.aten


class Then(nn.Module):
    """A linear layer, then ``function(self, y, *others)``."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.linear, self.function = nn.Linear(4, 4), function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, *others):
        return self.function(self, self.linear(x), *others)


def check(model, *inputs):
    graph = surgery.export(model, inputs)
    for _ in range(2):
        inputs = [torch.randn_like(x) for x in inputs]
        assert_same(graph(*inputs), inferred(model, *inputs))
    return graph


def targets(graph):
    return [node.target for node in graph.graph.nodes if node.op == "call_function"]


def test_it_holds_whole_operators_and_the_models_own_parameters():
    model = Then(lambda m, y: F.dropout(y.detach().contiguous().to(y.dtype), training=False).relu())
    graph = check(model, torch.randn(3, 4))
    assert targets(graph) == [aten.linear.default, aten.relu.default]
    assert graph.linear.weight is model.linear.weight
    linear = next(node for node in graph.graph.nodes if node.target is aten.linear.default)
    assert list(linear.meta["nn_module_stack"].values()) == [("", Then), ("linear", nn.Linear)]
    text = graph.print_readable(print_output=False)
    assert 'linear: "f32[3, 4]"' in text
    assert "test_export.py" in text


def test_further_passes():
    model, x = Stack(1, dim=8, heads=2), torch.randn(2, 3, 5)
    graph, expected = surgery.export(model, x), inferred(model, x)
    compiled = torch.compile(graph, backend="aot_eager", fullgraph=True)
    for each in copy.deepcopy(graph), copy.copy(graph), fx.Transformer(graph).transform(), compiled:
        assert_same(each(x), expected)
        with pytest.raises(ValueError, match="x is a tensor of shape"):
            each(x[:1])
    assert_same(inferred(fx.Interpreter(graph).run, x), expected)
    assert_same(inferred(fx.symbolic_trace(graph), x), expected)
    assert counted(graph, x)[1] == counted(model, x)[1]

    for node in graph.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.target = torch.cos
    graph.recompile()
    assert not graph(x).allclose(expected)
    with pytest.raises(TypeError, match="can't be pickled"):
        pickle.dumps(graph)


def test_a_deep_copy_has_weights_of_its_own():
    model, x = Then(lambda m, y: y), torch.randn(3, 4)
    twin = copy.deepcopy(surgery.export(model, x))
    twin(x)
    model.double()
    twin.linear.bias = nn.Parameter(torch.ones(4))
    assert_same(twin(x), inferred(F.linear, x, twin.linear.weight, torch.ones(4)))


@dataclass
class Result:
    sample: torch.Tensor
    more: dict


class Rich(nn.Module):
    def __init__(self):
        super().__init__()
        self.graph = nn.Linear(4, 4)

    def decode(self, input, extras, scale=2.0, *, mask=None, **options):
        y = self.graph(input) * scale + extras["pair"][0] - extras["pair"][1]
        return Result(y, {"posterior": SimpleNamespace(mean=y + 1), "steps": 3, "input": input})


def test_it_is_called_like_the_method():
    pipeline, x = SimpleNamespace(vae=Rich()), torch.randn(3, 4)
    graph = surgery.export(pipeline, (x, {"pair": [x, x]}), {"a": 1, "b": 2}, "vae.decode")
    assert inspect.signature(graph.forward) == inspect.signature(pipeline.vae.decode)
    x, extras = torch.randn(3, 4), {"pair": list(torch.randn(2, 3, 4))}
    expected = pipeline.vae.decode(x, extras).sample.detach()
    for out in graph(x, extras, 2.0, a=1, b=2), graph(extras=extras, input=x, mask=None, b=2, a=1):
        assert type(out) is Result
        assert_same(out.sample, expected)
        assert_same(out.more["posterior"].mean, expected + 1)
        assert out.more["steps"] == 3
        assert out.more["input"] is x
        assert not out.sample.requires_grad
        assert not out.sample.is_inference()

    for args, kwargs, message in [
        ((x[:2], extras), {}, r"input is a tensor of shape \(2, 4\).*was a tensor of shape \(3, 4\)"),
        ((x.double(), extras), {}, "float64"),
        ((x.to("meta"), extras), {}, "on meta"),
        ((TwoTensor(x, x), extras), {}, "input is a TwoTensor"),
        ((x, extras, 3.0), {}, "scale is 3.0, but was not given"),
        ((x, extras), {"mask": x}, "mask is a tensor"),
        ((x, extras), {"a": True}, "a is True, but was 1"),
        ((x, {"pair": [x]}), {}, r"extras\['pair'\] is a list of length 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            graph(*args, **{"a": 1, "b": 2} | kwargs)
    with pytest.raises(RuntimeError, match="input requires a gradient"):
        graph(x.requires_grad_(), extras, a=1, b=2)


def test_other_strides_and_writes_to_inputs():
    model = Then(lambda m, y, z: y.view(-1) + z.add_(1).reshape(-1))
    graph = surgery.export(model, (torch.randn(3, 4), example := torch.zeros(3, 4)))
    assert not example.any()
    x = torch.randn(4, 3).t()
    for z in torch.zeros(5, 4)[2:], torch.zeros(3, 4):
        assert_same(graph(x, z), inferred(model, x, torch.zeros(3, 4)))
        assert z.eq(1).all()
        assert z._version
    with pytest.raises(ValueError, match="shares its memory"):
        graph(x, x)
    with pytest.raises(ValueError, match="needs the example's strides"):
        graph(x, torch.zeros(4, 3).t())


def filled(m, y):
    out = torch.tensor([1.0, 2.0, 3.0, 4.0])
    out[1:].add_(y[0, 1:])
    return out


def reshaped(m, y):
    twin = y.detach()
    return twin.unsqueeze_(0).transpose_(1, 2)[0] @ y


def assigned(m, y):
    guard_data_assignment()  # as any pass does
    y.data = y.data * 2
    return copy.deepcopy(y).add_(1) + y


@pytest.mark.parametrize(
    "function",
    [
        filled,
        reshaped,
        assigned,
        lambda m, y: torch.tensor([1.0, 2.0]),
        lambda m, y: y * torch.arange(4).sum().item() if torch.ones_like(y).all() else y,
        lambda m, y: y[:, torch.arange(4) % 2 == 0] + y[:, [1, 3]],
        lambda m, y: y.repeat_interleave(torch.tensor([1, 0, 2]), 0),
        lambda m, y: y.index_put_((y > 0,), torch.tensor(0.0)),
        lambda m, y: torch.view_as_real(torch.fft.fft(y).conj() * 1j) + y.max(1).indices[:, None, None],
        lambda m, y: torch.add(y, 1, out=torch.empty(0)),
        lambda m, y: torch.cat([y[-2:], y[5:], y[::2], y[-9:1]]),
    ],
)
def test_unusual_operations(function):
    graph = check(Then(function), x := torch.randn(3, 4))
    expected = graph(x).clone()
    graph(x).zero_()
    assert_same(graph(x), expected)
    assert not {aten.nonzero.default, aten.item.default, aten._local_scalar_dense.default} & {*targets(graph)}


def test_the_quick_bindings_take_the_arguments_of_the_schemas():
    for op, binding in bindings().items():
        assert op.overloadpacket.__name__.endswith(binding.__name__)
        assert not inspect.isfunction(binding)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, y: y if y.sum() > 0 else -y,
        lambda m, y: y * y.max().item(),
        lambda m, y: y * m.linear.weight[0].tolist()[0],
        lambda m, y: y * y.numpy().sum(),
        lambda m, y: y[y > 0],
        lambda m, y: y[y.argmax() % 3],
        lambda m, y: y[:, [y.argmax() % 4, 0]],
        lambda m, y: torch.where(y > 0),
        lambda m, y: y.unique(),
        lambda m, y: F.one_hot(y.argmax(1)),
        lambda m, y: y.repeat_interleave(y.argmax(1), 0),
        lambda m, y: y.tensor_split(y.argmax(1)[:1]),
        lambda m, y: torch.tensor([y[0, 0], y[0, 1]]),
        lambda m, y: torch.arange(y.argmax()),
        lambda m, y: y if torch.equal(y, y + 1) else -y,
        lambda m, y: y if torch.zeros(3, 4).copy_(y).any() else -y,
        lambda m, y: y if torch.rand(()) < 0.5 else -y,
    ],
)
def test_reading_values_names_the_line(function):
    line = function.__code__.co_firstlineno
    with pytest.raises(RuntimeError, match=rf'branches on the values.*\n.*test_export.py", line {line}\b'):
        surgery.export(Then(function), torch.randn(3, 4))
    assert not torch.compiler.is_compiling()


def test_a_check_that_the_compiler_would_skip_is_skipped():
    check(
        Then(lambda m, y: y if torch.compiler.is_compiling() or y.isfinite().all() else None), torch.randn(4)
    )


def unseen_copy(m, y):
    out = torch.empty_like(y)
    ctypes.memmove(out.untyped_storage().data_ptr(), y.untyped_storage().data_ptr(), y.nbytes)
    return out


def unseen_tensor(m, y):
    values = bytearray(ctypes.string_at(y.untyped_storage().data_ptr(), y.nbytes))
    return torch.frombuffer(values, dtype=y.dtype) + 1


@torch.enable_grad()
def differentiating(m, y):
    y = y.detach().requires_grad_()
    return torch.autograd.grad(y.sin().sum(), y)


@torch.library.custom_op("test_export::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, y: (y, y.data_ptr()), "takes the address"),
        (unseen_copy, "gives another result"),
        (unseen_tensor, "no torch operator has made"),
        (lambda m, y: positive(y), "register_fake"),
        (lambda m, y: y * random.random(), "Python's or NumPy's generator"),
        (lambda m, y: y + torch.randn(4, generator=torch.Generator()), "a generator of its own"),
        (lambda m, y: lambda: y, "returns a function"),
        (lambda m, y: y.resize_(2), "changes the memory"),
        (lambda m, y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)), "higher-order operator cond"),
        (differentiating, "runs a backward pass"),
        (lambda m, y: -y if torch.compiler.is_compiling() else y * y.isfinite().all().item(), "another path"),
    ],
)
def test_what_a_graph_cannot_hold(function, message):
    with pytest.raises(RuntimeError, match=message):
        surgery.export(Then(function), torch.randn(3, 4))


def test_random_numbers_on_one_rank():
    model, x = Then(lambda m, y: (torch.rand(3), F.dropout(y))[1]), torch.randn(9, 4)
    state = torch.get_rng_state()
    graph = surgery.export(model, x)
    assert torch.get_rng_state().equal(state)
    actual = [graph(x), graph(x)]
    torch.set_rng_state(state)
    for each in actual:
        assert_same(each, inferred(model, x))


def counting(m, y):
    m.state = (m.state or 0) + 1
    return y * 2 if m.state > 5 else y


def caching(m, y):
    if m.state is None:
        m.state = y
    return y + m.state


def accumulating(m, y):
    m.state = torch.zeros(()) if m.state is None else m.state + 1
    return y + m.state


def starting(m, y):
    is_first, m.state = m.state is None, "started"
    return y * is_first


@pytest.mark.parametrize("function", [counting, caching, accumulating, starting])
def test_state_between_calls_is_refused(function):
    model = Then(function, state=None)
    with pytest.raises(RuntimeError, match=r"keeps state .* in model\.state|different results"):
        surgery.export(model, torch.randn(3, 4))
    assert model.state is None


def test_a_cache_among_the_arguments_is_refused():
    cache = []
    with pytest.raises(RuntimeError, match="changes its argument others"):
        surgery.export(Then(lambda m, y, cache: cache.append(y) or y), (torch.randn(3, 4), cache))
    assert not cache


def test_state_that_does_not_matter():
    def stashing(m, y):
        m.table, m.latest = torch.arange(4.0) if m.table is None else m.table, [y]
        return y + m.table

    model = Then(stashing, table=None)
    graph = surgery.export(model, x := torch.randn(3, 4))
    assert model.table is None
    assert not hasattr(model, "latest")
    assert_same(graph(x + 1), inferred(model, x + 1))


def test_writes_to_buffers_go_into_the_graph():
    model = Then(lambda m, y: m.norm(y) + m.total.add_(y), norm=nn.BatchNorm1d(4), total=torch.zeros(3, 4))
    reference = copy.deepcopy(model)
    graph = surgery.export(model, torch.randn(3, 4))
    for x in torch.randn(2, 3, 4):
        assert_same(graph(x), inferred(reference, x))
    for actual, expected in zip(model.buffers(), reference.buffers()):
        assert_same(actual, expected)

    with pytest.raises(RuntimeError, match="branches on the values"):
        surgery.export(Then(lambda m, y: y * (int(m.n) + m.n.add_(1)), n=torch.zeros(())), torch.randn(4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.double(), "has changed its dtype"),
        (lambda m: setattr(m.linear.weight, "data", m.linear.weight.data.t()), "has changed"),
        (lambda m: setattr(m.linear, "bias", nn.Parameter(torch.ones(4))), "linear.bias has been replaced"),
        (lambda m: setattr(m, "linear", nn.Linear(4, 4)), "linear has been replaced"),
        (lambda m: setattr(m, "act", nn.Tanh()), "act has been replaced"),
        (lambda m: setattr(m, "table", torch.ones(4)), "table has been replaced"),
    ],
)
def test_a_model_that_has_changed_since(change, message):
    model = Then(lambda m, y: m.act(y) + m.table, act=nn.ReLU(), table=torch.zeros(4))
    graph = check(model, x := torch.randn(3, 4))
    model.linear.weight.data = torch.randn(4, 4)
    model.table += 1
    assert_same(graph(x), inferred(model, x))
    change(model)
    with pytest.raises(RuntimeError, match=message):
        graph(x)


def test_a_model_that_was_made_in_inference_mode():
    with torch.inference_mode(), torch.autocast(torch.empty(0).device.type, torch.bfloat16):
        model = Then(lambda m, y, z: m.norm(torch.einsum("ij,kj->ik", y, z).float()), norm=nn.BatchNorm1d(3))
        x = torch.randn(3, 4)
        assert_same(surgery.export(model, (x, x))(x, x), model(x, x), 0)


def test_autocast_is_that_of_the_export():
    model, x = Then(lambda m, y, z: torch.einsum("ij,kj->ik", y, z)), torch.randn(3, 4)
    autocast = torch.autocast(x.device.type, torch.bfloat16)
    exact = surgery.export(model, (x, x))
    with autocast:
        model(x, x)
        cast = surgery.export(model, (x, x))
        assert exact(x, x).dtype == torch.float32
    model.linear.weight.data.neg_()
    with autocast:
        expected = inferred(model, x, x)
    assert_same(cast(x, x), expected, 0)


@pytest.mark.parametrize("is_constant", [True, False])
def test_lazy_masks(is_constant):
    def attend(m, y, times):
        times = torch.arange(1024.0) if is_constant else times
        return F.scaled_dot_product_attention(*[y[None, None]] * 3, times[:, None] >= times)

    model, x = Then(attend), torch.randn(1024, 4)
    reference = copy.deepcopy(model)
    graph = surgery.export(surgery.apply_passes(model, ["lazy_masks"]), (x, torch.arange(1024.0)))
    assert_same(graph(x, times := torch.randn(1024)), inferred(reference, x, times))
    assert all(getattr(node.meta.get("val"), "shape", ())[-2:] != (1024, 1024) for node in graph.graph.nodes)


def test_a_simulated_rank_needs_no_weights():
    with torch.device("meta"):
        model, x = Stack(1, dim=1 << 16, heads=64, key_heads=64), torch.randn(2, 4096, 5)
    mesh = {"tensor": 8, "ulysses": 8}
    graph = surgery.export(model, x, passes=["tensor_parallel", "ulysses"], mesh=mesh, rank=-1)
    assert graph.get_parameter("blocks.0.attention.out.weight").shape == (1 << 16, 1 << 13)
    assert "'ranks 56, 57, ..., 63'" in graph.code
    assert "all_to_all_single" in copy.deepcopy(graph).print_readable(print_output=False)
    assert type(model.head.weight) is nn.Parameter
    assert not surgery.report(model).passes
    with pytest.raises(RuntimeError, match="simulated rank"):
        graph(x)


def test_a_simulated_rank_names_the_line_too():
    model = nn.Sequential(nn.Conv2d(2, 2, 3), Then(lambda m, y: y if y.sum() > 0 else -y))
    with pytest.raises(RuntimeError, match=r"branches on the values.* in 1\n.*test_export.py"):
        surgery.export(model, torch.randn(1, 2, 6, 6), passes=["patch_conv3d"], world_size=2)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"method": "decode"}, ValueError, "decode"),
        ({"world_size": 2}, TypeError, "needs passes="),
        ({"passes": ["vae_fast"]}, TypeError, "needs a world_size or a mesh"),
        ({"passes": ["vae_fast"], "world_size": [2, 4]}, TypeError, "one world_size"),
        ({"passes": ["vae_fast"], "world_size": 2, "rank": 2}, ValueError, "rank must be"),
        ({"passes": ["vae_fast"], "world_size": 2, "mesh": {"width": 4}}, ValueError, "has 4 ranks"),
    ],
)
def test_bad_options(options, kind, message):
    with pytest.raises(kind, match=message):
        surgery.export(Decoder(), example_input("vae_fast"), **options)


def test_models_without_values():
    with pytest.raises(ValueError, match="meta device"):
        surgery.export(nn.Linear(4, 4, device="meta"), torch.randn(4))
    with pytest.raises(ValueError, match="lazy module"):
        surgery.export(nn.LazyLinear(4), torch.randn(4))


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_on_one_rank(strict):
    model, x = Decoder(), example_input("vae_fast")
    expected = inferred(model, x)
    program = torch.export.export(surgery.apply_passes(model, ["vae_fast"]), (x,), strict=strict)
    assert_same(inferred(program.module(), x), expected)
    assert_same(inferred(model, x), expected)
