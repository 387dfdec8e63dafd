"""``ulysses`` with ``heads=``: a few heads at a time, overlapped with their exchanges."""

import copy
import pickle
import random
import weakref
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise, product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import assert_same, check_passes, inferred
from programs import seeds
from stacks import Stack, check_training
from standin.kernels import installed, launches
from support.costs import Traffic
from support.sequence import Attention, Block
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import surgery
from surgery import apply_passes, register_attention, report
from surgery.comm.simulation import Simulation
from surgery.sharding.attention.grid import key_heads_of, rounds_of

from .test_attention_kernels import CALLS, model_of
from .test_higher_order import Flex, block_mask
from .test_lazy_masks import small_is_large
from .test_sequence import Joint, Sharded, foreign, random_mask

ONE = ("ulysses", {"heads": 1})
FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


class Watch(TorchDispatchMode):
    """The ``events`` of attention's kernels, and the most bytes that tensors made inside take at once."""

    def __init__(self):
        super().__init__()
        self.events, self.live, self.peak = [], weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, nn.Parameter}:
            return NotImplemented
        self.events += ["attend"] * (func in (FORWARD, BACKWARD))
        out = func(*args, **(kwargs or {}))
        for x in out if isinstance(out, tuple) else [out]:
            if type(x) is torch.Tensor and not x.is_meta:
                self.live[x.untyped_storage()] = x.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return out


@contextmanager
def events():
    """The kernels, and the start of each asynchronous all-to-all and the wait for it, by its number."""
    start, numbers = dist.all_to_all_single, iter(range(1000))

    def watched(*args, async_op=False):
        work, number = start(*args, async_op=async_op), next(numbers)
        watch.events.append(f"start {number}" if async_op else "blocking")
        return work and mock.Mock(wait=lambda: (watch.events.append(f"wait {number}"), work.wait()))

    with mock.patch.object(dist, "all_to_all_single", watched), Watch() as watch:
        yield watch.events


def test_a_round_has_the_key_heads_of_the_one_before_or_none_of_them():
    for start, count, served, most in product(range(7), range(1, 10), range(1, 6), range(1, 7)):
        runs = rounds_of((start, start + count), served, most)
        assert [head for run in runs for head in range(*run)] == list(range(start, start + count))
        assert all(0 < stop - first <= most for first, stop in runs)
        assert len(runs) == 1 or count > most
        assert all(a == b or a[1] == b[0] for a, b in pairwise(key_heads_of(run, served) for run in runs))


@pytest.mark.parametrize(("heads", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError)])
def test_a_bad_count_is_refused(heads, error):
    with pytest.raises(error, match="option 'heads' of ulysses must be"):
        apply_passes(Attention(), [("ulysses", {"heads": heads})])


def test_the_option_is_reported_and_pickled():
    model = pickle.loads(pickle.dumps(apply_passes(Attention(), [("ulysses", {"heads": 2})])))
    assert "its heads 2 at a time" in str(report(model))
    assert "at a time" not in str(report(apply_passes(Attention(), ["ulysses"])))


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("ring", [[], ["ring"]], ids=["ulysses", "hybrid"])
def test_random_attention(ring, world_size, trial):
    for seed in seeds(16, trial, world_size):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        key_heads = rng.choice([1, 2, 3, 5, 7, 8])
        heads, most = key_heads * rng.choice([1, 2, 3, 4, 6]), rng.choice([1, 1, 2, 3])
        batch, queries = rng.choice([1, 2]), rng.choice([1, 2, 5, 12, 23])
        keys, causal = rng.choice([queries, queries, 3, 20]), rng.random() < 0.35
        mask = None if causal or rng.random() < 0.3 else random_mask(rng, batch, heads, queries, keys)
        attention = Attention(heads, key_heads, rng.choice([8, 5]), rng.choice([None, 3]), is_causal=causal)
        x, context = torch.randn(batch, queries, 8).double(), torch.randn(batch, keys, 8).double()
        passes = rng.sample([("ulysses", {"heads": most}), *ring], 1 + len(ring))
        try:
            reference = check_passes(
                model := Sharded(attention, mask).double(), passes, x, context, tolerance=1e-10
            )
            assert_same(inferred(model, x, context), inferred(reference, x, context), 1e-10)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {passes}, {heads}, {key_heads}, {x.shape}, {keys}") from error


