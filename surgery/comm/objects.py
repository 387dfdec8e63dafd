"""Sending objects with tensors in them to other ranks of the job, which need not know their shapes."""

import copyreg
import ctypes
import io
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from surgery._meta import stride_order
from surgery._torch import new_wrapper, wrapper_arguments
from surgery._torch.subclasses import is_foreign, is_foreign_wrapper, set_attributes, slot_values
from surgery.comm.collectives import broadcast
from surgery.comm.group import Group
from surgery.comm.host import HostGroup
from surgery.comm.waiting import waiting_for
from surgery.comm.wire import as_bytes
from surgery.comm.world import has_peers, job_timeout, rank_device


class Form(NamedTuple):
    """What another rank needs to make room for a tensor."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    dtype: torch.dtype
    device_type: str

    @staticmethod
    def of(tensor: Tensor) -> "Form":
        return Form(tuple(tensor.shape), tuple(stride_order(tensor)), tensor.dtype, tensor.device.type)

    @property
    def device(self) -> torch.device:
        return rank_device(self.device_type)

    def empty(self, device: torch.device | str | None = None) -> Tensor:
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=device or self.device)


class Message(NamedTuple):
    """An object, pickled without the ``tensors`` in it."""

    data: bytes
    tensors: Sequence[Tensor]


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, refer: Callable[[Any], Any] | None) -> None:
        self.dispatch_table = self.reducers = dict(copyreg.dispatch_table)
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.refer = refer
        self.tensors: dict[int, tuple[int, Tensor]] = {}

    def persistent_id(self, value: Any) -> Any:
        if self.refer is not None and (token := self.refer(value)) is not None:
            return [token]
        if isinstance(value, Tensor) and is_foreign(type(value)):
            self.reducers[type(value)] = _reduce_foreign
        elif isinstance(value, Tensor):
            return self.tensors.setdefault(id(value), (len(self.tensors), value))[0]
        return None


def _reduce_foreign(tensor: Tensor) -> tuple[Any, ...]:
    """Another library's tensor travels as its class, its attributes, and its own values if it has any."""
    cls = type(tensor)
    attributes = vars(tensor), slot_values(tensor, cls)
    if not is_foreign_wrapper(cls):
        return _with_class, (cls, Tensor.as_subclass(tensor, Tensor)), attributes, None, None, set_attributes
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"a gradient can't follow a {cls.__name__} there. Use a plain tensor, or no_grad")
    return _with_class, (cls, Form.of(tensor)), attributes, None, None, set_attributes


def _with_class(cls: type[Tensor], values: Tensor | Form) -> Any:
    if isinstance(values, Tensor):
        return values.as_subclass(cls)
    return new_wrapper(cls, *wrapper_arguments(values.empty("meta"), values.dtype, values.device))


class _Unpacker(pickle.Unpickler):
    def __init__(self, message: Message, resolve: Any) -> None:
        super().__init__(io.BytesIO(message.data))
        self.tensors, self.resolve = message.tensors, resolve

    def persistent_load(self, key: Any) -> Any:
        return self.tensors[key] if isinstance(key, int) else self.resolve(key[0])


def pack(tree: Any, refer: Callable[[Any], Any] | None = None) -> Message:
    """``refer`` may give a token to send in place of an object, or None. A token may hold tensors."""
    packer = _Packer(buffer := io.BytesIO(), refer)
    try:
        packer.dump(tree)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"a result has to go to another rank, but it can't be pickled: {error}") from error
    return Message(buffer.getvalue(), [tensor for _, tensor in packer.tensors.values()])


def unpack(message: Message, resolve: Callable[[Any], Any] | None = None) -> Any:
    """The object. ``resolve`` gives what each token stands for."""
    return _Unpacker(message, resolve).load()


def broadcast_message(message: Message | None, source: int, group: Group) -> Message:
    """The message of the rank with index ``source``. No gradient."""
    host = _host_group(group)

    def sent(buffer: Tensor) -> Tensor:
        return host.broadcast(buffer, source) if host and buffer.is_cpu else broadcast(buffer, source, group)

    if group.rank != source:
        return _read(lambda size, device: sent(_blank(size, device)))
    assert message is not None
    for buffer in _buffers(message) if group.size > 1 else ():
        sent(buffer)
    return message


def broadcast_tree(tree: Any, source: int, group: Group) -> Any:
    """The ``tree`` of the rank with index ``source``: anything that can be pickled. No gradient."""
    message = broadcast_message(pack(tree) if group.rank == source else None, source, group)
    return tree if group.rank == source else unpack(message)


class Link:
    """Messages from one rank of ``group`` to another. They arrive in order, and sending does not wait.

    All ranks of ``group`` make it together.
    """

    def __init__(self, group: Group) -> None:
        self.group, self._host = group, _host_group(group)
        self._sending: deque[list[tuple[Any, int, Tensor]]] = deque()

    def send(self, message: Message, target: int) -> None:
        rank, started = self.group.ranks[target], []
        with waiting_for([rank], "a send"):
            for buffer in _buffers(message):
                if self._host and buffer.is_cpu:
                    work = self._host.isend(buffer, target)
                else:
                    buffer = buffer.to(self.group.wire_device(buffer.device))
                    work = dist.isend(buffer, rank, self.group.handle)
                started.append((work, rank, buffer))
        self._sending.append(started)

    def receive(self, source: int) -> Message:
        rank = self.group.ranks[source]

        def next_buffer(size: int, device: torch.device) -> Tensor:
            host = self._host if device.type == "cpu" else None
            buffer = _blank(size, device if host else self.group.wire_device(device))
            with waiting_for([rank], "a receive"):
                work = host.irecv(buffer, source) if host else dist.irecv(buffer, rank, self.group.handle)
                self._wait(work, buffer)
            return buffer

        return _read(next_buffer)

    def flush(self, but: int = 0) -> None:
        """Wait until all messages have left, ``but`` for the latest few, and let go of them."""
        while len(self._sending) > but:
            for work, rank, buffer in self._sending.popleft():
                with waiting_for([rank], "a send"):
                    self._wait(work, buffer)

    def _wait(self, work: Any, buffer: Tensor) -> None:
        if self._host and buffer.is_cpu:
            work.wait(job_timeout())
        else:
            self.group.wait(work, buffer)


def _host_group(group: Group) -> HostGroup | None:
    """For headers and host tensors, if ``group`` itself would have to send them through a device."""
    needed = group.size > 1 and has_peers() and "cpu" not in group.backends
    return HostGroup.of(group.ranks) if needed else None


def _blank(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def _buffers(message: Message) -> list[Tensor]:
    """The length of a header, the header, and the bytes of each tensor that has any."""
    header = bytearray(pickle.dumps((message.data, list(map(Form.of, message.tensors)))))
    bodies = [t.detach().permute(stride_order(t)) for t in message.tensors if t.numel() and not t.is_meta]
    length = torch.tensor([len(header)], device="cpu")
    return [as_bytes(length), torch.frombuffer(header, dtype=torch.uint8), *map(as_bytes, bodies)]


def _read(next_buffer: Callable[[int, torch.device], Tensor]) -> Message:
    host = torch.device("cpu")
    header = next_buffer(int(next_buffer(8, host).view(torch.int64)), host).cpu()
    data, forms = pickle.loads(ctypes.string_at(header.data_ptr(), header.nbytes))
    tensors = [form.empty() for form in forms]
    for tensor, form in zip(tensors, forms):
        if tensor.numel() and not tensor.is_meta:
            as_bytes(tensor.permute(form.order)).copy_(next_buffer(tensor.nbytes, tensor.device))
    return Message(data, tensors)
