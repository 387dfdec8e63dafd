"""Where other libraries' tensors keep their values."""

from typing import Any

from torch import Tensor


def has_own_memory(tensor: Tensor) -> bool:
    """Whether torch's kernels read the tensor as it is, whatever its class."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def inner_tensors(tensor: Any) -> dict[str, Tensor]:
    """Those that a wrapper subclass declares, by name."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return {name: inner for name in names if isinstance(inner := getattr(tensor, name), Tensor)}


def is_sharded_by_torch(tensor: Tensor) -> bool:
    """Whether it is a ``DTensor`` or the like, or belongs to FSDP. Each rank then has its own part."""
    marks = vars(tensor).keys() & {"_is_flat_param", "_fsdp_flattened"}
    return bool(marks) or type(tensor).__module__.startswith("torch.distributed")