@pytest.mark.ranks(2)
def test_each_kernel_hides_the_exchanges_beside_it_in_both_passes():
    model, x = apply_passes(Attention(6), [ONE]), torch.randn(1, 10, 8)
    expected = [
        *("start 0", "wait 0"),
        *("start 1", "attend", "start 2", "wait 1"),
        *("start 3", "attend", "wait 2", "start 4", "wait 3"),
        *("attend", "wait 4", "start 5", "wait 5"),
    ]
    with events() as inference:
        inferred(model, x)
    with events() as forward:
        loss = model(x).sum()
    with events() as backward:
        loss.backward()
    assert inference == forward == backward == expected


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("heads", "key_heads", "most", "rounds"), [(16, 16, 2, 2), (16, 4, 1, 4), (18, 3, 2, 3)]
)
def test_the_same_bytes_travel_in_two_exchanges_a_round(heads, key_heads, most, rounds):
    def exchanges(**options):
        model = apply_passes(Attention(heads, key_heads), [("ulysses", options)])
        with Traffic() as traffic:
            model(torch.randn(2, 21, 8)).sum().backward()
        return [message.received for message in traffic.messages if message.kind == "all-to-all"]

    at_once, in_rounds = exchanges(), exchanges(heads=most)
    assert (len(at_once), len(in_rounds), sum(in_rounds)) == (4, 4 * rounds, sum(at_once))
    assert exchanges(heads=heads) == at_once


def peak(model, passes, backward, **kwargs):
    """On one of four ranks, in units of its shard of the query."""
    x = torch.randn(1, 256, 8)
    with Simulation(1, 4, Counter(), torch.Tensor.zero_).running():
        model = apply_passes(copy.deepcopy(model).requires_grad_(False), passes)
        with Watch() as watch:
            out = model(x.requires_grad_(backward), **kwargs)
            backward and out.sum().backward()
    return watch.peak / (64 * model.q.out_features * 4)


@pytest.mark.parametrize(
    ("key_heads", "backward", "most"),
    [(32, False, 0.65), (32, True, 0.95), (8, False, 0.92), (8, True, 0.88)],
)
def test_the_peak_falls(key_heads, backward, most):
    model = Attention(32, key_heads, features=64)
    assert peak(model, [ONE], backward) <= most * peak(model, ["ulysses"], backward)


