"""``ulysses`` and ``ring`` on small models."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check_passes, counted, device_type, inferred, rank
from programs import seeds
from support.costs import Traffic
from support.sequence import Attention, Block
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from surgery import apply_passes, register_attention, report, undo
from surgery.comm.group import Group
from surgery.comm.host import gather_numbers
from surgery.testing import assert_pass_contract

HYBRID = ["ulysses", "ring"]
each_way = pytest.mark.parametrize("passes", [["ulysses"], ["ring"], HYBRID], ids="+".join)


class Joint(nn.Module):
    """Attends over text and image tokens together, with a complex rotary embedding."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(Attention()) for _ in range(2))

    def forward(self, image, text, valid):
        mask = F.pad(torch.arange(8) < valid[:, None], (0, image.size(1)), value=True)[:, None, None]
        turns = torch.polar(torch.ones(20, 4), torch.arange(20.0)[:, None] * torch.arange(4))
        for block in self.blocks:
            pairs = torch.view_as_complex(torch.cat([text, image], 1).unflatten(-1, (4, 2)))
            text, image = block(torch.view_as_real(pairs * turns).flatten(-2), mask=mask).split([8, 12], 1)
        return image + text.mean(1, keepdim=True)


class KernelCalls(TorchDispatchMode):
    """The (queries, keys, causal) of each fused call, and the largest tensor made."""

    def __init__(self):
        super().__init__()
        self.calls, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, nn.Parameter}:
            return NotImplemented
        if func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.calls.append((args[0].size(2), args[1].size(2), args[4:5] == (True,)))
        out = func(*args, **(kwargs or {}))
        self.largest = max(self.largest, out.numel() if isinstance(out, torch.Tensor) else 0)
        return out


def random_mask(rng, batch, heads, queries, keys):
    shape = [rng.choice([1, n]) for n in (batch, heads, queries)] + [keys]
    keep = torch.rand(shape[rng.choice([0, 0, 2]) :]) < 0.6
    if rng.random() < 0.3:  # a sliding window, which masks whole blocks
        keep = (torch.arange(queries)[:, None] - torch.arange(keys)).abs() < 3
    kind = rng.choice(["boolean", "infinite", "bias", "learned"])
    if kind == "boolean":
        return keep
    mask = torch.randn(keep.shape, dtype=torch.float64)
    return (
        mask.masked_fill(~keep, -torch.inf) if kind == "infinite" else mask.requires_grad_(kind == "learned")
    )


class Sharded(nn.Module):
    """Shards the context too, and makes the mask an input so that its gradient is compared."""

    def __init__(self, attention, mask):
        super().__init__()
        self.before, self.attention = Attention(), attention
        self.mask = nn.Parameter(mask) if mask is not None and mask.requires_grad else mask

    def forward(self, x, context):
        return self.attention(x, None if context.shape == x.shape else self.before(context), self.mask)


@pytest.mark.ranks(3, 4)
@each_way
def test_random_attention(passes, world_size, trial):
    for seed in seeds(30, trial, world_size):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        heads, key_heads = rng.choice([(30, 30), (6, 2), (2, 1), (1, 1), (4, 4), (9, 3), (5, 5)])
        batch, queries = rng.choice([1, 2]), rng.choice([1, 2, 5, 17, 23])
        keys, causal = rng.choice([queries, queries, 3, 20]), rng.random() < 0.35
        mask = None if causal or rng.random() < 0.3 else random_mask(rng, batch, heads, queries, keys)
        attention = Attention(
            heads,
            key_heads,
            rng.choice([8, 5]),
            rng.choice([None, 3]),
            is_causal=causal,
            scale=rng.choice([None, 0.7]),
        )
        x, context = torch.randn(batch, queries, 8).double(), torch.randn(batch, keys, 8).double()
        try:
            check_passes(Sharded(attention, mask).double(), passes, x, context, tolerance=1e-10)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {attention.options}, {heads}, {x.shape}, {keys}") from error


@pytest.mark.ranks(2, 4)
@each_way
def test_a_mask_stays_in_step_with_joined_tokens(passes):
    assert_pass_contract(Joint(), passes, (torch.randn(2, 12, 8), torch.randn(2, 8, 8), torch.tensor([2, 5])))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("passes", ["ulysses", "ring"])
def test_rows_masked_with_the_lowest_float(passes):
    model, x = Attention(), torch.randn(2, 10, 8)
    mask = torch.full((10, 10), torch.finfo(torch.float32).min).triu(1)
    mask[:, :2] = mask.min()  # left padding: the first two queries see nothing
    expected = model(x, mask=mask)
    assert_same(apply_passes(model, passes)(x, mask=mask), expected)


def by_hand(q, k, v):
    return (q @ k.mT / 3).softmax(-1) @ v


