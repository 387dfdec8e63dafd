"""What a call costs the host and the network."""

import gc
import sys
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


def python_calls(function):
    """How many Python functions, and built-in ones from them, a warm call of ``function`` runs."""
    events = []
    for _ in range(2):
        function()
    gc.disable()  # a collection would run other tests' finalizers
    sys.setprofile(lambda _, event, __: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
        gc.enable()
    return events.count("call") + events.count("c_call")


def idle_modules(count):
    kinds = nn.Identity, partial(nn.Conv1d, 2, 2, 1), lambda: nn.BatchNorm1d(2).eval()
    return nn.ModuleDict({str(index): kinds[index % 3]() for index in range(count)})


class Message(NamedTuple):
    kind: str
    dtype: torch.dtype
    #: The bytes that come from other ranks. For a sum, those of the result.
    received: int
    #: For a send or a receive, the other rank's index in the group.
    peer: int | None = None


class Traffic(TorchDispatchMode):
    """The ``messages`` that this rank starts on the job's process groups, as torch's dispatcher sees them."""

    def __init__(self):
        super().__init__()
        self.messages = []

    @property
    def kinds(self):
        return [message.kind for message in self.messages]

    @property
    def received(self):
        return [message.received for message in self.messages if message.received]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if set(types) - {torch.Tensor, nn.Parameter}:
            return NotImplemented
        if func.namespace == "c10d":
            self.messages.append(_message(func.overloadpacket.__name__, *args))
        return func(*args, **(kwargs or {}))


def _message(name, first, *rest):
    tensor = first[0] if isinstance(first, list) else first
    group = dist.ProcessGroup.unbox(next(x for x in rest if isinstance(x, torch.ScriptObject)))
    match name:
        case "send":
            return Message("send", tensor.dtype, 0, rest[1])
        case "recv_":
            return Message("receive", tensor.dtype, tensor.nbytes, rest[1])
        case "alltoall_base_":
            own = rest[2][group.rank()] * tensor.element_size()
            return Message("all-to-all", tensor.dtype, tensor.nbytes - own)
        case "_allgather_base_":
            return Message("all-gather", tensor.dtype, tensor.nbytes - rest[0].nbytes)
        case "broadcast_":
            return Message("broadcast", tensor.dtype, tensor.nbytes * (rest[1] != group.rank()))
    kinds = {"allreduce_": "all-reduce", "_reduce_scatter_base_": "reduce-scatter"}
    return Message(kinds[name], tensor.dtype, tensor.nbytes)
