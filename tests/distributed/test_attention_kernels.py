"""Other libraries' attention kernels with no set-up, on the stand-ins in ``tests/standin/libraries``."""

import copy
import inspect
import pickle
import sys
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import Net, assert_same, check_passes, inferred, rank
from standin.kernels import installed, launch, launches
from support.sequence import Attention, Block
from torch import nn

from surgery import apply_passes, register_attention, report, undo

HEADS, KEY_HEADS, TOKENS = 6, 2, 11


@pytest.fixture
def rank_context():
    return installed


def flash(name="flash_attn_func"):
    return getattr(import_module("flash_attn"), name)


def flash3(name="flash_attn_func"):
    return getattr(import_module("flash_attn_interface"), name)


def sage(name="sageattn"):
    return getattr(import_module("sageattention"), name)


def xformers(*args, **kwargs):
    return import_module("xformers.ops").memory_efficient_attention(*args, **kwargs)


def masks():
    return import_module("xformers.ops.fmha.attn_bias")


def npu(*args, **kwargs):
    return import_module("torch_npu").npu_fusion_attention(*args, **kwargs)


def values(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(2))


def all_heads(x, like):
    return x.repeat_interleave(like.size(2) // x.size(2), 2)


def with_lse(out, lse, *_):
    return out * lse.detach().transpose(1, 2)[..., None]


def varlen(kernel, *tensors, **options):
    """Each sample is two sequences."""
    q, k = tensors[0], tensors[-1]
    starts = [
        torch.tensor(
            [
                *(at + cut for at in range(0, len(x) * x.size(1), x.size(1)) for cut in (0, 2)),
                len(x) * x.size(1),
            ]
        )
        for x in (q, k)[: len(tensors)]
    ]
    out = kernel(*(x.flatten(0, 1) for x in tensors), *starts, *[TOKENS] * len(starts), **options)
    if options.get("return_attn_probs"):
        out = out[0] * out[1].detach().T[..., None]
    return out.unflatten(0, q.shape[:2])


def bias_of(q, k):
    """It has a gradient, and is sharded as the queries are."""
    bias = q[..., :1].transpose(1, 2) * values(16)
    return bias[..., : k.size(1)]


def in_groups(q, k, v):
    q = q.unflatten(2, (k.size(2), -1))
    k, v = (x.unsqueeze(3).expand(-1, -1, -1, q.size(3), -1) for x in (k, v))
    bias = values(len(q), *q.shape[2:4], q.size(1), 16)[..., : k.size(1)]
    return xformers(q, k, v, bias).flatten(2, 3)


def heads_in_batch(q, k, v):
    tensors = (all_heads(x, q).transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    return xformers(*tensors).unflatten(0, (len(q), -1)).transpose(1, 2)


def block_diagonal(q, k, v):
    tensors = (all_heads(x, q).flatten(0, 1)[None] for x in (q, k, v))
    return xformers(*tensors, masks().BlockDiagonalMask([0, 3, len(q) * q.size(1)])).view(q.shape)


def npu_in(layout, q, k, v, **options):
    turn = {"BNSD": (1, 2), "SBH": (0, 1)}.get(layout, (0, 0))
    tensors = (x.transpose(*turn).flatten(2, 3 if len(layout) == 3 else 2) for x in (q, k, v))
    out, largest, *_ = npu(*tensors, q.size(2), layout, scale=0.3, **options)
    return with_lse(out.transpose(*turn).reshape(q.shape), largest[..., 0])


def npu_packed(q, k, v):
    ends = [[x.size(1) * (index + 1) for index in range(len(x))] for x in (q, k)]
    tensors = (x.flatten(0, 1) for x in (q, k, v))
    out = npu(*tensors, q.size(2), "TND", actual_seq_qlen=ends[0], actual_seq_kvlen=ends[1])[0]
    return out.view(q.shape)


#: Each takes and returns (batch, tokens, heads, features).
CALLS = {
    "flash": lambda q, k, v: with_lse(*flash()(q=q, k=k, v=v, return_attn_probs=True)),
    "flash causal": lambda q, k, v: flash()(q, k, v, 0.0, 0.3, True, alibi_slopes=values(q.size(2))),
    "flash window": lambda q, k, v: flash()(q, k, v, window_size=(7, 6)),
    "flash slopes": lambda q, k, v: flash()(q, k, v, alibi_slopes=values(len(q), q.size(2))),
    "flash kv": lambda q, k, v: flash("flash_attn_kvpacked_func")(q, torch.stack([k, v], 2)),
    "flash qkv": lambda q, k, v: flash("flash_attn_qkvpacked_func")(
        torch.stack([q, all_heads(k, q), all_heads(v, q)], 2), causal=True
    ),
    "flash varlen": lambda q, k, v: varlen(flash("flash_attn_varlen_func"), q, k, v, return_attn_probs=True),
    "flash varlen kv": lambda q, k, v: varlen(
        flash("flash_attn_varlen_kvpacked_func"), q, torch.stack([k, v], 2)
    ),
    "flash varlen qkv": lambda q, k, v: varlen(
        flash("flash_attn_varlen_qkvpacked_func"), torch.stack([q, all_heads(k, q), all_heads(v, q)], 2)
    ),
    "flash 3": lambda q, k, v: with_lse(
        *flash3()(q, k, v, k_descale=values(len(k), k.size(2)), return_attn_probs=True)
    ),
    "flash 3 varlen": lambda q, k, v: varlen(flash3("flash_attn_varlen_func"), q, k, v, causal=True),
    "flash 3 qkv": lambda q, k, v: flash3("flash_attn_qkvpacked_func")(
        torch.cat([q, k, v], 2), num_heads_q=q.size(2)
    ),
    "sage": lambda q, k, v: q * with_lse(*sage()(q, k, v, tensor_layout="NHD", return_lse=True)),
    "sage HND": lambda q, k, v: (
        q * sage()(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True).transpose(1, 2)
    ),
    "sage mask": lambda q, k, v: (
        q
        * sage("sageattn_qk_int8_pv_fp16_triton")(
            q, k, v, "NHD", attn_mask=values(q.size(2), q.size(1), k.size(1))
        )
    ),
    "sage varlen": lambda q, k, v: q * varlen(sage("sageattn_varlen"), q, k, v),
    "xformers bias": lambda q, k, v: xformers(q, all_heads(k, q), all_heads(v, q), bias_of(q, k)),
    "xformers causal bias": lambda q, k, v: xformers(
        q, all_heads(k, q), all_heads(v, q), masks().LowerTriangularMask().add_bias(bias_of(q, k))
    ),
    "xformers groups": in_groups,
    "xformers three dims": heads_in_batch,
    "xformers blocks": block_diagonal,
    "npu BSND": lambda q, k, v: npu_in(
        "BSND", q, k, v, atten_mask=values(len(q), 1, q.size(1), k.size(1)) > 0.9
    ),
    "npu BNSD": lambda q, k, v: npu_in("BNSD", q, k, v, pse=values(1, q.size(2), q.size(1), k.size(1))),
    "npu BSH": lambda q, k, v: npu_in("BSH", q, k, v, sink=values(q.size(2))),
    "npu SBH": lambda q, k, v: npu_in("SBH", q, k, v, atten_mask=values(32, 32) > 0, sparse_mode=3),
    "npu TND": npu_packed,
}
_PACK_QUERIES_WITH_KEYS = {"flash qkv", "flash varlen qkv", "flash 3 qkv", "xformers blocks"}


def by_tokens(kernel, *tensors):
    return kernel(*(x.transpose(1, 2) for x in tensors)).transpose(1, 2)


def model_of(kernel, heads=HEADS, key_heads=KEY_HEADS):
    return Block(Attention(heads, key_heads, kernel=partial(by_tokens, kernel)))


def seen(model, *inputs, **kwargs):
    """What the kernel is given on this rank."""
    launches.clear()
    inferred(model, *inputs, **kwargs)
    (only,) = launches
    return only


def check(name, passes, *inputs, heads=(HEADS, KEY_HEADS), kwargs=None, **options):
    """Strictly, with gradients. It gives what the kernel sees on this rank, and on one device."""
    model = model_of(CALLS[name], *heads)
    try:
        reference = check_passes(model, passes, *inputs, kwargs=kwargs, **options)
        assert not report(model).gathers
    except Exception as error:
        raise AssertionError(f"{name} under {passes}") from error
    return seen(model, *inputs, **kwargs or {}), seen(reference, *inputs, **kwargs or {})


def share_of(count, ranks=4):
    """An idle rank runs one."""
    return max(count // ranks + (rank() < count % ranks), 1)


@pytest.mark.ranks(4)
def test_each_rank_gets_all_tokens_of_its_heads():
    """Four ranks divide neither the heads, nor their groups, nor the tokens."""
    for name in CALLS:
        own, whole = check(name, "ulysses", torch.randn(2, TOKENS, 8))
        part = "batch" if name == "xformers three dims" else "heads"
        assert own == whole._replace(**{part: share_of(getattr(whole, part))}), name


@pytest.mark.ranks(2)
def test_a_batch_is_split_where_it_lies_unless_it_is_packed():
    for name in CALLS:
        own, whole = check(name, "data_parallel", torch.randn(3, TOKENS, 8))
        if "varlen" in name or name in ("xformers blocks", "npu TND"):
            assert own == whole._replace(heads=HEADS // 2), name
        else:
            assert own == whole._replace(batch=whole.batch // 3 * share_of(3, 2)), name


@pytest.mark.ranks(2)
def test_tensor_parallel_leaves_the_heads_where_they_are():
    for name in CALLS:
        own, whole = check(name, "tensor_parallel", torch.randn(2, TOKENS, 8))
        assert own.batch * own.heads * 2 == whole.batch * whole.heads, name


@pytest.mark.ranks(2)
def test_whole_keys_are_not_exchanged_unless_positions_matter():
    in_place = {"flash", "flash kv", "flash 3", "npu BSH"}
    in_place |= {"xformers bias", "xformers groups", "xformers three dims"}
    for name in [name for name in CALLS if name not in _PACK_QUERIES_WITH_KEYS]:
        own, whole = check(
            name, "ulysses", torch.randn(2, TOKENS, 8), kwargs={"context": torch.randn(2, 13, 8)}
        )
        expected = {"queries": share_of(TOKENS, 2)} if name in in_place else {"heads": HEADS // 2}
        assert own == whole._replace(**expected), name


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "passes",
    [
        ["ring"],
        ["ulysses", "ring"],
        ["tensor_parallel", "ulysses"],
        ["data_parallel", "ulysses"],
        ["data_parallel", "tensor_parallel"],
    ],
    ids="+".join,
)
def test_several_axes(passes):
    x = torch.randn(2, TOKENS, 8)
    for name in "flash", "flash slopes", "flash 3", "xformers causal bias", "npu BSH":
        own, whole = check(name, passes, x, heads=(8, 2))
        assert own.batch * own.heads * 4 == whole.batch * whole.heads, name
    check_passes(packed := model_of(CALLS["flash varlen"], 8, 2), passes, x, strict=False)
    assert seen(packed, x).heads == 2
    gathers = {("attention", "flash_attn_varlen_func with a move across two mesh axes")}
    assert set(report(packed).gathers) == (gathers if "data_parallel" in passes else set())


@pytest.mark.ranks(4)
def test_more_ranks_than_heads_or_samples():
    for name in "flash", "flash slopes", "flash qkv", "flash 3 varlen", "xformers causal bias", "npu BSND":
        own, _ = check(name, "ulysses", torch.randn(1, TOKENS, 8), heads=(2, 1))
        assert (own.queries, own.heads) == ((share_of(TOKENS), 2) if name == "flash" else (TOKENS, 1)), name
        check(name, "data_parallel", torch.randn(2, TOKENS, 8), heads=(2, 1))
    for name in "flash 3", "flash kv":  # ranks that share a key head
        check(name, "tensor_parallel", torch.randn(2, TOKENS, 8))


class _SpatialAttention(nn.Module):
    def __init__(self, name, heads):
        super().__init__()
        self.name, self.heads, self.qkv = name, heads, nn.Linear(4, 12)

    def forward(self, x):
        q, k, v = self.qkv(x.flatten(2).transpose(1, 2)).unflatten(2, (3, self.heads, -1)).unbind(2)
        return CALLS[self.name](q, k, v).flatten(2).transpose(1, 2).reshape(x.shape)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("mesh", [None, {"height": 2, "width": 2}], ids=["width", "grid"])
def test_attention_over_the_pixels_of_a_sharded_image(mesh):
    x = torch.randn(1, 4, 2, 4, 8)
    for name, heads in ("xformers three dims", 1), ("flash causal", 4):
        model = Net(lambda x, attend: attend(x), _SpatialAttention(name, heads))
        reference = check_passes(model, "patch_conv3d", x, mesh=mesh, strict=mesh is None)
        own, whole = seen(model, x), seen(reference, x)
        assert own.queries * own.heads <= whole.queries * whole.heads // (4 if mesh is None else 2)


@pytest.mark.ranks(2)
def test_however_and_whenever_the_kernel_was_imported():
    x = torch.randn(2, TOKENS, 8)

    def lazily(q, k, v):
        from flash_attn import flash_attn_func as attend

        return attend(q, k, v)

    model = model_of(lazily)
    reference = copy.deepcopy(model)
    apply_passes(model, "ulysses", strict=True)
    assert "flash_attn" not in sys.modules
    assert seen(model, x).heads == HEADS // 2
    assert_same(inferred(model, x), inferred(reference, x))

    with mock.patch.object(
        sys, "meta_path", [f for f in sys.meta_path if "surgery" not in type(f).__module__]
    ):
        early = flash3()  # as before any pass was applied, or surgery was imported
    assert "_run" in early.__code__.co_names
    for kernel in early, partial(early, causal=True):
        check_passes(model := model_of(kernel), "ulysses", x)
        assert seen(model, x).heads == HEADS // 2


@pytest.mark.ranks(2)
def test_the_library_looks_and_works_as_before():
    with mock.patch.object(
        sys, "meta_path", [f for f in sys.meta_path if "surgery" not in type(f).__module__]
    ):
        kernel = flash()
    signature, source = inspect.signature(kernel), inspect.getsource(kernel)
    model, x = model_of(kernel), torch.randn(2, TOKENS, 8)
    expected = inferred(model, x)
    inferred(apply_passes(model, "ulysses"), x)
    assert inferred(undo(model), x).equal(expected) and seen(model, x).heads == HEADS
    assert flash() is kernel is pickle.loads(pickle.dumps(kernel))
    assert (inspect.signature(kernel), inspect.getsource(kernel)) == (signature, source)
    with pytest.raises(TypeError, match=r"flash_attn_func\(\) got an unexpected keyword argument 'mask'"):
        kernel(x, x, x, mask=None)
    module = import_module("flash_attn_interface")
    assert type(module.__loader__).__name__ == type(module.__spec__.loader).__name__ == "SourceFileLoader"


@pytest.mark.ranks(2)
def test_what_can_not_be_split_is_gathered_and_reported():
    def paged(*args, **kwargs):
        return flash("flash_attn_varlen_func")(*args, block_table=torch.zeros(2, 1), **kwargs)

    cases = {
        "flash_attn_func with dropout": lambda q, k, v: flash()(q, k, v, 0.5),
        "memory_efficient_attention with dropout": lambda q, k, v: xformers(q, k, v, p=0.5),
        "npu_fusion_attention with dropout": lambda q, k, v: npu_in("BSH", q, k, v, keep_prob=0.5),
        "npu_fusion_attention with padding_mask": lambda q, k, v: npu_in(
            "BSND", q, k, v, padding_mask=values(2)
        ),
        "flash_attn_varlen_func with block_table": partial(varlen, paged),
    }
    x = torch.randn(2, TOKENS, 8)
    for operation, kernel in cases.items():
        check_passes(model := model_of(kernel, 4, 4), "ulysses", x, strict=False)
        assert set(report(model).gathers) == {("attention", operation)}
        with pytest.raises(RuntimeError, match=f"{operation} has no rule"):
            apply_passes(undo(model), "ulysses", strict=True)(x)


@pytest.mark.ranks(2)
def test_an_invalid_call_raises_the_kernels_own_error_on_every_rank():
    for kernel in (
        lambda q, k, v: flash()(q, k, v, alibi_slopes=values(HEADS // 2)),  # it would fit a rank's heads
        lambda q, k, v: flash()(q[:, :, :5], k, v),
        lambda q, k, v: npu(q, k, v, HEADS // 2, "BSND")[0],
    ):
        with pytest.raises(AssertionError):
            apply_passes(model_of(kernel), "ulysses")(torch.randn(2, TOKENS, 8))


@pytest.mark.ranks(2)
def test_a_kernels_writes_to_its_arguments_reach_the_shards():
    def cached(q, k, v):
        k_cache, v_cache = torch.zeros_like(k), torch.zeros_like(v)
        return (
            flash("flash_attn_with_kvcache")(q, k_cache, v_cache, k, v, cache_seqlens=0) + k_cache * v_cache
        )

    def sageattn(q, k, v, tensor_layout="HND", smooth_k=True):
        """Version 1 centres the caller's keys."""
        if smooth_k:
            k -= k.mean(1, keepdim=True)
        return launch(q, k, v)[0]

    sys.modules["sageattention.core"], x = SimpleNamespace(sageattn=sageattn), torch.randn(2, TOKENS, 8)
    for kernel, gathers in (cached, 1), (lambda q, k, v: sageattn(q, k, v, "NHD") + k, 0):
        model = model_of(kernel, 4, 4)
        expected = inferred(model, x)
        assert_same(inferred(apply_passes(model, "ulysses"), x), expected)
        assert len(report(model).gathers) == gathers


@pytest.mark.ranks(2)
def test_a_model_that_unpads_by_itself():
    def unpadded(q, k, v):
        from flash_attn.bert_padding import pad_input, unpad_input

        mask = torch.arange(TOKENS) < torch.tensor([TOKENS, 4])[:, None]
        (q, indices, starts, longest, _), (k, *_), (v, *_) = (unpad_input(x, mask) for x in (q, k, v))
        out = flash("flash_attn_varlen_func")(q, k, v, starts, starts, longest, longest)
        return pad_input(out, indices, 2, TOKENS)

    check_passes(model := model_of(unpadded), "ulysses", x := torch.randn(2, TOKENS, 8), strict=False)
    assert seen(model, x).heads == HEADS // 2
    assert {operation for _, operation in report(model).gathers} == {"__setitem__", "aten.index_put_.default"}


@pytest.mark.ranks(4)
def test_a_registered_kernel_is_told_its_heads_under_two_axes():
    def foreign(q, k, v, slopes):
        return launch(q, k, v, slopes=slopes)[0]

    def on_heads(heads, q, k, v, slopes):
        return foreign(q, k, v, slopes[heads])

    kernel = register_attention(foreign, sequence_dim=-3, heads_dim=-2, on_heads=on_heads)
    model, x = model_of(partial(kernel, slopes=values(8)), 8, 4), torch.randn(2, TOKENS, 8)
    check_passes(model, ["tensor_parallel", "ulysses"], x)
    assert seen(model, x).heads == 2
