"""Inputs and results that no rank holds whole, and what the report says of the rest."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import assert_same, check_passes, counted, device_type, rank
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import surgery
from surgery.layers import embeddings

DISTRIBUTED = "place_output", {"on": "distributed"}
SQUARE = {"height": 2, "width": 2}


def segmenter():
    return nn.Sequential(
        nn.Conv3d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(), nn.Conv3d(4, 5, 3, padding=1)
    )


class Patches(nn.Module):
    """A patch embedding and a condition for each token, then two blocks."""

    def __init__(self, recompute=False, heads=2):
        super().__init__()
        self.patches, self.times, self.head = nn.Conv2d(2, 8, 2, 2), nn.Linear(1, 8), nn.Linear(8, 5)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(8, heads, 16, 0.0, batch_first=True) for _ in "ab"
        )
        self.recompute = recompute

    def forward(self, image):
        x = self.patches(image).flatten(2).mT
        times = self.times(torch.linspace(0, 1, x.size(1))[None, :, None])
        for block in self.blocks:
            x = times * (checkpoint(block, x, use_reentrant=False) if self.recompute else block(x))
        return self.head(x)


def same_gradients(model, reference):
    for weight, expected in zip(model.parameters(), reference.parameters()):
        grad = weight.grad.full_tensor() if hasattr(weight.grad, "placements") else weight.grad
        assert_same(grad, expected.grad, 1e-3, floor=1e-3)


def dice(logits, labels):
    target = torch.zeros_like(logits).scatter_(1, labels[:, None], 1.0)
    shares = logits.softmax(1)
    return (1 - 2 * (shares * target).sum((2, 3, 4)) / (shares + target).sum((2, 3, 4))).mean()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("mesh", [None, SQUARE], ids=["width", "grid"])
@pytest.mark.parametrize("loss", [F.cross_entropy, dice, lambda x, y: F.mse_loss(x[:, 0], y.float())])
def test_a_loss_outside_the_model_runs_on_shards(mesh, loss):
    reference, x, labels = segmenter(), torch.randn(2, 1, 3, 7, 9), torch.randint(5, (2, 3, 7, 9))
    model = surgery.apply_passes(
        copy.deepcopy(reference), ["patch_conv3d", DISTRIBUTED], mesh=mesh, strict=True
    )
    (expected := loss(reference(x.requires_grad_()), labels)).backward()

    def own(whole):
        return (
            whole.tensor_split(2, -2)[rank() // 2].tensor_split(2, -1)[rank() % 2]
            if mesh
            else whole.tensor_split([1, 1, 5], -1)[rank()]
        )

    dims, shard = {"height": -2, "width": -1} if mesh else -1, own(x.detach()).clone().requires_grad_()
    out = model(surgery.from_local(shard, dims, mesh=mesh))
    assert out.shape == (2, 5, 3, 7, 9) and out.to_local().numel() <= out.numel() / 3
    assert_same(out.full_tensor(), reference(x))
    assert_same(actual := loss(out, surgery.from_local(own(labels), dims, mesh=mesh)), expected)
    actual.backward()
    same_gradients(model, reference)
    assert_same(shard.grad, own(x.grad), 1e-3)


@pytest.mark.ranks(1, 4)
@pytest.mark.parametrize(
    "passes",
    [
        ["ulysses", DISTRIBUTED],
        [DISTRIBUTED, "ring", "data_parallel"],
        ["tensor_parallel", "ulysses", DISTRIBUTED],
    ],
    ids=["ulysses", "ring+data", "tensor+ulysses"],
)
def test_a_transformer_leaves_its_result_in_shards(passes, world_size):
    reference, x = Patches(recompute=True), torch.randn(2, 2, 6, 10)
    model = surgery.apply_passes(copy.deepcopy(reference), passes, strict=True)
    out, expected = model(x), reference(x)
    assert out.to_local().numel() <= (1 if world_size == 1 else 0.6) * out.numel()
    assert_same(out.full_tensor(), expected)
    for result in out, expected:
        result.square().mean().backward()
    same_gradients(model, reference)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("names", [None, ("height", "width")])
@pytest.mark.parametrize(
    "placements", [(Shard(3), Shard(4)), (Shard(4), Shard(4)), (Replicate(), Shard(2))], ids=str
)
def test_a_dtensor_is_an_input(names, placements):
    reference, x = segmenter(), torch.randn(1, 1, 3, 7, 9, requires_grad=True)
    model = surgery.apply_passes(copy.deepcopy(reference), ["patch_conv3d"], mesh=SQUARE)
    mesh = init_device_mesh(device_type(), (2, 2), mesh_dim_names=names)
    spread = distribute_tensor(x.detach().requires_grad_(), mesh, placements)
    assert_same(out := model(spread), expected := reference(x))
    for result in out, expected:
        result.square().sum().backward()
    assert_same(spread.grad.full_tensor(), x.grad, 1e-3)


@pytest.mark.ranks(3)
def test_a_sharded_input_follows_the_model_and_stays_in_its_container():
    class FromDict(Patches):
        def forward(self, batch):
            return super().forward(batch["image"])

    reference, x = FromDict(), torch.randn(1, 2, 6, 12)
    model = surgery.apply_passes(copy.deepcopy(reference), ["ulysses"], strict=True)
    batch = {"image": (image := surgery.from_local(x.chunk(3, -1)[rank()]))}
    assert_same(model(batch), reference({"image": x}))
    assert batch["image"] is image


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "passes",
    [["tensor_parallel"], ["data_parallel"], ["tensor_parallel", "data_parallel"], ["shard_weights", "ring"]],
    ids="+".join,
)
def test_inputs_and_labels_may_be_sharded_over_the_ranks_of_another_pass(passes):
    reference, x, labels = Patches(), torch.randn(4, 2, 6, 10), torch.randint(5, (4, 15))
    model = surgery.apply_passes(copy.deepcopy(reference), [*passes, DISTRIBUTED])
    out = model(surgery.from_local(x.tensor_split(4, -1)[rank()]))
    loss = F.cross_entropy(out.mT, surgery.from_local(labels.tensor_split(4, -1)[rank()]))
    assert_same(loss, expected := F.cross_entropy(reference(x).mT, labels))
    for result in loss, expected:
        result.backward()
    same_gradients(model, reference)


@pytest.mark.ranks(4)
def test_a_result_that_later_layers_used_passes_through_two_regions():
    class Both(Patches):
        def forward(self, image):
            return (y := super().forward(image)), y.sin()

    reference, x = Both(), torch.randn(2, 2, 6, 10)
    model = surgery.apply_passes(copy.deepcopy(reference), ["ring", "data_parallel", DISTRIBUTED])
    for each in model, reference:
        torch.mul(*each(x)).sum().backward()
    same_gradients(model, reference)
    first, second = model(x)
    first.register_hook(lambda grad: None)
    with pytest.raises(RuntimeError, match="hooks and retain_grad"):
        (first * second).sum().backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("placed", [[], [DISTRIBUTED]], ids=["gathered", "distributed"])
def test_a_checkpoint_around_the_model_takes_a_sharded_input(reentrant, placed):
    reference, x = segmenter(), torch.randn(1, 1, 3, 4, 8)
    model = surgery.apply_passes(copy.deepcopy(reference), ["patch_conv3d", *placed])
    shards = surgery.from_local(x.chunk(2, -1)[rank()].requires_grad_())
    for call in model, lambda x: model(2 * x).square():
        checkpoint(call, shards, use_reentrant=reentrant).sum().backward()
    (reference(x).sum() + reference(2 * x).square().sum()).backward()
    same_gradients(model, reference)


@pytest.mark.ranks(2)
def test_verify_compares_a_result_in_shards():
    x = torch.randn(1, 1, 3, 4, 8)
    assert surgery.verify(segmenter(), ["patch_conv3d", DISTRIBUTED], x, gradients=True)


@pytest.mark.ranks(2)
def test_shards_that_make_no_tensor_raise_on_every_rank():
    for shard, dim, error, words in [
        (torch.ones(2 + rank(), 3), -1, ValueError, "don't make one tensor"),
        (torch.ones(2, 3), rank(), ValueError, "don't make one tensor"),
        (torch.ones(2, 3, dtype=[torch.half, torch.float][rank()]), 0, ValueError, "don't make one tensor"),
        (torch.ones(2, 3), 2, ValueError, "has no dim 2"),
        (torch.ones(2, 3), {"width": 1}, ValueError, "need a mesh"),
        ([1.0] if rank() else torch.ones(1), 0, (TypeError, RuntimeError), "not a list"),
    ]:
        with pytest.raises(error, match=words):
            surgery.from_local(shard, dim)
    dist.barrier()


@pytest.mark.ranks(2)
def test_a_write_that_autograd_could_not_follow_raises():
    class Views(nn.Conv2d):
        def forward(self, x):
            return (y := super().forward(x) + 1), y[:, :1]

    whole, _ = surgery.apply_passes(Views(2, 2, 1), ["patch_conv3d", DISTRIBUTED])(torch.randn(1, 2, 4, 4))
    with pytest.raises(RuntimeError, match="clone"):
        whole.mul_(2)


def test_options_and_passes_that_do_not_go_with_it():
    with pytest.raises(ValueError, match="no host or dim"):
        surgery.passes.PlaceOutputPass(on="distributed", host=True)
    with pytest.raises(ValueError, match="conflicts"):
        surgery.apply_passes(Patches(), ["cfg_parallel", DISTRIBUTED])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["ulysses", "ring"])
def test_embeddings_run_on_shards(name):
    """With one head, attention too is shared out evenly, and the ring does not pad it."""
    model, x, seen = Patches(recompute=True, heads=1), torch.randn(2, 2, 10, 14), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(embeddings, "LEAST_TOKENS", 4)
        patch.setattr(embeddings, "LEAST_ELEMENTS", 4)
        reference = check_passes(model, [name], x)
        for layer in model.patches, model.times, model.blocks[0]:
            layer.register_forward_hook(
                lambda _, args, out: seen.append(out.to_local().numel() / out.numel())
            )
        assert counted(model, x)[1] < 0.36 * counted(reference, x)[1]
    assert max(seen[:2]) < 0.45 and seen[2] <= 12 / 35


@pytest.mark.ranks(2)
def test_an_embedding_under_vmap_stays_whole():
    class Mapped(Patches):
        def forward(self, x):
            return self.blocks[1](self.blocks[0](torch.vmap(self.times)(x)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(embeddings, "LEAST_TOKENS", 4)
        patch.setattr(embeddings, "LEAST_ELEMENTS", 4)
        check_passes(Mapped(), ["ring"], torch.randn(2, 9, 1))


@pytest.mark.ranks(2)
@torch.no_grad()
def test_the_report_names_what_stayed_whole():
    model, x = surgery.apply_passes(segmenter(), ["patch_conv3d"]), torch.randn(1, 1, 16, 32, 32)
    model(x)
    result, given = surgery.report(model).replicated
    assert (result.kind, result.shape, given.kind) == ("the result", (1, 5, 16, 32, 32), "the input")
    assert 'on="distributed"' in str(surgery.report(model)) and "from_local" in str(given)
    surgery.apply_passes(surgery.undo(model), ["patch_conv3d", DISTRIBUTED])(surgery.from_local(x))
    assert not surgery.report(model).replicated


def test_a_plan_names_what_stays_whole_and_takes_an_input_in_shards():
    model, x = segmenter(), torch.empty(1, 1, 64, 64, 64, device="meta")
    before = surgery.plan(model, ["patch_conv3d"], x, mesh=SQUARE)
    assert 'on="distributed"' in str(before)
    assert before.to_dict()["candidates"][0]["counted"][0]["replicated"][0]["nbytes"] == 5 * x.nbytes
    dims = {"depth": -3, "height": -2, "width": -1}
    after = surgery.plan(model, ["patch_conv3d", DISTRIBUTED], x, mesh=SQUARE, input_dim=dims)
    assert "whole on every rank" not in str(after)
    peaks = [each.most("peak_activation_bytes") for each in (after.featured, after.alone)]
    assert peaks[0] < 0.5 * peaks[1]
