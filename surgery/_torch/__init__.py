"""Every use of private torch API is in this package, so that a new release is checked in one place."""

from collections.abc import Callable
from datetime import timedelta
from functools import cache
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch._prims_common import make_contiguous_strides_for, suggest_memory_format
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

__all__ = ["OpOverload", "TorchDispatchMode", "suggest_memory_format"]

T = TypeVar("T", bound=Tensor)
F = TypeVar("F", bound=Callable[..., Any])

without_torch_function: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
with_torch_function: Callable[[], Any] = torch._C._EnableTorchFunction
without_any_torch_function: Callable[[], Any] = torch._C.DisableTorchFunction
without_dispatch_modes: Callable[[], Any] = _disable_current_modes
innermost_dispatch_mode: Callable[[], Any] = _get_current_dispatch_mode

#: What ``F.grouped_mm`` calls, and so what a tensor subclass sees of it.
grouped_mm: Callable[..., Tensor] = torch._grouped_mm
#: What ``F.pad`` calls. The compiler goes straight to it.
native_pad: Callable[..., Tensor] = torch._C._nn.pad

#: What a pickle calls to rebuild a storage from its bytes.
STORAGE_LOADER = torch.storage._load_from_bytes

#: Identifies the backward pass that this thread is running, or gives -1.
backward_id: Callable[[], int] = torch._C._current_graph_task_id
#: The number that the next autograd node will get.
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr

#: Whether autocast is on for any device.
is_autocasting: Callable[[], bool] = torch._C._is_any_autocast_enabled
#: ``torch.set_grad_enabled``, without the cost of a context manager.
set_grad_mode: Callable[[bool], None] = torch._C._set_grad_enabled
#: Makes a kernel raise if it would write to the tensor's storage.
forbid_writes: Callable[[Tensor], None] = torch._C._set_throw_on_mutable_data_ptr
new_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

#: The attributes in which a module keeps its hooks.
HOOK_ATTRIBUTES = frozenset(name for name in vars(nn.Module()) if "hook" in name)

#: The attributes in which a module keeps its parameters, buffers and children.
MEMBER_ATTRIBUTES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")

#: The attribute whose value, if a module has one, is called in place of the module and its hooks.
CALL_OVERRIDE = "_compiled_call_impl"
#: What runs when a module is called otherwise.
MODULE_CALL = nn.Module._call_impl.__code__

#: The attribute that makes a tensor subclass count as an ``nn.Parameter``.
PARAMETER_FLAG = "_is_param"


def constant_in_graph(function: F) -> F:
    """``torch.compiler.assume_constant_result``, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def running_node_number() -> int:
    """The number of the autograd node whose backward is running, or -1."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def saved_tensor_hooks() -> object:
    """What packs the tensors that autograd saves here, as an activation checkpoint does. Or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def after_backward(callback: Callable[[], None]) -> None:
    """Call ``callback`` when the running backward pass has finished."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def wrapper_arguments(like: Tensor, dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
    """What ``new_wrapper`` takes after the class, for a tensor with the geometry of ``like``."""
    is_default = like.stride() == make_contiguous_strides_for(like.shape)  # leaving them out is quicker
    strides = None if is_default and not like.storage_offset() else like.stride()
    return like.shape, strides, like.storage_offset() or None, None, dtype, torch.strided, device


def make_wrapper(cls: type[T], like: Tensor, dtype: torch.dtype, device: torch.device) -> T:
    """Create a tensor subclass with the geometry of ``like`` and no memory of its own."""
    wrapper: T = new_wrapper(cls, *wrapper_arguments(like, dtype, device))
    forbid_writes(wrapper)
    return wrapper


def set_geometry(wrapper: Tensor, like: Tensor) -> None:
    """Give ``wrapper`` the shape and strides of ``like``, without dispatching to it."""
    with no_dispatch():
        wrapper.as_strided_(like.shape, like.stride(), like.storage_offset())


def become(tensor: Tensor, other: Tensor) -> None:
    """Give ``tensor`` the class and the contents of ``other``. It keeps its identity and its hooks."""
    torch.utils.swap_tensors(tensor, other)
    with without_torch_function():
        for name in "_backward_hooks", "_post_accumulate_grad_hooks":
            if (hooks := getattr(tensor, name)) is not None:
                setattr(tensor, name, hooks)  # this installs them in the new contents


def forward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """The live table of the hooks after a module's ``forward``."""
    return module._forward_hooks


def tensor_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The live tables of a module's own parameters and buffers."""
    return [module._parameters, module._buffers]


def base_of(tensor: Tensor) -> Any:
    """The tensor that autograd takes ``tensor`` for a view of, or else itself."""
    with without_torch_function():
        return tensor if tensor._base is None else tensor._base


def storage_id(tensor: Tensor) -> int:
    """A number that all views of one allocation share, while it lives."""
    with without_torch_function():
        return int(Tensor.untyped_storage(tensor)._cdata)


def write_count(tensor: Tensor) -> int | None:
    """How often a tensor has been modified in place. Inference tensors keep no count."""
    return None if tensor.is_inference() else tensor._version


@cache
def is_composite(op: OpOverload) -> bool:
    """Whether ``op`` is written in terms of others. Under inference mode it reaches dispatch whole."""
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, _COMPOSITE
    )


def decompose(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a composite operator as the operators that it is made of."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def overload_of(function: Any) -> OpOverload | None:
    """The operator behind one, behind a packet of them, or behind what ``custom_op`` returns."""
    found = (function, getattr(function, "default", None), getattr(function, "_opoverload", None))
    return next((each for each in found if isinstance(each, OpOverload)), None)


def named_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call by their names in the schema, defaults included."""
    schema = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, args)) | kwargs


@cache
def _written_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)


def written_tensors(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that a call modifies in place."""
    if not (names := _written_names(op)):
        return []
    arguments = named_arguments(op, args, kwargs)
    values = [arguments[name] for name in names if arguments[name] is not None]
    return [tensor for value in values for tensor in (value if isinstance(value, (list, tuple)) else [value])]


@cache
def returns_an_argument(op: OpOverload) -> bool:
    """Whether its results are its arguments or views of them, as an in-place operator's are."""
    return any(result.alias_info for result in op._schema.returns)


def opened(function: Any) -> Callable[..., Any]:
    """One of torch's Python functions without its check for overrides, so that its own steps are seen."""
    checks = dict.fromkeys(["has_torch_function", "has_torch_function_unary"], lambda _: False)
    scope = function.__globals__ | checks
    twin = FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def has_hooks(module: nn.Module) -> bool:
    return any(vars(module)[name] for name in HOOK_ATTRIBUTES)


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    """The live table of children. Unlike ``named_children`` it lists every alias."""
    return module._modules


def register_group(group: Any, ranks: tuple[int, ...], backends: str) -> Callable[[], None]:
    """Let ``torch.distributed`` take ``group`` for a process group, until the returned function is called."""
    world = torch.distributed.distributed_c10d._world
    world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    world.pg_backend_config[group] = backends

    def unregister() -> None:
        del world.pg_group_ranks[group], world.pg_backend_config[group]

    return unregister


def default_store() -> Any:
    """The key-value store through which the job's ranks have met."""
    return torch.distributed.distributed_c10d._get_default_store()


def group_timeout(process_group: Any, device: torch.device) -> timedelta | None:
    """The timeout that a process group was made with, if its backend tells."""
    try:
        timeout: timedelta = process_group._get_backend(device).options._timeout
    except (AttributeError, RuntimeError):
        return None
    return timeout