@pytest.mark.parametrize("ring", [[], ["ring"]], ids=["ulysses", "hybrid"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_the_rounds_share_one_mask(ring, dtype):
    model, mask = Attention(32, features=2), torch.ones(256, 256, dtype=dtype)
    assert peak(model, [ONE, *ring], True, mask=mask) <= 1.1 * peak(
        model, ["ulysses", *ring], True, mask=mask
    )


@pytest.mark.ranks(4)
@pytest.mark.parametrize("other", ["ring", "tensor_parallel", "data_parallel", "shard_weights"])
def test_training_with_checkpoints_beside_another_pass(other):
    model = Stack(2, dim=36, heads=18, key_heads=6, dropout=0.1, checkpointed=True)
    with events() as seen:
        check_training(model, [ONE, other], torch.randn(2, 11, 5))
    assert "start 9" in seen


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("ring", "reentrant"), [([], False), ([], True), (["ring"], False)])
def test_a_checkpoint_that_ends_with_attention(ring, reentrant):
    """Its second run stops at the last tensor that is saved, where some ranks have no head."""

    def kernel(*tensors):
        return checkpoint(F.scaled_dot_product_attention, *tensors, use_reentrant=reentrant)

    check_passes(Attention(9, kernel=kernel), [ONE, *ring], torch.randn(2, 11, 8))


@pytest.mark.ranks(2)
def test_joined_tokens_dropout_and_modes():
    check_passes(Joint(), [ONE], torch.randn(2, 12, 8), torch.randn(2, 8, 8), torch.tensor([2, 5]))
    check_passes(Block(Attention(6, 2, dropout_p=0.3)), [ONE], x := torch.randn(2, 17, 8))
    check_passes(Attention(6, 2), [ONE], x, torch.randn(2, 7, 8))
    check_passes(Attention(5), [ONE], x[0])
    reference = check_passes(model := Block(Attention(6, 3)), [ONE], x)
    with torch.inference_mode():
        assert_same(model(x), reference(x))
    with torch.autocast(x.device.type):
        assert_same(model(x), reference(x), 3e-2)


@pytest.mark.ranks(2)
def test_second_derivatives_and_a_second_backward_pass():
    reference, x = Attention(6, 3).double(), torch.randn(2, 7, 8).double().requires_grad_()
    runs = []
    for model in apply_passes(copy.deepcopy(reference), [ONE]), reference:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            loss = model(x).square().sum()
        (first,) = torch.autograd.grad(loss, x, retain_graph=True)
        (again,) = torch.autograd.grad(loss, x, create_graph=True)
        runs.append([first, again, *torch.autograd.grad(again.square().sum() + loss, x)])
    for actual, expected in zip(*runs):
        assert_same(actual, expected, 1e-10)


class Windows(Attention):
    def __init__(self, per_head):
        super().__init__(10, 5)
        self.per_head = per_head

    def forward(self, x):
        at = torch.arange(x.size(1))
        width = torch.arange(2, 12)[:, None, None] if self.per_head else 4
        return super().forward(x, mask=(at[:, None] - at).abs() < width)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("ring", [[], ["ring"]], ids=["ulysses", "hybrid"])
def test_lazy_masks(ring):
    for per_head in False, True:
        with (
            small_is_large(),
            mock.patch("surgery.local.formula.Formula.write_to", side_effect=AssertionError),
        ):
            check_passes(Windows(per_head), ["lazy_masks", ONE, *ring], torch.randn(2, 21, 8))


@pytest.mark.ranks(2)
def test_other_libraries_kernels():
    with installed():
        for (name, call), most in zip(CALLS.items(), [1, 2] * len(CALLS)):
            model, x = model_of(call, 9, 3), torch.randn(2, 11, 8)
            try:
                check_passes(model, [("ulysses", {"heads": most})], x)
            except Exception as error:
                raise AssertionError(name) from error
            launches.clear()
            inferred(model, x)
            is_packed = name.endswith("kv") and name != "flash 3 qkv"
            assert is_packed or max(each.heads for each in launches) <= most, name


@pytest.mark.ranks(3)
def test_a_registered_kernel_is_told_each_rounds_heads():
    def on_heads(heads, q, k, v, slopes):
        assert heads.stop - heads.start == q.size(2) <= 2
        return foreign(q, k, v, slopes[heads])

    def attend(*tensors):
        return kernel(*(t.transpose(1, 2) for t in tensors), torch.arange(1.0, 15))[0].transpose(1, 2)

    kernel = register_attention(foreign, sequence_dim=1, heads_dim=2, on_heads=on_heads)
    check_passes(Attention(14, 2, kernel=attend), [("ulysses", {"heads": 2})], torch.randn(2, 11, 8))


@pytest.mark.ranks(2)
def test_a_kernel_that_gives_the_query_no_gradient():
    """One rank gets new keys in a round in which the other keeps its own."""
    kernel = register_attention(
        lambda q, k, v: F.scaled_dot_product_attention(q.detach(), k, v, enable_gqa=True),
        sequence_dim=2,
        heads_dim=1,
    )
    model = Attention(9, 3, kernel=kernel)
    model.q.requires_grad_(False)
    check_passes(model, [ONE], torch.randn(2, 11, 8))


@pytest.mark.ranks(4)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    model, x = Block(Flex(6, 2)), torch.randn(2, 9, 8)
    with (
        mock.patch.object(flex, "_validate_device"),
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
    ):
        check_passes(model, [ONE], x, kwargs={"mask": block_mask(x, 6)})
    assert sum(call.kwargs.get("async_op", 0) for call in exchange.mock_calls) == 8


@pytest.mark.ranks(2)
def test_graphs_attend_all_heads_at_once():
    reference, x = Block(Attention(6, 3, is_causal=True)), torch.randn(2, 11, 8)
    model = apply_passes(copy.deepcopy(reference), [ONE], strict=True)
    assert_same(inferred(surgery.export(model, x), x), inferred(reference, x))
    model.attention.compile(backend="aot_eager", fullgraph=True)
    runs = [torch.autograd.grad(each(x.requires_grad_()).square().sum(), x)[0] for each in (model, reference)]
    assert_same(*runs)