@pytest.mark.ranks(2)
@each_way
def test_hand_written_attention_beside_sdpa_is_exact(passes):
    check_passes(
        nn.Sequential(Block(Attention()), Block(Attention(kernel=by_hand))), passes, torch.randn(2, 17, 8)
    )


@pytest.mark.ranks(3)
@pytest.mark.parametrize("passes", ["ulysses", "ring"])
def test_dropout_is_the_one_device_draw(passes):
    assert_pass_contract(Block(Attention(6, 2, dropout_p=0.3, is_causal=True)), passes, torch.randn(2, 17, 8))


@pytest.mark.ranks(4)
@each_way
def test_whole_keys_are_not_exchanged(passes):
    model, x, context = Attention(), torch.randn(1, 24, 8), torch.randn(1, 7, 8)
    check_passes(model, passes, x, context)
    with torch.no_grad(), Traffic() as traffic, KernelCalls() as kernel:
        model(x, context)
    assert kernel.calls == [(6, 7, False)]
    assert traffic.received == [18 * 8 * 4]  # only the final gather of the output


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("heads", "key_heads", "own", "used"),
    [(8, 8, [2] * 4, [2] * 4), (8, 2, [2] * 4, [1] * 4), (6, 2, [2, 2, 1, 1], [1, 2, 1, 1])],
)
def test_ulysses_receives_only_the_key_heads_that_it_uses(heads, key_heads, own, used):
    model, x = apply_passes(Attention(heads, key_heads), ["ulysses"]), torch.randn(2, 20, 8)
    with torch.no_grad(), Traffic() as traffic:
        model(x)
    per_token_and_head, mine = 2 * 8 * 4, own[rank()]
    there, back, _ = traffic.received  # q, k and v share one exchange
    assert there == 15 * (mine + 2 * used[rank()]) * per_token_and_head
    assert back == 5 * (heads - mine) * per_token_and_head


