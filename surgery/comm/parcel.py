"""Sending objects with tensors in them to other ranks of the job, which need not know their shapes."""

import io
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from surgery._meta import stride_order
from surgery.comm.collectives import as_bytes, broadcast
from surgery.comm.device import current_device
from surgery.comm.group import Group
from surgery.comm.waiting import waiting_for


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
        return torch.device("meta") if self.device_type == "meta" else current_device(self.device_type)

    def empty(self, device: torch.device | str | None = None) -> Tensor:
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=device or self.device)


class Parcel(NamedTuple):
    """An object, pickled without the ``tensors`` in it."""

    data: bytes
    tensors: Sequence[Tensor]


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, refer: Callable[[Any], Any] | None) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.refer = refer
        self.tensors: dict[int, tuple[int, Tensor]] = {}

    def persistent_id(self, value: Any) -> Any:
        if self.refer is not None and (token := self.refer(value)) is not None:
            return [token]
        if isinstance(value, Tensor):
            return self.tensors.setdefault(id(value), (len(self.tensors), value))[0]
        return None


class _Unpacker(pickle.Unpickler):
    def __init__(self, parcel: Parcel, resolve: Any) -> None:
        super().__init__(io.BytesIO(parcel.data))
        self.tensors, self.resolve = parcel.tensors, resolve

    def persistent_load(self, key: Any) -> Any:
        return self.tensors[key] if isinstance(key, int) else self.resolve(key[0])


def pack(tree: Any, refer: Callable[[Any], Any] | None = None) -> Parcel:
    """``refer`` may give a token to send in place of an object, or None. A token may hold tensors."""
    packer = _Packer(buffer := io.BytesIO(), refer)
    try:
        packer.dump(tree)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"a result has to go to another rank, but it can't be pickled: {error}") from error
    return Parcel(buffer.getvalue(), [tensor for _, tensor in packer.tensors.values()])


def unpack(parcel: Parcel, resolve: Callable[[Any], Any] | None = None) -> Any:
    """The object. ``resolve`` gives what each token stands for."""
    return _Unpacker(parcel, resolve).load()


def broadcast_parcel(parcel: Parcel | None, source: int, group: Group) -> Parcel:
    """The parcel of the rank with index ``source``. No gradient."""
    if group.rank != source:
        return _read(lambda size, device: broadcast(_blank(size, device), source, group))
    assert parcel is not None
    for message in _messages(parcel) if group.size > 1 else ():
        broadcast(message, source, group)
    return parcel


def broadcast_tree(tree: Any, source: int, group: Group) -> Any:
    """The ``tree`` of the rank with index ``source``: anything that can be pickled. No gradient."""
    parcel = broadcast_parcel(pack(tree) if group.rank == source else None, source, group)
    return tree if group.rank == source else unpack(parcel)


class Link:
    """Parcels from one rank of ``group`` to another. They arrive in order, and sending does not wait."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._sending: deque[list[tuple[Any, int, Tensor]]] = deque()

    def send(self, parcel: Parcel, target: int) -> None:
        buffers = (message.to(self.group.wire_device(message.device)) for message in _messages(parcel))
        rank = self.group.ranks[target]
        with waiting_for([rank], "a send"):
            self._sending.append([(dist.isend(x, rank, self.group.handle), rank, x) for x in buffers])

    def receive(self, source: int) -> Parcel:
        def next_message(size: int, device: torch.device) -> Tensor:
            buffer = _blank(size, self.group.wire_device(device))
            with waiting_for([self.group.ranks[source]], "a receive"):
                self.group.wait(dist.irecv(buffer, self.group.ranks[source], self.group.handle), buffer)
            return buffer

        return _read(next_message)

    def flush(self, but: int = 0) -> None:
        """Wait until all parcels have left, ``but`` for the latest few, and let go of them."""
        while len(self._sending) > but:
            for work, rank, buffer in self._sending.popleft():
                with waiting_for([rank], "a send"):
                    self.group.wait(work, buffer)


def _blank(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def _messages(parcel: Parcel) -> list[Tensor]:
    """The length of a header, the header, and the bytes of each tensor that has any."""
    header = bytearray(pickle.dumps((parcel.data, list(map(Form.of, parcel.tensors)))))
    bodies = [t.detach().permute(stride_order(t)) for t in parcel.tensors if t.numel() and not t.is_meta]
    length = torch.tensor([len(header)], device="cpu")
    return [as_bytes(length), torch.frombuffer(header, dtype=torch.uint8), *map(as_bytes, bodies)]


def _read(next_message: Callable[[int, torch.device], Tensor]) -> Parcel:
    host = torch.device("cpu")
    header = bytearray(int(next_message(8, host).view(torch.int64)))
    torch.frombuffer(header, dtype=torch.uint8).copy_(next_message(len(header), host))
    data, forms = pickle.loads(header)
    tensors = [form.empty() for form in forms]
    for tensor, form in zip(tensors, forms):
        if tensor.numel() and not tensor.is_meta:
            as_bytes(tensor.permute(form.order)).copy_(next_message(tensor.nbytes, tensor.device))
    return Parcel(data, tensors)
