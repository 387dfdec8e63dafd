"""The tensors that a stretch reads, and noticing that one has changed before it is read."""

from typing import Any

import torch
from torch import Tensor, nn

from surgery._torch import base_of, storage_id, write_count
from surgery._torch.watching import assert_without_waiting
from surgery.comm.simulation import has_values
from surgery.sharding.fully_sharded import call_with_gathered_weights, is_shared_by_replicas
from surgery.sharding.subclass import DistributedTensor, ShardedTensor, layouts_of
from surgery.sharding.tensor import full_tensor

CHANGED = (
    "chunk_tokens has put off computing this tensor, and a weight or an input that it depends on has been "
    "changed, frozen or freed since. Read it, or keep a detach() of it, before the optimizer's step. If the "
    "model, FSDP or offloading has done that, name the layer that makes the tensor in the exclude= of "
    "chunk_tokens"
)
_CHANGED_BEFORE_BACKWARD = (
    "chunk_tokens runs a layer again in the backward pass, and its weight has changed since the forward "
    "pass. Change it after backward(), or name the layer in the exclude= of chunk_tokens"
)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Leaf:
    """A tensor that a stretch reads. It has a row for each token, or else is the same for all.

    Its values are watched too: torch counts no write by a fused optimizer, or through ``.data`` or numpy.
    """

    def __init__(self, tensor: Tensor, has_rows: bool) -> None:
        self.has_rows, self.is_weight = has_rows, isinstance(base_of(tensor), nn.Parameter)
        if not (torch.is_grad_enabled() and tensor.requires_grad) and not isinstance(
            tensor, DistributedTensor
        ):
            tensor = tensor.detach()  # a weight may be unfrozen later, or get other data from offloading
        self._watch(tensor)

    def _watch(self, x: Tensor) -> None:
        self.tensor, self._stamp, self._layouts = x, _stamp(x), tuple(layouts_of(x))
        self._checksums = _checksums(x)

    def gather(self) -> None:
        """Get what other ranks could not be asked for later: their tokens, or other replicas' weights."""
        x = self.tensor
        is_shared = is_shared_by_replicas(x)
        if (is_shared or (self.has_rows and isinstance(x, DistributedTensor))) and not self.has_changed(
            False
        ):
            self._watch(call_with_gathered_weights(lambda x: x, (x,), {}) if is_shared else full_tensor(x))
            self.is_weight = False

    def has_changed(self, may_wait: bool) -> bool:
        """Unless it may wait for the device, other values fail an assertion there."""
        if _stamp(self.tensor) != self._stamp:
            return True
        if may_wait and has_values():
            return not self._has_its_values()
        assert_without_waiting(self._has_its_values(), CHANGED)
        return False

    def check_for_backward(self) -> None:
        """Autograd has compared the counts. A weight may have moved, or have been split anew, meanwhile."""
        x = _local(self.tensor)
        is_in_place = x.device == self._checksums.device and tuple(layouts_of(self.tensor)) == self._layouts
        if is_in_place and x.untyped_storage().nbytes():
            assert_without_waiting(self._has_its_values(), _CHANGED_BEFORE_BACKWARD)

    def _has_its_values(self) -> Tensor:
        was, now = self._checksums, _checksums(self.tensor)
        is_alike = (was.shape, was.dtype, was.device) == (now.shape, now.dtype, now.device)
        return (was == now).all() if is_alike else torch.tensor(False, device="cpu")


def _local(x: Tensor) -> Tensor:
    return _local(x.local) if isinstance(x, ShardedTensor) else x


def _stamp(x: Tensor) -> tuple[Any, ...]:
    """Also for the memory, which FSDP frees after a module's call, and which offloading replaces."""
    memory = () if isinstance(x, DistributedTensor) else (storage_id(x), x.untyped_storage().nbytes())
    return write_count(x), x.requires_grad, *memory


def _checksums(x: Tensor) -> Tensor:
    """Of each row's bits, so that no rounding hides a change. In their sum, changes of sign cancel out."""
    bits = _local(x).detach().view(_INTEGERS[x.element_size()])
    if bits.ndim < 2 or not bits.numel():
        return bits.clone()
    return torch.stack([bits.sum(-1, dtype=bits.dtype), bits.amax(-1)])
