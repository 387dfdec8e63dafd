"""Masks that are kept as expressions, alone and under the passes that shard attention."""

import copy
import pickle
import random
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check_passes
from programs import seeds
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import surgery
from surgery.layers import masks
from surgery.local import mask_blocks
from surgery.sharding.masks.tensor import LazyMask

LOWEST = torch.finfo(torch.float32).min


@contextmanager
def small_is_large():
    with pytest.MonkeyPatch.context() as patch:
        for module, name, value in (
            (masks, "LEAST_SIDE", 8),
            (masks, "LEAST_PAIRS", 64),
            (mask_blocks, "MOST_SIDE", 5),
        ):
            patch.setattr(module, name, value)
        yield


def by_frames(n):
    x, y = torch.meshgrid(*[torch.arange(n) // 10] * 2, indexing="xy")
    return (
        torch.where(x <= y, 0, -torch.inf)
        .unsqueeze(0)
        .expand(2, -1, -1)
        .repeat_interleave(2, 0)
        .view(2, 2, n, n)
    )


def row_by_row(n):
    mask = torch.full((n, n), -torch.inf)
    for row in range(n):
        mask[row, : row // 4 * 4 + 4] = 0
    return mask


def with_padding(n):
    """The first queries of one sample have no key at all."""
    mask = torch.triu(torch.full((n, n), LOWEST), 1)[None, None].expand(2, 1, -1, -1).clone()
    padding = mask[..., : n - 1] + (torch.arange(n - 1) >= torch.tensor([[0], [7]]))[:, None, None] == 0
    mask[..., : n - 1] = mask[..., : n - 1].masked_fill(padding, LOWEST)
    return mask


def packed(n):
    at = torch.arange(n)
    return (at[:, None] // 9 == at // 9) & ((at[:, None] - at).abs() < 7)


MASKS = {
    "frames": by_frames,
    "rows": row_by_row,
    "padding": with_padding,
    "packed": packed,
    "tril": lambda n: torch.ones(n, n, dtype=torch.bool).tril_(-2),
    "bias": lambda n: torch.empty(n, n).fill_(LOWEST).triu_(1) + torch.arange(n) / 8,
}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.qkv = 2, nn.Linear(6, 18)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 3)).permute(2, 0, 3, 1, 4)
        return x + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


class Masked(nn.Module):
    def __init__(self, make, call=lambda block, *args: block(*args)):
        super().__init__()
        self.conv, self.blocks = nn.Conv2d(2, 6, 3, padding=1), nn.ModuleList([Attention(), Attention()])
        self.make, self.call, self.kinds = make, call, []

    def forward(self, image):
        x = self.conv(image).flatten(2).mT
        mask = self.make(x.size(1))
        for block in self.blocks:
            x = self.call(block, x, mask)
        self.kinds.append(type(mask))
        return x


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.scores = {True: 0, False: 0}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "flash_attention" in func.name():
            self.scores[kwargs.get("attn_mask") is not None] += args[0].size(2) * args[1].size(2)
        return func(*args, **(kwargs or {}))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("passes", "mesh"),
    [
        ([], None),
        (["ulysses"], None),
        (["ring"], None),
        (["ring", "ulysses"], None),
        (["patch_conv3d"], None),
        (["patch_conv3d"], {"height": 2, "width": 2}),
        (["tensor_parallel", "data_parallel"], None),
    ],
    ids=str,
)
def test_every_kind_of_mask_stays_an_expression(passes, mesh):
    for name, make in MASKS.items():
        model, x = Masked(make), torch.randn(2, 2, 9, 3)
        with small_is_large():
            if name == "padding":  # torch's fused backward is wrong for a query with no key
                expected = model(x).detach()
                assert_same(surgery.apply_passes(model, [*passes, "lazy_masks"], mesh=mesh)(x), expected)
            else:
                check_passes(model, [*passes, "lazy_masks"], x, mesh=mesh)
        assert model.kinds[-1] is LazyMask, name


@pytest.mark.parametrize("name", ["frames", "rows", "tril", "padding"])
def test_masked_blocks_are_skipped_and_open_ones_get_no_mask(name):
    model = surgery.apply_passes(Masked(MASKS[name]), ["lazy_masks"])
    with small_is_large(), torch.no_grad(), Kernels() as kernels:
        model(torch.randn(2, 2, 10, 10))
    assert sum(kernels.scores.values()) <= 2 * 0.65 * 100**2
    assert kernels.scores[True] <= 2 * 0.25 * 100**2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_recompute_as_they_computed(reentrant):
    def outside(block, x, mask):
        return checkpoint(block, x, mask, use_reentrant=reentrant)

    def inside(block, x, _):
        return checkpoint(lambda x: block(x, packed(x.size(1))), x, use_reentrant=reentrant)

    def read_later(block, x, mask):
        return outside(block, x, mask) * mask.sum() / 100

    for call in outside, inside, read_later:
        with small_is_large():
            check_passes(model := Masked(packed, call), ["ring", "lazy_masks"], torch.randn(2, 2, 9, 3))
        assert model.kinds[-1] is LazyMask or (reentrant and call is read_later)


def test_torchs_own_attention_and_autocast():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)

        def forward(self, x):
            self.mask = nn.Transformer.generate_square_subsequent_mask(20)
            return self.layer(x, self.mask, torch.arange(20.0).expand(2, -1) / -9)

    model, x = Encoder(), torch.randn(2, 20, 8)
    with small_is_large():
        reference = check_passes(model, ["lazy_masks"], x)
        with torch.autocast(x.device.type, torch.bfloat16):
            assert_same(model(x), reference(x), 2e-2)
    assert type(model.mask) is LazyMask
    assert_same(pickle.loads(pickle.dumps(model.mask)), reference.mask)


