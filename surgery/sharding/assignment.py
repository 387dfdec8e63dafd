"""Assigning to a distributed tensor's ``.data``, as ``Module.to`` does with weights and their gradients."""

from torch import Tensor, nn

from surgery._torch import become
from surgery.comm.group import Role
from surgery.sharding.fallback import context_of
from surgery.sharding.subclass import ForeignView, PartialTensor, ShardedTensor, new_tensor
from surgery.sharding.tensor import settled, total_of

SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def set_data(tensor: Tensor, new: Tensor) -> None:
    if isinstance(tensor, PartialTensor) and new.shape == tensor.shape:
        total_of(tensor)  # on every rank, in its turn
        total, spec = settled(new.detach()), tensor.spec.to(new.dtype, new.device)
        SET_DATA(tensor, new_tensor(PartialTensor, spec))
        tensor.spec, tensor.total = spec, total
    elif isinstance(tensor, ForeignView) and isinstance(new, ForeignView):
        set_data(tensor.viewed, new.viewed)
        SET_DATA(tensor, new)
    elif isinstance(tensor, ShardedTensor) and _has_same_layout(tensor, new):
        assert isinstance(new, ShardedTensor)
        SET_DATA(tensor, new)
        spec = tensor.spec.replace(geometry=new.spec.geometry, device=new.spec.device)
        tensor.local, tensor.spec, tensor.memory = new.local, spec, new.memory
    elif isinstance(tensor, ShardedTensor) and _may_be_whole(tensor) and type(new) in (Tensor, nn.Parameter):
        tensor.context.record("assigning a whole tensor to .data")
        become(tensor, nn.Parameter(new.detach(), tensor.requires_grad))
    else:
        raise context_of((tensor, new), {}).error(
            "assigning to .data can't involve a sharded tensor: use copy_()"
        )


def _has_same_layout(tensor: ShardedTensor, new: Tensor) -> bool:
    return isinstance(new, ShardedTensor) and tensor.spec.layout == new.spec.layout and tensor.group.level > 0


def _may_be_whole(tensor: ShardedTensor) -> bool:
    """A layer gives the same result with a whole weight, such as a vocabulary that has been resized."""
    return isinstance(tensor, nn.Parameter) and tensor.group.role is Role.FEATURES
