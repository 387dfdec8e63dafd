"""What ``"auto"`` chooses, in a simulated job of any size."""

import copy
import pickle
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same, inferred
from stacks import Stack
from torch import nn

import surgery
from examples import Decoder, Tiled
from surgery import Hardware, Recipe, Topology, apply_passes, report
from surgery.comm.simulation import Simulation


class Encoder(nn.Module):
    def __init__(self, depth=1):
        super().__init__()
        self.table, self.stack = nn.Embedding(11, 5), Stack(depth)

    def forward(self, input_ids):
        return self.stack(self.table(input_ids))


class Pipeline:
    """It calls its denoiser once, or twice in a row for guidance."""

    def __init__(self, heads=8, encoder_depth=1):
        self.denoiser = Guided(4, dim=48, heads=heads).eval()
        self.vae, self.text = Tiled().eval(), Encoder(encoder_depth).eval()

    def __call__(self, tokens=4096, guidance=True, early=False):
        latents, scales = torch.randn(1, tokens, 5), torch.randn(2, 1)
        for _ in range(3):
            guess = self.denoiser(latents, scales[0])
            guess = guess + 0 if early else guess
            if guidance:
                guess = self.denoiser(latents, scales[1]).lerp(guess, 2.0)
            latents = latents - guess[..., :1]
        return self.vae.decode(latents[..., :4].reshape(1, 4, 2, 2, -1))


class Guided(Stack):
    def forward(self, x, scale):
        return super().forward(x * scale)


@dataclass(slots=True)
class Slots:
    model: nn.Module


@contextmanager
def job(ranks):
    with Simulation(0, ranks, Counter(), lambda _: None).running():
        yield


def chosen(model, ranks, mesh=None, **options):
    with job(ranks):
        mesh = mesh() if callable(mesh) else mesh
        return report(apply_passes(model, ("auto", options), mesh=mesh)).recipe


def hardware(memory=80e9):
    return Hardware(
        memory=memory, speed=1e9, bandwidth=5e6, call_time=0, collective_time=0, communicator_memory=0
    )


def names(recipe, path):
    return [name for name, _ in recipe.passes[path]]


@pytest.mark.parametrize(
    ("heads", "ranks", "per_node", "denoiser", "vae"),
    [
        (8, 8, 8, {"ulysses": 8}, {"width": 8}),
        (12, 8, 8, {"ring": 2, "ulysses": 4}, {"width": 8}),
        (2, 3, 3, {"ring": 3}, {"width": 3}),
        (24, 24, 8, {"ring": 3, "ulysses": 8}, {"height": 4, "width": 6}),
    ],
)
def test_the_mesh_follows_heads_ranks_and_nodes(monkeypatch, heads, ranks, per_node, denoiser, vae):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(per_node))
    assert chosen(Pipeline(heads), ranks).mesh == {"denoiser": denoiser, "vae": vae}


def test_components_are_found_in_any_holder():
    shared = Stack(1)
    inner = SimpleNamespace(model=Decoder())
    holder = {"nets": [shared, Stack(1), shared], "wrapper": inner, "both": nn.ModuleDict({"a": Stack(1)})}
    inner.parent, holder["more"] = holder, {0: Stack(1), "v1.5": Slots(Stack(1))}
    assert set(chosen(holder, 2).passes) == {
        "nets.0",
        "nets.1",
        "wrapper.model",
        "both.a",
        "more.0",
        "more.v1.5.model",
    }
    surgery.undo(holder)
    assert not any(report(module).passes for module in (shared, inner.model, holder["both"]))


def test_a_module_that_joins_an_autoencoder_and_a_transformer_is_taken_apart():
    class System(nn.Module):
        def __init__(self):
            super().__init__()
            self.vae, self.denoiser = Tiled(), Stack(1)

        def forward(self, x):
            return self.vae.decode(self.denoiser(x))

    assert chosen(System(), 2).mesh == {"vae": {"width": 2}, "denoiser": {"ulysses": 2}}


def test_a_text_encoder_is_spread_if_it_is_large():
    assert "text" not in chosen(Pipeline(encoder_depth=1), 2).passes
    assert names(chosen(Pipeline(encoder_depth=12), 2), "text") == ["ulysses"]


def test_a_model_with_no_sequence_or_image_gets_its_batch_split():
    assert chosen(nn.Linear(3, 3), 2) == Recipe(["data_parallel"], {"data": 2})