class Causal(torch.autograd.Function):
    """A mask that has a gradient though no operator gives it one, as a straight-through estimator's."""

    @staticmethod
    def forward(ctx, w, given=None):
        if given is None:
            return torch.ones(12, 12).tril()
        ctx.mark_dirty(given)
        return given.add_(w)

    @staticmethod
    def backward(ctx, grad):
        return grad.sum(0), None


class Program(nn.Module):
    def forward(self, source):
        names = {"torch": torch, "F": F, "i": torch.arange(12), "w": torch.ones(12, requires_grad=True)}
        exec(source, names := names | {"Causal": Causal, "checkpoint": checkpoint})
        return {name: names[name] for name in "abc" if name in names}


@pytest.mark.parametrize(
    "source",
    [
        "a = torch.zeros(12, 12); b = a[2:]; b[0] = 1; c = a + 1",
        "a = torch.zeros(12, 12); b = a.T[None]; a[1, 2:] = 1; c = b + 1; a[2] = 3",
        "a = i[:, None] < i; i.zero_(); b = a.clone(); b[0] = True",
        "a = torch.zeros(12, 12); b = a[1:]; b += w; c = a.sum(0)",
        "a = torch.ones(12, 12); a.numpy()[0] = 5; b = a.tril()",
        "a = torch.ones(12, 12); b = torch.empty(12, 12); torch.add(a, a, out=b); c = torch.cat([a, b])",
        "a = torch.ones(3); a.data = torch.ones(12, 12).tril()",
        "a = torch.nn.Parameter(torch.ones(12, 12)) * 2; b = torch.zeros(12, 12)[i, i]",
        "a = (i[:, None] < i); b = a.all(-1, keepdim=True); c = a.any()",
        "m = Causal.apply(w); a = m[None] * 2; (b,) = torch.autograd.grad((a * i).sum(), w)",
        "m = torch.ones(12, 12); v = m[1:]; Causal.apply(w, m); a = v * i; "
        "(b,) = torch.autograd.grad(a.sum(), w)",
        "checkpoint(lambda w: (w[:, None] * w)[None], w, use_reentrant=True).norm().backward(); a = w.grad",
        "m = torch.ones(12, 12); m.note = 3; m.numpy(); a = m * m.note",
        "m = torch.ones(12, 12); m[:2] = 0.0; m[2:] = -0.0; a = m.signbit()",
        "q = i.view(1, 1, 12, 1) * w[:3] / 9; m = i[:, None] >= i; "
        "a = torch.vmap(lambda q: F.scaled_dot_product_attention(q, q, q, m))(q)",
    ],
)
def test_any_other_use_gives_what_a_plain_tensor_gives(source):
    expected = Program()(source)
    with small_is_large():
        actual = surgery.apply_passes(Program(), ["lazy_masks"])(source)
    for name, tensor in expected.items():
        assert type(actual[name]) is torch.Tensor and actual[name].equal(tensor)
        assert (actual[name].stride(), actual[name].requires_grad) == (tensor.stride(), tensor.requires_grad)


def test_an_invalid_call_raises_torchs_own_error():
    model = surgery.apply_passes(Program(), ["lazy_masks"])
    with small_is_large(), pytest.raises(RuntimeError, match="Subtraction"):
        model("(i[:, None] < i) - (i[:, None] < i)")


METHODS = ["abs()", "tril(1)", "triu(-3)", "int()", "half()", "T", "logical_not()", "clamp(min=1)"]


def random_formula(rng, depth):
    """Source text for a 12 x 12 tensor."""
    if not depth:
        row, column = (
            rng.choice(["i", "i // 4", "i % 3", "(i * 30).byte()", "i - 5.5", "1 / (i - 3)", "i > 6"])
            for _ in "ab"
        )
        return f"(({row})[:, None] {rng.choice(['<=', '==', '!=', '-', '*', '+'])} ({column}))"
    a, b = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth))
    return rng.choice(
        [
            f"({a} {rng.choice(['&', '|', '^', '+', '-', '*', '==', '>'])} {b})",
            f"({a} {rng.choice(['==', '!=', '<', '%', '*'])} {rng.choice([0, 2, -1.5])})",
            f"torch.where({a}.bool(), {b}, {rng.choice([0, -2.5])})",
            f"{a}.{rng.choice(METHODS)}",
        ]
    )


def test_the_bounds_of_a_block_hold_its_values(trial):
    class Bounding(nn.Module):
        def forward(self, source):
            mask = eval(source, {"torch": torch, "i": torch.arange(12)})
            return mask.formula.bounds(4) if type(mask) is LazyMask else None, mask

    model, known = surgery.apply_passes(Bounding(), ["lazy_masks"]), 0
    for seed in seeds(400, trial, 70):
        source = random_formula(rng := random.Random(seed), rng.randrange(4))
        try:
            _, expected = Bounding()(source)
        except RuntimeError:
            continue
        with small_is_large():
            bounds, actual = model(source)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, msg=source)
        if bounds is not None:
            low, high, is_unknown = (x.to(expected.device)[:, None, :, None] for x in bounds)
            blocks = expected.reshape(3, 4, 3, 4)
            assert (((low <= blocks) & (blocks <= high)) | is_unknown).all(), source
            known += int((~is_unknown).sum())
    assert known > 1000


def test_an_excluded_module_gets_a_plain_mask():
    model, x = Masked(packed), torch.randn(2, 2, 9, 3)
    expected = copy.deepcopy(model)(x)
    with small_is_large():
        assert_same(surgery.apply_passes(model, [("lazy_masks", {"exclude": "blocks.1"})])(x), expected)
    assert model.kinds == [torch.Tensor]
