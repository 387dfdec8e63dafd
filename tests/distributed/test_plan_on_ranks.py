"""A plan's figures against those measured on real ranks, by other means than the planner's."""

import ctypes
import platform
from collections import Counter
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from plan_models import Transformer, VideoDecoder
from standin import hccl
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry, sdpa_flop_count

import surgery
from surgery._device import peak_memory, reset_peak_memory
from surgery.comm import wire


@pytest.fixture
def rank_context():
    """A plan counts the messages of an accelerator's backend, and gloo has shortcuts of its own."""
    return hccl.job


class Measurement(TorchDispatchMode):
    """The arithmetic of this rank's kernels, and the most bytes that their results took at once."""

    def __init__(self, weights):
        super().__init__()
        self.flops = self.peak = 0
        self.storages = {StorageWeakRef(weight.untyped_storage()): 0 for weight in weights}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, nn.Parameter}:
            return NotImplemented
        out = func(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves(out) if type(x) is torch.Tensor and x.is_cpu]
        if tensors and func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.flops += sdpa_flop_count(*(x.shape for x in args[:3]))
        elif tensors and func.overloadpacket in flop_registry:
            self.flops += flop_registry[func.overloadpacket](*args, **(kwargs or {}), out_val=out)
        if tensors and not func.is_view:
            self.storages = {ref: size for ref, size in self.storages.items() if not ref.expired()}
            for storage in (x.untyped_storage() for x in tensors if not x.is_mkldnn):
                self.storages.setdefault(StorageWeakRef(storage), storage.nbytes())
            self.peak = max(self.peak, sum(self.storages.values()))
        return out


def spying_on_collectives(sent):
    """Appends the size of each message that this rank sends."""

    def all_to_all_single(inbox, outbox, incoming, outgoing, group):
        theirs = (count for rank, count in enumerate(outgoing) if rank != group.rank())
        sent.extend(count * outbox.element_size() for count in theirs if count)

    def all_gather(inbox, outbox, group):
        sent.extend([outbox.nbytes] * (group.size() - 1))

    def batch_isend_irecv(operations, real=dist.batch_isend_irecv):
        sent.extend(operation.tensor.nbytes for operation in operations if operation.op is dist.isend)
        return real(operations)

    def broadcast(tensor, source, **_):
        sent.extend([tensor.nbytes] * (source == dist.get_rank()))

    def all_reduce(tensor, group):
        sent.extend([-(-tensor.nbytes // group.size())] * 2 * (group.size() - 1))

    def spied(spy, real, *args, async_op=False, **kwargs):
        """gloo's thread lets go of its tensors at no fixed time, so it is given copies that don't count."""
        spy(*args, **kwargs)
        with _disable_current_modes():
            copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in args]
            real(*copies, **kwargs)
            args[0].copy_(copies[0])
        return SimpleNamespace(wait=bool, buffers=args)

    stack = ExitStack()
    all_gather.__name__ = wire.ALL_GATHER
    for spy in all_to_all_single, all_gather, broadcast, all_reduce:
        real = getattr(dist, spy.__name__)
        stack.enter_context(mock.patch.object(dist, spy.__name__, partial(spied, spy, real)))
    stack.enter_context(mock.patch.object(dist, "batch_isend_irecv", batch_isend_irecv))
    return stack


def plan_this_rank(model, passes, x, **options):
    """Inside the job, which planning must leave working."""
    return surgery.plan(model, passes, x, dist.get_world_size(), ranks=[dist.get_rank()], **options).ranks[0]


def check(model, passes, x, method="forward", mesh=None):
    planned, sent = plan_this_rank(model, passes, x, method=method, mesh=mesh), []
    surgery.apply_passes(model, passes, mesh=mesh)
    with torch.no_grad():
        getattr(model, method)(x.clone())  # a group's first call also connects it
    with torch.no_grad(), spying_on_collectives(sent), Measurement(model.parameters()) as measured:
        getattr(model, method)(x.clone())
    assert planned.flops == measured.flops > 0
    assert (planned.bytes_sent, planned.messages_sent) == (sum(sent), len(sent))
    assert planned.weight_bytes == sum(weight.nbytes for weight in model.parameters())
    assert planned.gathers + planned.gathers == surgery.report(model).gathers
    assert planned.peak_activation_bytes == pytest.approx(measured.peak, rel=0.15)
    return planned


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("passes", ["patch_conv3d", "vae_fast"])
def test_a_decode_frame_by_frame(passes):
    check(VideoDecoder(), [passes], torch.randn(1, 4, 6, 8, 27), "decode")


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("others", [[], ["patch_conv3d"]], ids=["alone", "sharded"])
def test_tiles(others, world_size):
    mesh = {"tile": world_size // 2, "width": 2} if others else None
    check(VideoDecoder(tile=12), [*others, "vae_tile"], torch.randn(1, 4, 2, 8, 43), "decode", mesh)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("passes", [["ulysses"], ["ring"], ["ulysses", "ring"]], ids="+".join)
def test_a_transformer(passes):
    check(Transformer(), passes, torch.randn(2, 101, 48))


class Irregular(nn.Module):
    """Sums over the width, and accumulates along it, which has no rule."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv3d(4, 16, 1), nn.GroupNorm(2, 16)

    def forward(self, x):
        x = self.norm(self.conv(x))
        return (x - x.mean(-1, keepdim=True)).cumsum(-1)


@pytest.mark.ranks(2, 4)
def test_reductions_and_fallback_gathers():
    planned = check(Irregular(), ["patch_conv3d"], torch.randn(2, 4, 3, 16, 51))
    assert planned.gathers == Counter({("Irregular", "aten.cumsum.default"): 1})


class Filter(nn.Sequential):
    def forward(self, x):
        return super().forward(x).amax(1)


@pytest.mark.ranks(2, 4)
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it counts on glibc to return freed memory")
def test_the_peak_with_workspace_is_that_of_the_process(world_size):
    """Each activation is above 32 MiB, which glibc never keeps."""
    model = Filter(nn.Conv2d(1, 16, 3, padding=1), nn.SiLU(), nn.Conv2d(16, 16, 3, padding=1))
    x, cpu = torch.randn(1, 1, 1024, 560 * world_size), torch.device("cpu")
    planned = plan_this_rank(model, ["patch_conv3d"], x)
    with torch.no_grad():
        surgery.apply_passes(model, ["patch_conv3d"])(x[..., :64])
        ctypes.CDLL(None).malloc_trim(0)
        start = reset_peak_memory(cpu) - x.nbytes
        model(x)
    assert planned.peak_bytes == pytest.approx(peak_memory(cpu) - start, rel=0.15)