def test_weights_are_split_only_as_far_as_needed():
    def split(share):
        pipe = Pipeline(encoder_depth=8)
        size = sum(p.nbytes for module in vars(pipe).values() for p in module.parameters())
        recipe = chosen(pipe, 4, hardware=hardware(share * size / 0.75))
        splitting = {"tensor_parallel", "shard_weights"}
        return {path: name for path in recipe.passes for name in names(recipe, path) if name in splitting}

    assert split(1.01) == {}
    assert split(0.9) == {"text": "tensor_parallel"}
    assert split(0.4) == {"text": "tensor_parallel", "denoiser": "shard_weights"}
    with pytest.warns(UserWarning, match="may not fit"):
        assert split(0.2).keys() == {"text", "denoiser", "vae"}


@pytest.mark.parametrize(
    ("request_", "mesh"),
    [
        ({}, {"cfg": 2, "ulysses": 2}),
        ({"guidance": False}, {"ulysses": 4}),
        ({"early": True}, {"ulysses": 4}),
    ],
)
def test_an_example_shows_whether_guidance_can_be_spread(request_, mesh):
    pipe = Pipeline()
    before = torch.get_rng_state()
    assert chosen(pipe, 4, example=request_, hardware=hardware()).mesh["denoiser"] == mesh
    assert torch.equal(torch.get_rng_state(), before)
    assert "modelled for the example" in str(report(pipe))


def test_a_call_that_the_host_limits_is_not_split():
    pipe, fast = Pipeline(), Hardware(memory=80e9, speed=400e12, bandwidth=50e9)
    assert "denoiser" not in chosen(pipe, 4, example=lambda pipe: pipe(tokens=64), hardware=fast).passes
    assert "no mesh is clearly faster" in str(report(pipe))


def test_an_example_that_needs_values_leaves_the_rest_to_structure():
    def example(pipe):
        pipe.denoiser(torch.randn(1, 4096, 5), 1.0).sum().item()
        pipe.vae.decode(torch.randn(1, 4, 2, 2, 64))

    pipe = Pipeline()
    assert chosen(pipe, 2, example=example, hardware=hardware()).mesh["vae"] == {"width": 2}
    assert "the example stopped before a call of it" in str(report(pipe))


@pytest.mark.parametrize(
    ("mesh", "denoiser", "vae"),
    [
        ({"cfg": 2, "ring": 2}, ["cfg_parallel", "ring"], {"width": 4}),
        ({"tensor": 2, "height": 2}, ["tensor_parallel"], {"tensor": 2, "height": 2}),
        (lambda: Topology(cfg=2, ulysses=2, height=4), ["cfg_parallel", "ulysses"], {"height": 4}),
    ],
)
def test_a_given_mesh_picks_the_passes(mesh, denoiser, vae):
    recipe = chosen(Pipeline(), 4, mesh)
    assert (names(recipe, "denoiser"), recipe.mesh["vae"]) == (denoiser, vae)


def test_it_leaves_what_the_user_has_chosen():
    pipe = Pipeline()
    with job(2):
        apply_passes(pipe.vae, ["chunk"])
        apply_passes(pipe, {"": "auto", "denoiser": ["ring"]})
    done = [(entry.target, entry.name) for entry in report(pipe).passes]
    assert [name for path, name in done if path == "denoiser"] == ["ring"]
    assert done.count(("vae", "chunk")) == 1 and ("vae", "patch_conv3d") in done
    assert set(chosen(Pipeline(), 2, exclude="vae").passes) == {"denoiser"}


@pytest.mark.parametrize(
    ("passes", "mesh", "message"),
    [
        (["auto", "ulysses"], None, "stands alone"),
        (("auto", {"exclude": "vea"}), None, "unknown component 'vea'.*vae"),
        (("auto", {"include": "vae", "exclude": "vae"}), None, "no component left"),
        (("auto", {"example": {"tokns": 3}}), None, "the example for auto fails.*tokns"),
        ("auto", {"tile": 2}, "never picks vae_tile"),
        ({"vae": "auto"}, {"ulysses": 2}, "no axis of the mesh ulysses=2 suits a convolutional network"),
        ({"vae": "patch_conv3d"}, {"vea": {"width": 2}}, "unknown path 'vea'"),
        ({"vae": "patch_conv3d"}, {"vae": {"width": 3}}, "for 'vae', the mesh width=3 has 3 ranks"),
    ],
)
def test_bad_arguments_leave_the_model_as_it_was(passes, mesh, message):
    pipe = Pipeline()
    with job(2), pytest.raises(ValueError, match=message):
        apply_passes(pipe, passes, mesh=mesh)
    assert not report(pipe).passes


