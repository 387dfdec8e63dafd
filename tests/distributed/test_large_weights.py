"""Vocabularies, packed experts and quantised weights."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check_passes
from programs import Comparison, random_layout, seeds
from support.subclasses import Int8, Quantised, convert_weights
from torch import Tensor, nn

import surgery
from surgery.comm.group import Group, Role


class Experts(nn.Module):
    def __init__(self, features, transposed):
        super().__init__()
        shapes = [(3, 2 * features, 16), (3, 16, features)]
        self.up, self.down = (
            nn.Parameter(torch.randn(e, *(s[::-1] if transposed else s)) / 4) for e, *s in shapes
        )


class InHalves(Experts):
    def forward(self, x):
        ends, order = torch.tensor([2, 2, len(x)], dtype=torch.int32), torch.arange(len(x)).flip(0)
        gate, up = F.grouped_mm(x, self.up.mT, offs=ends).chunk(2, -1)
        rows = F.grouped_mm(F.silu(gate) * up, self.down.mT, offs=ends)
        return x.new_empty(rows.shape).index_copy_(0, order, rows)


class Interleaved(Experts):
    def forward(self, x):
        both = [x @ self.up[expert] for expert in range(3)]
        return sum((F.silu(y[:, ::2]) * y[:, 1::2]) @ self.down[expert] for expert, y in enumerate(both))


class Language(nn.Module):
    def __init__(self, tied, **options):
        super().__init__()
        self.tokens, self.head = nn.Embedding(53, 8, **options), nn.Linear(8, 53, bias=not tied)
        self.blocks = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True))
        if tied:
            self.head.weight = self.tokens.weight

    def forward(self, ids):
        return F.cross_entropy(self.head(self.blocks(self.tokens(ids))).flatten(0, 1), ids.flip(1).flatten())


@pytest.mark.ranks(4)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("others", [[], ["ulysses"], ["data_parallel"]], ids=str)
def test_the_vocabulary_is_split(tied, others):
    model, ids = Language(tied, padding_idx=-20), torch.arange(106).view(2, 53) % 53
    check_passes(model, ["tensor_parallel", *others], ids)
    assert (model.head.weight is model.tokens.weight) == tied
    for weight in model.tokens.weight, model.head.weight:
        assert len(weight.to_local()) <= (27 if others else 14)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("bad", [-1, 53])
def test_an_id_out_of_range_raises_on_every_rank(bad):
    model = surgery.apply_passes(Language(tied=True), ["tensor_parallel"])
    with pytest.raises(IndexError):
        model(torch.tensor([[1, bad]]))


@pytest.mark.ranks(2)
def test_a_split_vocabulary_can_be_resized():
    reference, ids, table = Language(tied=True), torch.arange(60).view(2, 30), torch.randn(60, 8)
    model = surgery.apply_passes(copy.deepcopy(reference), ["tensor_parallel"])
    for each in model, reference:
        each.tokens.weight.data = table
    table.mul_(0.5)
    assert_same(model(ids), reference(ids))
    assert_same(surgery.undo(model)(ids), reference(ids))


@pytest.mark.ranks(2)
def test_a_table_that_writes_to_its_rows_stays_whole_with_its_head():
    model = surgery.apply_passes(Language(tied=True, max_norm=1.0), ["tensor_parallel"])
    assert type(model.head.weight) is nn.Parameter
    assert "max_norm" in surgery.report(model).passes[0].skipped["head"]


@pytest.mark.ranks(2)
def test_a_class_loss_of_which_only_the_weights_are_sharded():
    with Comparison(0, grad=False) as both:
        w = both.tensor([3], random_layout(both.rng, [3]))
        both.run("F.nll_loss(x, torch.tensor([2, 0]), w)", x=both.tensor([2, 3]), w=w)
        assert both.values


@pytest.mark.ranks(3)
def test_class_losses_need_no_gather(trial):
    for seed in seeds(80, trial, 60):
        with Comparison(seed, strict=True) as both:
            rng, group = both.rng, Group.world().with_role(both.rng.choice([Role.FEATURES, Role.POSITIONS]))
            shape = [rng.choice([1, 2, 5]), rng.choice([2, 7]), *rng.choices([1, 4], k=rng.randint(0, 2))]
            x = both.tensor(shape, random_layout(rng, shape, rng.choice([1, None]), group=group))
            labels = torch.randint(shape[1], (shape[0], *shape[2:]))
            weight = rng.choice([None, torch.rand(shape[1], dtype=torch.float64)])
            options = f"w, reduction={rng.choice(['mean', 'sum', 'none'])!r}"
            ignored, smoothing = (
                f"ignore_index={rng.choice([-100, 1])}",
                f"label_smoothing={rng.choice([0, 0.2])}",
            )
            source = rng.choice(
                [
                    f"F.cross_entropy(x, y, {options}, {ignored}, {smoothing})",
                    f"F.nll_loss(x, y, {options}, {ignored})",
                    f"F.cross_entropy(x, x.detach().sin().abs(), {options}, {smoothing})",
                ]
            )
            both.run(source, x=x, y=(labels, labels), w=(weight, weight))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("features", [48, 20])
@pytest.mark.parametrize("kind", [InHalves, Interleaved])
def test_packed_experts_are_split(kind, features):
    model = nn.Sequential(kind(features, transposed=kind is Interleaved), nn.Tanh())
    check_passes(model, ["tensor_parallel"], torch.randn(7, 16))
    assert all(weight.to_local().numel() <= 0.36 * weight.numel() for weight in model.parameters())


class Packed(nn.Parameter):
    """Bytes that only its layer can read. As GGUF's class does, it remakes each result from plain memory."""

    def __new__(cls, data, requires_grad=False, scale=None):
        self = Tensor._make_subclass(cls, data, requires_grad)
        self.scale = scale
        return self

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return cls(result, scale=args[0].scale) if isinstance(result, Tensor) else result


class PackedLinear(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = Packed(torch.randint(255, (outputs, inputs), dtype=torch.uint8), scale=1 / 255)

    def forward(self, x):
        return F.linear(x, Tensor._make_subclass(Tensor, self.weight) * self.weight.scale - 0.5)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", [Int8, Quantised, Packed])
def test_quantised_weights_are_stored_in_shards(kind):
    layer = PackedLinear if kind is Packed else nn.Linear
    model, x = nn.Sequential(layer(8, 12), nn.Tanh(), layer(12, 6)), torch.randn(5, 8, requires_grad=True)
    model = model if kind is Packed else convert_weights(model, kind)
    expected, keys = model(x), list(model.state_dict())
    (expected_grad,) = torch.autograd.grad(expected.sum(), x)
    surgery.apply_passes(model, ["shard_weights", "data_parallel"][: 1 + (kind is not Quantised)])
    for _ in range(2):
        assert_same(out := model(x), expected)
        assert_same(torch.autograd.grad(out.sum(), x)[0], expected_grad)
        weight = model[0].weight
        assert isinstance(weight, kind)
        assert weight.to_local().nbytes == 4 * 8 + 4 * (kind is not Packed)
    assert list(model.state_dict()) == keys
    if kind is Packed:
        model.to(x.device).float().requires_grad_(False).load_state_dict(model.state_dict())
        assert_same(model(x), expected)
        assert model[0].weight.to_local().nbytes == 4 * 8
    assert type(surgery.undo(model)[0].weight) is kind
    assert_same(model(x), expected)
