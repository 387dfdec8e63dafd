"""``vae_tile`` on small models that tile, and keep caches, in different ways."""

import random
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, assert_same_run, check_passes, counted, outputs_and_gradients, rank
from support.vae_tile import PASS, Decoder, Output, Plain, Tiler, last_call, latent
from torch import nn
from torch.utils.checkpoint import checkpoint

from surgery import apply_passes, parallel_vae_tile, report, undo
from surgery.testing import assert_pass_contract

Pair = namedtuple("Pair", "video count")


@pytest.mark.ranks(1, 2, 4)
def test_a_cache_on_the_module(world_size):
    model = Tiler()
    reference = check_passes(model, PASS, latent(), method="decode")
    assert last_call(model) == (
        f"6 tiles on tile={world_size} x width=1" if world_size > 1 else "all on one rank"
    )
    assert_same(model.decoder.previous.detach(), reference.decoder.previous.detach())
    for width in 7, 3, 30, 7:  # fewer tiles than ranks, and a single one
        assert_same(model.decode(z := latent(width)), reference.decode(z))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("mesh", [None, {"tile": 2, "width": 2}, {"tile": 4}, {"width": 4}], ids=str)
def test_with_sharded_convolutions(mesh):
    assert_pass_contract(Tiler(), ["patch_conv3d", "vae_tile"], latent(10), method="decode", mesh=mesh)


@pytest.mark.ranks(2)
def test_passes_applied_one_by_one():
    model = Tiler()
    expected = model.decode(z := latent(4))
    assert_same(apply_passes(apply_passes(model, PASS), ["patch_conv3d"]).decode(z), expected)
    assert report(model).passes[0].last_call == "1 tile on tile=1 x width=2"


@pytest.mark.ranks(4)
def test_subgroups_with_different_data():
    model = Tiler()
    torch.manual_seed(rank() % 2)
    check_passes(model, PASS, latent(10 + 7 * (rank() % 2)), method="decode", mesh={"tile": 2, "data": 2})


class NeverResets(Tiler):
    def reset(self):
        pass


@pytest.mark.ranks(2)
def test_calls_that_all_share_a_cache_are_one_tile():
    model = NeverResets()
    model.step = 5
    model.decode = lambda z: torch.cat([model.decoder(strip) for strip in z.split(4, -1)], -1)
    expected = model.decode(z := latent())
    model.decoder.previous = None
    assert_same(apply_passes(model, PASS).decode(z), expected)
    assert last_call(model) == "1 tile on every rank alike"


class ThroughTheCaller(Tiler):
    """Passes each result on to the next frame's call, with the tiles in the inner loop."""

    def decode(self, z):
        previous, frames = [torch.zeros(())] * z.size(-1), []
        for frame in z.split(1, 2):
            previous = [self.decoder(strip, old.sin()) for strip, old in zip(frame.split(4, -1), previous)]
            frames.append(torch.cat(previous, -1))
        return torch.cat(frames, 2)


@pytest.mark.ranks(3)
def test_a_cache_that_goes_through_the_caller():
    check_passes(model := ThroughTheCaller(), PASS, latent(), method="decode")
    assert last_call(model) == "6 tiles on tile=3 x width=1"


class Remember:
    """A cache that is neither a module nor a plain container."""

    __slots__ = ("count", "last")

    def __call__(self, x):
        self.last, self.count = x + self.last, self.count + 1
        return self.last * self.count

    def reset(self):
        self.last = self.count = 0


@pytest.mark.ranks(2)
def test_a_cache_in_a_callable_object():
    model = Tiler(Decoder(Remember()))
    model.reset = lambda: (model.decoder.extra.reset(), Tiler.reset(model))
    expected = model.decode(z := latent())
    assert_same(apply_passes(model, PASS, strict=True).decode(z), expected)
    assert last_call(model) == "6 tiles on tile=2 x width=1"


@pytest.mark.ranks(2)
def test_state_in_a_closure_is_followed():
    model, z, hidden = Tiler(), latent(), []
    model.decoder.extra = lambda x: hidden.append(x + hidden[-1] if hidden else x) or hidden[-1]
    model.reset = lambda: (hidden.clear(), Tiler.reset(model))
    expected, left = model.decode(z), list(hidden)
    hidden.clear()
    assert_same(apply_passes(model, PASS, strict=True).decode(z), expected)
    torch.testing.assert_close(hidden, left)


def in_a_set(model):
    model.seen = set()
    model.decoder.extra = lambda x: x * len(model.seen) + (model.seen.add(1) or 0)
    model.reset = lambda: (model.seen.clear(), Tiler.reset(model))


def in_an_iterator(model):
    model.decoder.extra = lambda x: x * next(model.gains)
    model.reset = lambda: (setattr(model, "gains", iter([1, 2, 3])), Tiler.reset(model))


def in_pythons_generator(model):
    model.decoder.extra = lambda x: x * random.random()


