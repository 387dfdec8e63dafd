"""The private API that recording a call and building its graph need."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import enable_reentrant_dispatch

from surgery._torch import OpOverload, is_autocasting

#: The namespace of torch's functional collectives.
FUNCTIONAL_COLLECTIVES = "_c10d_functional"

without_autocast: Callable[[], Any] = torch._C._DisableAutocast

_is_claiming = ContextVar("claiming_to_compile", default=False)


class Convention(Protocol):
    """How a graph that takes and returns flat tensors is called."""

    def wrap(self, program: Callable[..., Any]) -> Callable[..., Any]: ...

    def inputs(self, *args: Any) -> Any: ...

    def outputs(self, tensors: Any) -> Any: ...


class _CodeGen(fx.graph.CodeGen):
    def __init__(self, convention: Convention) -> None:
        super().__init__()
        self.convention = convention

    def gen_fn_def(self, *args: Any, **kwargs: Any) -> str:
        return f"@called_like_the_method\n{super().gen_fn_def(*args, **kwargs)}"

    def additional_globals(self) -> list[tuple[str, Any]]:
        return [("called_like_the_method", self.convention.wrap)]

    def process_inputs(self, *args: Any) -> Any:
        return self.convention.inputs(*args)

    def process_outputs(self, outputs: Any) -> Any:
        return self.convention.outputs(outputs)


def set_convention(graph: fx.Graph, convention: Convention) -> None:
    """It belongs to the graph, and so outlasts ``recompile``, a copy and a ``Transformer``."""
    graph.set_codegen(_CodeGen(convention))


def fake_tensor_maker() -> Callable[[Tensor, torch.device], Tensor]:
    """Turns meta tensors into fake ones that share a mode, as ``node.meta["val"]`` holds them."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    return lambda meta, device: FakeTensor(mode, meta, device)


@contextmanager
def claiming_to_compile() -> Iterator[None]:
    """Inside, ``torch.compiler.is_compiling()`` is true, as under ``torch.export``."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    token = _is_claiming.set(True)
    try:
        yield
    finally:
        _is_claiming.reset(token)
        torch.compiler._is_compiling_flag = before


def is_compiling() -> bool:
    """``torch.compiler.is_compiling()``, unless that is only claimed."""
    return torch.compiler.is_dynamo_compiling() or (torch.compiler.is_compiling() and not _is_claiming.get())


def is_autocast_inside(op: OpOverload) -> bool:
    """For a dispatch mode: whether the caller's autocast has passed over ``op``, to act on its steps."""
    with enable_reentrant_dispatch():
        if not is_autocasting():
            return False
        return not any(torch.is_autocast_enabled(device) for device in _autocast_devices(op))


@cache
def _autocast_devices(op: OpOverload) -> list[str]:
    keys = {"cpu": "CPU", "cuda": "CUDA", torch._C._get_privateuse1_backend_name(): "PrivateUse1"}
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return [device for device, key in keys.items() if has_kernel(op.name(), f"Autocast{key}")]


def has_dispatch_modes() -> bool:
    """Whether something watches or traces the operators, such as a FLOP counter or ``make_fx``."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch())


def has_results(op: OpOverload) -> bool:
    return bool(op._schema.returns)


def inner_tensors(tensor: Any) -> list[str]:
    """The attributes in which another library's subclass says that it keeps its values."""
    return list(tensor.__tensor_flatten__()[0]) if hasattr(tensor, "__tensor_flatten__") else []