def test_nothing_to_choose_is_an_error():
    with pytest.raises(ValueError, match="no module with parameters in the SimpleNamespace"):
        apply_passes(SimpleNamespace(activation=nn.ReLU()), "auto")
    with pytest.raises(ValueError, match="rewritten already"):
        apply_passes(apply_passes(Stack(1), "auto"), "auto")


def test_on_one_rank_it_tunes_convolutions_and_the_model_pickles():
    model, x = nn.ModuleDict({"vae": Decoder(), "stack": Stack(1)}), torch.randn(1, 4, 2, 4, 7)
    expected = inferred(model["vae"], x)
    apply_passes(model, "auto")
    for each in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model:
        assert_same(inferred(each["vae"], x), expected)
        assert list(report(each).recipe.passes) == ["vae"] and "fast_conv" in names(
            report(each).recipe, "vae"
        )
        assert not report(surgery.undo(each)).passes


@pytest.mark.filterwarnings("ignore:the model may not fit")  # on one device
def test_plan_takes_auto_and_its_own_hardware():
    model, x = Stack(4, dim=48, heads=8), torch.randn(1, 64, 5)
    size = sum(p.nbytes for p in model.parameters())
    roomy, tight = (surgery.plan(model, "auto", x, 4, hardware=hardware(m)) for m in (80e9, size))
    assert roomy.ranks[0].flops < 0.3 * roomy.alone.ranks[0].flops
    assert tight.ranks[0].weight_bytes < 0.3 * size <= size == roomy.ranks[0].weight_bytes


@pytest.mark.parametrize(("request_", "share"), [({}, 0.5), ({"guidance": False}, 1), ({"early": True}, 1)])
def test_plan_credits_guidance_that_is_called_twice_in_a_row(request_, share):
    result = surgery.plan(Pipeline(), {"denoiser": ["cfg_parallel"]}, request_, 2)
    for rank in result.ranks:
        assert rank.flops / result.alone.ranks[0].flops == pytest.approx(share, abs=0.01)
        assert rank.bytes_received == (3 * 4096 * 3 * 4 if share < 1 else 0)


def test_an_example_leaves_no_trace_through_closures_and_hooks():
    model, seen, x = Stack(2).eval(), [], torch.randn(1, 4096, 5)
    model.calls, forward = 0, model.forward

    def counting(x):
        model.calls += 1
        return forward(x)

    model.forward = counting
    model.blocks[0].register_forward_hook(lambda *arguments: seen.append(arguments))
    state = (generator := torch.Generator()).get_state()

    def example(model):
        model(x + torch.randn(5, generator=generator))

    assert chosen(model, 2, example=example, hardware=hardware()).mesh == {"ulysses": 2}
    assert torch.equal(generator.get_state(), state)
    assert "modelled for the example" in str(report(model))
    assert (model.calls, seen) == (0, [])


def test_an_example_that_calls_the_original_is_refused():
    model = Stack(1).eval()
    with pytest.raises(ValueError, match="reaches the original model"):
        chosen(model, 2, example=lambda _: model(torch.randn(1, 8, 5)))


def test_structure_decides_if_the_example_calls_parts_of_a_component():
    def example(model):
        model.blocks[0](torch.randn(1, 4096, 24), torch.randn(1, 24))
        model(torch.randn(1, 1, 5))

    model = Stack(1).eval()
    assert chosen(model, 2, example=example, hardware=hardware()).mesh == {"ulysses": 2}
    assert "calls parts of it" in str(report(model))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:the model may not fit")
def test_scripted_and_recurrent_modules_are_passed_over():
    model = Stack(1)
    model.head, model.extra = torch.jit.script(model.head), nn.LSTM(128, 128)
    assert chosen(model, 2).mesh == {"ulysses": 2}
    recurrent = nn.LSTM(128, 128)
    assert chosen(recurrent, 2, hardware=hardware(1e5)) == Recipe(["data_parallel"], {"data": 2})
