"""The NPU's code paths against stand-ins that follow its documentation. No NPU is involved."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hccl import HcclLimit, hccl_limits
from helpers import check_passes, rank
from test_sequence import Attention

import surgery
from surgery.comm import kernels
from surgery.comm.collectives import all_reduce
from surgery.comm.group import Group
from surgery.comm.parcel import Link, pack, unpack
from surgery.sharding.rules import attention

DTYPES = (
    torch.float64,
    torch.complex128,
    torch.complex64,
    torch.bfloat16,
    torch.int64,
    torch.uint8,
    torch.bool,
)


def scores(q, k, heads, layout, mask, scale, sparse_mode):
    """With the kernel's documented conditions. True in a mask drops a key."""
    assert layout == "BNSD" and q.size(1) == heads and q.size(3) <= 512
    assert q.dtype in (torch.float16, torch.bfloat16, torch.float32)
    batch, size = q.size(0), (q.size(2), k.size(2))
    if sparse_mode == 2:
        assert mask.equal(torch.ones(2048, 2048, dtype=torch.bool).triu(1))
        mask = torch.ones(size, dtype=torch.bool).triu(1)
    if mask is None:
        return q.float() @ k.float().mT * scale
    assert mask.dtype == torch.bool and mask.shape[-2:] == size
    assert mask.shape[:-2] in [(), (1, 1), (batch, 1), (batch, heads)]
    return (q.float() @ k.float().mT * scale).masked_fill(mask, torch.finfo(torch.float32).min)


def npu_fusion_attention(q, k, v, head_num, input_layout, atten_mask=None, scale=1.0, sparse_mode=0):
    logits = scores(q, k, head_num, input_layout, atten_mask, scale, sparse_mode)
    peak = logits.amax(-1, keepdim=True)
    statistics = (x.expand(-1, -1, -1, 8) for x in (peak, (logits - peak).exp().sum(-1, keepdim=True)))
    return logits.softmax(-1).to(v.dtype) @ v, *statistics, None, 0, 0, 0


def npu_fusion_attention_grad(
    q, k, v, dy, head_num, input_layout, *, softmax_max, softmax_sum, attention_in, scale_value=1.0, **mask
):
    assert softmax_max.shape == softmax_sum.shape == (*q.shape[:3], 8) and softmax_max.dtype == torch.float32
    logits = scores(
        q, k, head_num, input_layout, mask.get("atten_mask"), scale_value, mask.get("sparse_mode")
    )
    weights = (logits - softmax_max[..., :1]).exp() / softmax_sum[..., :1]
    grad = weights * (dy @ v.mT - (dy * attention_in).sum(-1, keepdim=True)) * scale_value
    return grad @ k, grad.mT @ q, weights.mT @ dy, None


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mask", [None, "causal", (2, 1, 1, 11), (1, 4, 11, 11), "float"], ids=str)
def test_the_ring_on_the_npus_fused_attention(mask):
    operators = SimpleNamespace(
        npu_fusion_attention=mock.Mock(wraps=npu_fusion_attention),
        npu_fusion_attention_grad=mock.Mock(wraps=npu_fusion_attention_grad),
    )
    kwargs = {"mask": torch.randn(11, 11)} if mask == "float" else {}
    if isinstance(mask, tuple):  # the last rank's keys are all masked
        kwargs["mask"] = (torch.rand(mask) < 0.6) & (torch.arange(11) < 7) | (torch.arange(11) == 0)
    with (
        mock.patch.object(torch.ops, "npu", operators, create=True),
        mock.patch.object(attention, "fused_kernel", kernels.npu_kernel),
    ):
        check_passes(Attention(is_causal=mask == "causal"), ["ring"], torch.randn(2, 11, 8), kwargs=kwargs)
    assert (
        operators.npu_fusion_attention.called
        == operators.npu_fusion_attention_grad.called
        == (mask != "float")
    )


def test_what_the_fused_attention_cannot_take():
    assert kernels.npu_kernel(torch.empty(1, 1, 1, 512), None)
    assert not kernels.npu_kernel(torch.empty(1, 1, 1, 513), None)
    assert not kernels.npu_kernel(torch.empty(1, 1, 1, 8, dtype=torch.float64, device="cpu"), None)


@pytest.mark.skipif(hasattr(torch, "npu"), reason="torch_npu is loaded")
def test_asking_for_an_npu_that_is_not_there():
    with pytest.raises(RuntimeError, match="torch_npu is not loaded"):
        surgery.init(device="npu:0")


@pytest.mark.ranks(2)
def test_every_dtype_is_summed_and_sent_within_hccls_limits():
    world = Group.world()
    with hccl_limits():
        for dtype in DTYPES:
            pieces = (torch.arange(24).view(2, 3, 4) % 5).to(dtype).mT
            assert all_reduce(pieces[rank()], world).equal(pieces[0] + pieces[1])
            assert all_reduce(pieces[:0], world).shape == (0, 4, 3)
            link = Link(world)
            link.send(pack([pieces[rank()], pieces[:0]]), 1 - rank())
            assert unpack(link.receive(1 - rank()))[0].equal(pieces[1 - rank()])
            link.flush()


def test_the_stand_in_refuses_what_hccl_does():
    x = torch.ones(2, 2)
    with hccl_limits():
        for message, call in {
            "can't reduce torch.float64": lambda: dist.all_reduce(x.double()),
            "can't reduce torch.bool": lambda: dist.all_reduce(x.bool()),
            "has no type for torch.complex64": lambda: dist.broadcast(x.cfloat(), 0),
            "contiguous": lambda: dist.all_to_all_single(x, x.T),
            "empty message": lambda: dist.isend(x[:0], 1),
            "ignores tags": lambda: dist.recv(x, 1, tag=1),
        }.items():
            with pytest.raises(HcclLimit, match=message):
                call()
