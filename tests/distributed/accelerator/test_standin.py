"""The stand-in itself: it computes what the CPU does, and it notices what it is there to notice."""

import copy
import inspect
import threading

import pytest
import standin
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import assert_same, assert_same_run, outputs_and_gradients, rank
from standin.hccl import HcclLimit

from examples import example


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", ["patch_conv3d", "ulysses"])
def test_an_untouched_model_gives_the_hosts_results(name):
    model, reference, x = example(name)
    out, grads = outputs_and_gradients(model.to("npu"), [x.to("npu")])
    actual = out.cpu(), {key: grad.cpu() for key, grad in grads.items()}
    assert_same_run(actual, outputs_and_gradients(reference, [x]))


@pytest.mark.ranks(1)
def test_the_backward_operators_give_the_hosts_gradients():
    def function(a, b):
        keys = b.repeat_interleave(2, 1)
        fused = F.scaled_dot_product_attention(a, b, b, a[..., :1] > -9, enable_gqa=True)
        return (a @ keys.mT @ b[0, 0, :, 0])[..., None] * (b[0, 0, 0] @ a.mT)[..., None] * fused

    inputs, grads = [torch.randn(2, 4, 3, 5), torch.randn(2, 2, 3, 5)], []
    with standin.counting() as counts:
        for device in "npu", "cpu":
            leaves = [x.to(device).requires_grad_() for x in inputs]
            grads.append(torch.autograd.grad(function(*leaves).sum(), leaves))
    for actual, expected in zip(*grads):
        assert_same(actual.cpu(), expected)
    own = {"matmul_backward", "repeat_interleave_backward_int", "npu_fusion_attention_grad"}
    assert own <= counts.kernels.keys()


@pytest.mark.ranks(1)
def test_the_quirks():
    x = torch.ones(10, 13, device="npu", requires_grad=True)
    host_state = torch.get_rng_state()
    out, mask = torch.native_dropout(x, 0.5, True)
    assert (mask.shape, mask.dtype) == ((32,), torch.uint8) and 0 < out.count_nonzero() < 130
    assert torch.autograd.grad(out.sum(), x)[0].equal(out)
    assert torch.get_rng_state().equal(host_state)
    assert x.T.sin().is_contiguous() and not x.cpu().T.sin().is_contiguous()
    assert torch.Tag.nondeterministic_seeded in torch.ops.npu.npu_fusion_attention.default.tags
    with standin.counting() as counts:
        assert x.double().dtype == torch.float32
    assert counts.lost_float64.total() == 1
    with pytest.raises(RuntimeError, match="on the same device"):
        x + torch.ones(13)
    assert copy.deepcopy(x.detach()).equal(x)


@pytest.mark.ranks(1)
def test_backward_runs_on_another_thread_and_may_raise_there():
    def hook(_):
        raise LookupError(threading.get_ident())

    y = torch.ones(2, device="npu", requires_grad=True) * 2
    y.register_hook(hook)
    with pytest.raises(LookupError) as raised:
        y.sum().backward()
    assert raised.value.args != (threading.get_ident(),)


@pytest.mark.ranks(1)
def test_blocking_copies_are_counted_with_their_lines():
    x = torch.ones(3, device="npu")
    for wait in (
        lambda: torch.tensor([1, 2], device="npu"),
        lambda: x.sum().item(),
        lambda: x.tolist(),
        lambda: x[[0, 1]],
        lambda: x[x > 0],
        lambda: x.nonzero(),
    ):
        with standin.counting() as counts:
            wait()
        (where,) = counts.blocking_copies.elements()
        assert where.endswith(f"{__file__}:{inspect.getsourcelines(wait)[1]}")
    with standin.counting() as counts:
        (x[torch.arange(2, device="npu")] * torch.tensor(2.0)).view(2, 1).sum()
    assert not counts.blocking_copies and counts.kernels.keys() == {"arange", "index", "mul", "sum"}


@pytest.mark.ranks(2)
def test_each_collective():
    mine = torch.arange(4, device="npu").bfloat16() + 10 * rank()
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    total, first, gathered, share, swapped, theirs = (
        mine.clone(),
        mine.clone(),
        *map(mine.new_zeros, (8, 2, 4, 4)),
    )
    with standin.counting() as counts:
        work = dist.all_reduce(total, async_op=True)
        assert total.equal(mine)
        work.wait()
        dist.broadcast(first, 0)
        gather(gathered, mine)
        scatter(share, mine)
        dist.all_to_all_single(swapped, mine)
        batch = [dist.P2POp(dist.isend, mine, 1 - rank()), dist.P2POp(dist.irecv, theirs, 1 - rank())]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
    assert total.tolist() == [10, 12, 14, 16] and first.tolist() == [0, 1, 2, 3]
    assert gathered.tolist() == [0, 1, 2, 3, 10, 11, 12, 13] and share.equal(total.chunk(2)[rank()])
    assert swapped.tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][rank()]
    assert theirs.equal(gathered.chunk(2)[1 - rank()])
    assert list(counts.collectives.values()) == [1] * 6


@pytest.mark.ranks(2)
def test_what_hccl_refuses():
    x = torch.ones(2, 2, device="npu")
    for message, call in {
        "first call": lambda: dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 1 - rank())]),
        "has no type for torch.uint16": lambda: dist.broadcast(x.to(torch.uint16), 0),
        "can't reduce torch.bool": lambda: dist.all_reduce(x.bool()),
        "has no .*AVG": lambda: dist.all_reduce(x, dist.ReduceOp.AVG),
        "contiguous": lambda: dist.all_to_all_single(x, x.T),
        "empty message": lambda: dist.isend(x[:0], 1 - rank()),
        "ignores tags": lambda: dist.recv(x, 1 - rank(), tag=1),
        "does not know": lambda: dist.reduce(x, 0),
    }.items():
        with pytest.raises(HcclLimit, match=message):
            call()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("backend", "config"), [("hccl", "npu:hccl"), ("cpu:gloo,npu:hccl",) * 2])
def test_host_tensors_need_gloo(backend, config):
    group, x = dist.new_group(backend="gloo"), torch.ones(1, dtype=torch.float64)
    assert dist.get_backend_config() == dist.get_backend_config(dist.new_group()) == config
    assert "cpu:gloo" in dist.get_backend_config(group)
    with standin.counting() as counts:
        dist.all_reduce(x, group=group)
        if backend == "hccl":
            with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
                dist.all_reduce(x)
        else:
            dist.all_reduce(x)
    assert x.item() == (2 if backend == "hccl" else 4) and not counts.collectives
