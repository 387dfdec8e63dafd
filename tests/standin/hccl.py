"""A backend named "hccl": gloo moves the data, but only what HCCL and NCCL are documented to take.

A result is written when its work is waited for and not before, so a missing ``wait`` gives wrong numbers.
Groups that are made with ``backend="gloo"`` are plain gloo.
"""

from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from unittest import mock

import torch
import torch.distributed as dist
from devices import collect_earlier_jobs

from standin.counts import count_collective
from standin.device import NAME, host_view, unobserved

SUMMED = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
MOVED = SUMMED | {torch.uint8, torch.bool, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2}
OPERATIONS = [dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX]

_TIMEOUT = timedelta(seconds=60)
_batch_isend_irecv = dist.batch_isend_irecv


class HcclLimit(BaseException):
    """Not an ``Exception``, so that nothing under test can catch it."""


def require(condition, message):
    if not condition:
        raise HcclLimit(f"HCCL {message}")


@contextmanager
def job(backend="cpu:hccl"):
    """Start this rank's job again with ``backend``. The default needs no device: it carries host tensors."""
    collect_earlier_jobs()
    _register()
    store = dist.PrefixStore("hccl", dist.distributed_c10d._get_default_store())
    rank, world_size = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=_TIMEOUT)
    with mock.patch.object(dist, "batch_isend_irecv", _checked_batch):  # torch_npu replaces it too
        yield


@cache
def _register():
    dist.Backend.register_backend("hccl", _ProcessGroup, devices=[NAME])


def _checked_batch(operations):
    group = operations[0].group or dist.group.WORLD
    if not isinstance(group, _ProcessGroup) or not group.carries(operations[0].tensor):
        return _batch_isend_irecv(operations)
    require(group.is_connected, "needs every member for a batch that is a group's first call")
    count_collective("batch_isend_irecv")
    with mock.patch.object(group, "in_batch", True):
        return _batch_isend_irecv(operations)


class _Work:
    """gloo works on copies. ``received`` is one, of which ``target`` gets the bytes."""

    def __init__(self, work, received=None, target=None):
        self._work, self._received, self._target = work, received, target

    def wait(self, *timeout):
        if self._work is not None:
            self._work.wait(*timeout)
            if self._target is not None:
                with unobserved():
                    _bytes(host_view(self._target)).copy_(_bytes(self._received))
        self._work = self._received = self._target = None
        return True

    def is_completed(self):
        return self._work is None


class _ProcessGroup(dist.ProcessGroup):
    """A group that is written in Python stands for all of a job's backends, the host's included."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(dist.PrefixStore("hccl", store), rank, size, timeout)
        self._name = ""
        self.is_connected = self.in_batch = False

    def carries(self, tensor):
        """Whether ``tensor`` goes over HCCL, and not over gloo."""
        return self._backend_name(tensor.device) == "hccl"

    def allreduce(self, tensors, options):
        self._start("all_reduce", *tensors, reduction=options.reduceOp)
        total = _copy(tensors[0])
        return _Work(self._gloo.allreduce([total], options), total, tensors[0])

    def broadcast(self, tensors, options):
        self._start("broadcast", *tensors)
        message = _bytes(_copy(tensors[0]))
        return _Work(self._gloo.broadcast([message], options), message, tensors[0])

    def all_gather_single(self, output, input, options):
        self._start("all_gather", output, input)
        require(output.numel() == input.numel() * self.size(), "gathers only shards of one size")
        gathered = _bytes(_copy(output))
        parts = list(gathered.chunk(self.size()))
        return _Work(self._gloo.allgather([parts], [_bytes(_copy(input))]), gathered, output)

    def reduce_scatter_single(self, output, input, options):
        self._start("reduce_scatter", output, input, reduction=options.reduceOp)
        require(input.numel() == output.numel() * self.size(), "scatters only shards of one size")
        total = _copy(input).view(self.size(), -1)
        return _Work(self._gloo.allreduce(total, options.reduceOp), total[self.rank()], output)

    def all_to_all_single(self, output, input, incoming, outgoing, options):
        """Every member has to join, also one that has nothing to send or to receive."""
        self._start("all_to_all", output, input, may_be_empty=True)
        inbox, outbox = _bytes(_copy(output)), _bytes(_copy(input))
        splits = [_in_bytes(rows, tensor) for rows, tensor in ((incoming, output), (outgoing, input))]
        return _Work(self._gloo.alltoall_base(inbox, outbox, *splits, options), inbox, output)

    # Their names in earlier releases of torch.
    _allgather_base, _reduce_scatter_base, alltoall_base = (
        all_gather_single,
        reduce_scatter_single,
        all_to_all_single,
    )

    def send(self, tensors, peer, tag):
        self._start("send", *tensors, tag=tag)
        return _Work(self._gloo.send([_bytes(_copy(tensors[0]))], peer, tag))

    def recv(self, tensors, peer, tag):
        self._start("recv", *tensors, tag=tag)
        message = _bytes(_copy(tensors[0]))
        return _Work(self._gloo.recv([message], peer, tag), message, tensors[0])

    def barrier(self, opts=None):
        return self._gloo.barrier()

    def _refuse(self, *_):
        require(False, "has limits for this collective that the stand-in does not know yet")

    allgather = alltoall = gather = scatter = reduce = reduce_scatter = _refuse

    def set_timeout(self, timeout):
        self._gloo.set_timeout(timeout)

    def _get_backend(self, device):
        self._backend_name(device)
        return self._gloo

    def _set_group_name(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name

    def _backend_name(self, device):
        backends = dict(pair.split(":") for pair in dist.get_backend_config(self).split(","))
        if device.type not in backends:
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        return backends[device.type]

    def _start(self, name, *tensors, reduction=None, tag=0, may_be_empty=False):
        """Check a call against the limits, and count it."""
        if not self.carries(tensors[0]):
            return
        for tensor in tensors:
            require(tensor.dtype in MOVED, f"has no type for {tensor.dtype}")
            require(tensor.layout is torch.strided and tensor.is_contiguous(), "needs a contiguous buffer")
            require(may_be_empty or tensor.numel(), "does not say what an empty message does")
        require(len({(x.dtype, x.device) for x in tensors}) == 1, "needs one dtype and device on both sides")
        require(tag == 0, "ignores tags")
        if reduction is not None:
            require(tensors[0].dtype in SUMMED, f"can't reduce {tensors[0].dtype}")
            require(reduction.op in OPERATIONS, f"has no {reduction.op}")
        # A lone send makes a communicator for its two ranks, and none for the group.
        self.is_connected |= name not in ("send", "recv")
        if not self.in_batch:
            count_collective(name)


def _copy(tensor):
    with unobserved():
        return host_view(tensor).detach().clone(memory_format=torch.contiguous_format)


def _bytes(tensor):
    with unobserved():
        return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _in_bytes(rows, tensor):
    return [count * tensor.shape[1:].numel() * tensor.element_size() for count in rows]