@pytest.mark.ranks(4)
def test_the_ring_balances_causal_work_and_makes_no_score_matrix():
    model = apply_passes(Attention(1, is_causal=True), ["ring"])
    with KernelCalls() as kernel:
        model(torch.randn(1, 256, 8)).sum().backward()
    pairs = sum(q * (q + 1) // 2 if causal else q * k for q, k, causal in kernel.calls)
    assert gather_numbers([pairs], Group.world()) == [[256 * 257 // 2 // 4]] * 4
    assert kernel.largest <= 4 * 256 * 8


@pytest.mark.ranks(2, 4)
def test_a_half_precision_ring_does_not_drift():
    q, k, v = ((torch.randn(1, 2, 256, 16) * size).bfloat16() for size in (4, 4, 1))
    mask = (torch.arange(256) < 128)[None]
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask)

    class Core(nn.Module):
        def forward(self, qkv):
            return F.scaled_dot_product_attention(*qkv.unbind(), mask)

    one_device, ring = (
        model(torch.stack([q, k, v])) - exact for model in (Core(), apply_passes(Core(), ["ring"]))
    )
    assert ring.abs().max() <= 2 * one_device.abs().max() and ring.norm() <= 2 * one_device.norm()


@pytest.mark.ranks(4)
@each_way
def test_modes_and_checkpointing(passes):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=False)
            return x

    model, x = Checkpointed(Block(Attention(is_causal=True)), Block(Attention())), torch.randn(2, 17, 8)
    reference = check_passes(model, passes, x)
    with torch.inference_mode():
        assert_same(model(x), reference(x))
    with torch.autocast(device_type()):
        assert_same(model(x), reference(x), 3e-2)


@pytest.mark.ranks(4)
def test_the_hybrids_axes():
    mesh = init_device_mesh(device_type(), (2, 2), mesh_dim_names=("ulysses", "ring"))
    far, near = (rank() % 2, rank() % 2 + 2), (rank() // 2 * 2, rank() // 2 * 2 + 1)
    for passes, options, ring in [
        (HYBRID, {}, far),
        (HYBRID[::-1], {"mesh": {"ulysses": 2, "ring": 2}}, far),
        (["ulysses", ("ring", {"adjacent": "ring"})], {}, near),
        (HYBRID, {"mesh": mesh}, near),
    ]:
        model = Attention(is_causal=True)
        check_passes(model, passes, torch.randn(2, 17, 8), **options)
        assert model.forward.wrapper.context.attention.ring.ranks == ring
        assert "ring=2 x ulysses=2" in str(report(model))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("axis", ["ulysses", "ring"])
def test_subgroups_with_different_data(axis):
    model = Block(Attention())
    torch.manual_seed(rank() % 2)
    assert_pass_contract(model, [axis], torch.randn(2, 9 + rank() % 2, 8), mesh={axis: 2, "data": 2})


@pytest.mark.ranks(3)
@pytest.mark.parametrize("passes", ["ulysses", "ring"])
@pytest.mark.parametrize("batch_first", [True, False])
def test_multihead_attention(passes, batch_first):
    x, padding = torch.randn(2, 11, 8), torch.arange(11) >= torch.tensor([11, 4])[:, None]
    x = x if batch_first else x.transpose(0, 1)

    class SelfAttention(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, batch_first=batch_first)

        def forward(self, x, **options):
            return self.attention(x, x, x, key_padding_mask=padding, **options)

    for need_weights in True, False:
        reference = check_passes(
            model := SelfAttention().eval(), passes, x, kwargs={"need_weights": need_weights}
        )
    with torch.no_grad():  # the fast path
        torch.testing.assert_close(model(x), reference(x))
    with torch.no_grad(), Traffic() as traffic:
        model(x, need_weights=False)
    hops = ["receive", "receive", "send", "send"] * 2  # of keys and of values
    assert traffic.kinds == [*(hops if passes == "ring" else ["all-to-all"] * 2), "all-gather"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("passes", ["ulysses", "ring"])
def test_torchs_transformer_and_its_fast_paths(passes):
    model = nn.Transformer(8, 2, 2, 1, 16, dropout=0.1, batch_first=True)
    x, y, padding = (
        torch.randn(2, 12, 8),
        torch.randn(2, 7, 8),
        torch.arange(12) >= torch.tensor([9, 4])[:, None],
    )
    options = {"tgt_mask": model.generate_square_subsequent_mask(7), "src_key_padding_mask": padding}
    reference = check_passes(model, passes, x, y, kwargs=options)
    model.eval(), reference.eval()
    for options in {}, {"src_key_padding_mask": padding}:  # the second gives nested tensors, and zeros
        with torch.no_grad():
            expected = reference.encoder(x, **options)
        with KernelCalls() as kernel, torch.no_grad():
            assert_same(model.encoder(x, **options), expected)
        assert kernel.calls


def foreign(q, k, v, slopes):
    """(batch, tokens, heads, features), with an argument for each head and a second result."""
    assert q.data_ptr() and type(q) is torch.Tensor
    q, k, v = (t.transpose(1, 2) for t in (q * slopes[:, None], k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(
        1, 2
    ), "statistics"


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("heads", "key_heads"), [(6, 2), (2, 2)])
def test_a_registered_kernel(heads, key_heads):
    kernel = register_attention(
        foreign,
        sequence_dim=1,
        heads_dim=2,
        on_heads=lambda heads, q, k, v, slopes: foreign(q, k, v, slopes[heads]),
    )

    def attend(*tensors):
        return kernel(*(t.transpose(1, 2) for t in tensors), torch.arange(1.0, heads + 1))[0].transpose(1, 2)

    for passes in "ulysses", "ring":
        check_passes(Attention(heads, key_heads, kernel=attend), passes, torch.randn(2, 11, 8))


@pytest.mark.ranks(2)
def test_a_registered_operator_needs_no_change_to_the_model():
    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return by_hand(q, k, v)

    torch.library.custom_op("tests::attend", attend, mutates_args=())
    register_attention(torch.ops.tests.attend, sequence_dim=2, heads_dim=1)
    model, x = Attention(kernel=torch.ops.tests.attend), torch.randn(2, 11, 8)
    expected = inferred(model, x)
    assert_same(inferred(apply_passes(model, ["ulysses"], strict=True), x), expected)
    by_name = Attention(kernel=lambda q, k, v: torch.ops.tests.attend(v=v, q=q, k=k))
    expected = inferred(by_name, x)
    assert_same(inferred(apply_passes(by_name, ["ulysses"], strict=True), x), expected)


@pytest.mark.ranks(2)
def test_a_registered_kernel_may_be_called_by_keyword():
    def foreign(q, k, v, gain=1):
        return by_hand(q, k, v) * gain

    kernel = register_attention(foreign, sequence_dim=2, heads_dim=1)
    for call in lambda q, k, v: kernel(gain=2, v=v, k=k, q=q), lambda q, k, v: kernel(q, v=v, k=k):
        check_passes(Attention(kernel=call), ["ulysses"], torch.randn(2, 11, 8))


@pytest.mark.ranks(2)
def test_entry_and_dim_options():
    model = nn.Sequential(nn.Linear(8, 8), Block(Attention()))
    check_passes(model, [("ulysses", {"entry": "0", "dim": 1})], x := torch.randn(2, 12, 8))
    assert counted(model, x)[1] == counted(undo(copy.deepcopy(model)), x)[1] / 2
    with pytest.raises(RuntimeError, match=r"the sequence dim is 3, but the input has shape \(2, 12, 8\)"):
        apply_passes(undo(model), [("ulysses", {"dim": 3})])(x)