def in_noise_between_tiles(model):
    model.decode = lambda z: torch.cat([F.dropout(model.decoder(t, 0)) for t in z.split(4, -1)], -1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hide", [in_a_set, in_an_iterator, in_pythons_generator, in_noise_between_tiles])
def test_state_that_other_ranks_cannot_follow(hide):
    hide(model := Tiler())
    z = latent()

    def decode():
        random.seed(0)
        torch.manual_seed(0)
        return model.decode(z)

    expected = decode()
    apply_passes(model, PASS)
    with pytest.warns(RuntimeWarning, match="could not spread"):
        assert_same(decode(), expected)


@pytest.mark.ranks(2)
def test_pythons_generator_in_the_outer_method():
    model, z = Tiler(), latent()
    model.decode = lambda z: Tiler.decode(model, z.roll(k := random.randrange(24), -1)).roll(-k, -1)
    random.seed(0)
    expected = model.decode(z)
    random.seed(0)
    assert_same(apply_passes(model, PASS, strict=True).decode(z), expected)


@pytest.mark.ranks(2)
def test_a_retry_in_the_outer_method_does_not_hide_a_failure():
    failures = [MemoryError("no room")] * (rank() == 0)

    def explode(x):
        if failures and type(x) is torch.Tensor:
            raise failures.pop()
        return x

    def patient(tile):
        try:
            return model.decoder(tile, 0)
        except MemoryError:
            return model.decoder(tile, 0)

    model = Tiler(Decoder(explode))
    model.decode = lambda z: torch.cat([patient(tile) for tile in z.split(4, -1)], -1)
    with pytest.raises((MemoryError, RuntimeError), match="no room"):
        apply_passes(model, PASS).decode(latent())


@pytest.mark.ranks(3)
def test_checkpointing_the_whole_call_with_an_idle_rank():
    model = Tiler()
    model.run = lambda z: checkpoint(model.decode, z, use_reentrant=False)
    expected = outputs_and_gradients(model, [z := latent(8)], "run")
    assert_same_run(outputs_and_gradients(apply_passes(model, PASS, strict=True), [z], "run"), expected)


@pytest.mark.ranks(3)
def test_noise_inside_tiles_is_the_first_ranks():
    model, z = (
        Tiler(Decoder(lambda x: F.dropout(x + torch.randn_like(x) * torch.rand(x.shape), 0.3))),
        latent(),
    )
    torch.manual_seed(5)
    expected = model.decode(z)
    torch.manual_seed(5 + rank())
    assert_same(apply_passes(model, PASS, strict=True).decode(z), expected, 0)


@pytest.mark.ranks(2)
def test_results_come_back_as_they_were():
    z = latent()
    for finish in (
        lambda video: (video, None, 3),
        lambda video: Pair(video, 2),
        lambda video: Output(video, "a"),
        lambda video: {"video": [video]},
        lambda video: video if video.isfinite().all() else None,
    ):
        model = Tiler(finish=finish)
        expected = model.decode(z)
        actual = apply_passes(model, PASS, strict=True).decode(z)
        assert type(actual) is type(expected) and "6 tiles on tile=2" in last_call(model)
        assert repr(actual).split("grad_fn")[0] == repr(expected).split("grad_fn")[0]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", ["values", "statistics"])
def test_what_cannot_be_spread_runs_serially_and_says_why(case):
    extra = nn.BatchNorm3d(2) if case == "statistics" else lambda x: x / x.abs().max().item()
    model, reason = (
        Tiler(Decoder(extra)),
        "writes in place" if case == "statistics" else "needs a tile's values",
    )
    with pytest.warns(RuntimeWarning, match=reason):
        check_passes(model, PASS, latent(), method="decode", strict=False)
    assert reason in last_call(model)
    with pytest.raises(RuntimeError, match=reason):
        apply_passes(undo(model), PASS, strict=True).decode(latent())


@pytest.mark.ranks(2)
def test_tiles_that_depend_on_the_input_values():
    model = Tiler()
    model.decode = lambda z: torch.cat(
        [model.decoder(s, 0) for s in z.split(4 if z.sum() > 0 else 6, -1)], -1
    )
    z = latent().abs()
    expected = [model.decode(z), model.decode(-z)]
    apply_passes(model, PASS).decode(z)
    assert_same(model.decode(z), expected[0])
    with pytest.warns(RuntimeWarning, match="depend on tensors' values"):
        assert_same(model.decode(-z), expected[1])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", ["rehearsal", "compute"])
def test_one_rank_raises_and_the_next_call_works(stage):
    failing = [rank() == 1]

    def explode(x):
        if failing[0] and (stage == "rehearsal" or type(x) is torch.Tensor):
            raise MemoryError("no room")
        return x

    model = Tiler(Decoder(explode))
    apply_passes(model, PASS, strict=True)
    with pytest.raises(MemoryError if rank() == 1 else RuntimeError, match="no room"):
        model.decode(z := latent())
    assert model.decoder.previous is None
    failing[0] = False
    assert_same(model.decode(z), undo(model).decode(z))


@pytest.mark.ranks(2)
def test_ranks_that_disagree_all_raise():
    model = apply_passes(Tiler(), PASS)
    with pytest.raises(RuntimeError, match="disagree"):
        model.decode(latent(10 + rank()))
    model.step = 3 + rank()
    with pytest.raises(RuntimeError, match="tiling settings"):
        model.decode(torch.ones_like(latent()))


@pytest.mark.ranks(1, 3)
def test_supplied_tiles(world_size):
    model, z, mask = Plain(), latent(70, 41), torch.rand(1, 1, 1, 82, 140)
    expected = model.render(z, mask).sample
    out = parallel_vae_tile(model, "render", "net").render(z, mask)
    assert_same(out.sample, expected, 1e-6)
    assert out.label == "a" and last_call(model).startswith("6 tiles")

    passes = [("vae_tile", {"decode": "encode", "decoder": "encoder.forward", "tile_size": 8, "overlap": 3})]
    check_passes(undo(model), passes, latent(36, 20), method="encode")
    assert last_call(model).startswith("6 tiles")


@pytest.mark.ranks(2)
def test_a_bare_decoder_is_tiled_around_its_own_forward():
    model, z = nn.Conv3d(2, 2, 1), latent(56)
    expected, everything = counted(model, z)
    actual, mine = counted(parallel_vae_tile(model, "forward", "forward"), z)
    assert_same(actual, expected)
    assert mine < 0.6 * everything
