"""The ways in which tools of this kind are known to fail, each with the small input that shows it.

These kinds have their tests elsewhere:

- a mask out of step with the tokens: ``test_sequence.test_a_mask_stays_in_step_with_joined_tokens``
- a pass half applied: ``test_sequence.test_hand_written_attention_beside_sdpa_is_exact``
- whole keys taken for sharded ones: ``test_sequence.test_whole_keys_are_not_exchanged``
- an all-to-all for batch 1 only: ``test_reshard.test_all_to_all_gives_the_exchanged_tensor_itself``
- ranks that draw different noise: ``test_patch_conv3d.test_noise_is_the_first_ranks``
- a ring that drifts in half precision: ``test_sequence.test_a_half_precision_ring_does_not_drift``
- halos among the user's collectives: ``test_patch_conv3d.test_the_users_collectives_may_be_in_flight``
- a wrong gradient of a convolution: ``test_patch_conv3d.test_gradients_of_a_bare_root``
- empty and thin pieces: ``test_patch_conv3d.test_empty_and_thin_pieces``
- offload hooks and LoRA: ``test_beside``
- kernels that overflow: ``test_tuning.test_no_kernel_passes_the_limit_on_elements``
- a group's rank taken for the global one: ``test_subgroups_with_different_data``, in three files
- weights copied to every rank: ``test_checkpoint.test_a_rank_reads_and_holds_only_its_share``
- more devices, slower: ``test_plan.test_slow_links_mean_not_to_split_unless_memory_forces_it``, and
  ``test_plan_on_ranks``
"""

import copy
from itertools import permutations, product

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check_passes, rank
from support.sequence import Attention, Block
from torch import nn

import surgery
from distributed.test_patch_conv3d import UNet
from distributed.test_plan_on_ranks import Measurement
from examples import Residual, compare, example
from surgery import apply_passes


class FrameByFrame(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv3d(4, 16, 1), Residual(16), Residual(16), nn.Conv3d(16, 1, 1))

    def decode(self, z):
        return torch.cat([self.layers(frames) for frames in z.split(5, 2)], 2)


def peak_of(model, z):
    with torch.no_grad(), Measurement(model.parameters()) as measured:
        model.decode(z)
    return measured.peak


@pytest.mark.ranks(4)
@pytest.mark.parametrize("frames", [5, 33])
def test_memory_falls_on_every_rank(frames):
    model, z = FrameByFrame(), torch.randn(1, 4, frames, 4, 128)
    alone = peak_of(model, z)
    assert peak_of(apply_passes(model, ["patch_conv3d"]), z) < 0.4 * alone
    assert peak_of(apply_passes(model, ["place_output"]), z) < 0.4 * alone


@pytest.mark.ranks(3)
def test_a_3d_volume():
    check_passes(UNet().eval(), ["patch_conv3d"], torch.randn(1, 1, 32, 32, 40))


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("name", ["ulysses", "ring"])
def test_a_sequence_that_does_not_divide(name):
    for tokens in 2, 17, 23:
        check_passes(Block(Attention()), [name], torch.randn(2, tokens, 8))


@pytest.mark.ranks(4)
def test_heads_that_do_not_divide():
    for heads, passes in product([(30, 30), (6, 2), (2, 1)], [["ulysses"], ["ulysses", "ring"]]):
        check_passes(Attention(*heads), passes, torch.randn(2, 9, 8))


@pytest.mark.ranks(2)
def test_a_second_rewrite_keeps_the_halo_or_names_the_conflict():
    for first, second in permutations(["patch_conv3d", "fold_padding", "chunk"], 2):
        model, reference, x = example("patch_conv3d")
        apply_passes(apply_passes(model, [first]), [second])
        with pytest.raises(ValueError, match=f"{first} conflicts with itself"):
            apply_passes(model, [first])
        compare(model, reference, x)


@pytest.mark.ranks(2)
def test_a_replacement_loses_no_state():
    model = nn.Sequential(nn.Conv3d(2, 2, 3, padding=1), nn.Dropout(), nn.Conv3d(2, 2, 3)).double().eval()
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    reference, x = copy.deepcopy(model), torch.randn(1, 2, 3, 3, 9).double()
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.01) for module in (model, reference)]
    compare(apply_passes(model, ["patch_conv3d"]), reference, x, backward=True)
    for optimizer in optimizers:
        optimizer.step()
    assert model[0].bias.grad is None and model[2].weight is model[0].weight
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.ranks(2)
def test_tiling_geometry():
    """Tiles are given by their overlap, so a stride above their size is a negative one."""
    model, reference, x = example("patch_conv3d")
    options = {"decode": "forward", "decoder": "forward", "tile_size": 8}
    with pytest.raises(ValueError, match="overlap must be from 0 to below tile_size"):
        apply_passes(model, [("vae_tile", options | {"overlap": -2})])
    compare(apply_passes(model, [("vae_tile", options)]), reference, x)


@pytest.mark.ranks(4)
def test_idle_ranks_do_not_hang():
    model, reference, x = example("vae_tile")
    compare(apply_passes(model, ["vae_tile"]), reference, x, backward=True)
    assert "2 tiles" in str(surgery.report(model))
    with pytest.raises(RuntimeError, match="the ranks disagree"):
        model.decode(x[..., rank() :])
    hook = model.decoder.up.register_forward_hook(lambda *_: [None][rank() == 1])
    with hook, pytest.raises((IndexError, RuntimeError), match="list index out of range"):
        model.decode(x)
    compare(model, reference, x)
    if rank() == 0:
        surgery.init(timeout=0.5)
        with pytest.raises(RuntimeError, match="rank 0 called decode, but not all"):
            model.decode(x)


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.attention = nn.Conv3d(8, 8, 3, padding=1), Attention()

    def forward(self, x, **kwargs):
        layer, cache = getattr(self, kwargs["layer"]), kwargs["cache"]
        x = layer(x) if x.shape[-2] % 2 else layer(F.relu(x))
        cache.append(x + cache[-1] if cache else x)
        return cache[-1] if x.mean() < 100 else x


@pytest.mark.ranks(2)
def test_a_model_that_cannot_be_traced():
    for name, layer, lead in ("patch_conv3d", "conv", (1, 8, 2)), ("ulysses", "attention", (2,)):
        reference = Untraceable()
        model = apply_passes(copy.deepcopy(reference), [name], strict=True)
        for size in 5, 6:
            x, caches = torch.randn(*lead, size, 8), ([], [])
            for _ in range(2):
                outputs = [m(x, layer=layer, cache=cache) for m, cache in zip((model, reference), caches)]
                assert_same(*outputs)
