"""Finding attention modules and block stacks by their structure."""

import inspect
from types import CodeType

from torch import nn
from torch.jit import ScriptModule
from torch.nn.utils.parametrize import is_parametrized

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum", "transpose", "mT"}


def attention_modules(model: nn.Module) -> set[nn.Module]:
    """The innermost modules that attend, going by their code and their members.

    Missing one changes no result: the rules see every attention that a sharded tensor reaches.
    """
    return _innermost({module for module in model.modules() if _attends(module)})


def blocks(model: nn.Module, attention: set[nn.Module]) -> set[nn.Module]:
    """The members of the innermost lists that hold attention."""
    containers = (module for module in model.modules() if isinstance(module, _CONTAINERS))
    members = {member for container in containers for member in container.children()}
    return _innermost({member for member in members if not attention.isdisjoint(member.modules())})


def sequence_dim(module: nn.Module) -> int:
    """The dim before the features, unless the module hands its input to a sequence-first attention."""
    inner = next((m for m in module.modules() if isinstance(m, nn.MultiheadAttention)), None)
    if inner is None or inner.batch_first:
        return -2
    return -2 if module is not inner and {"transpose", "permute"} & names_used(module) else 0


def has_softmax(module: nn.Module) -> bool:
    """Whether code that is not torch's own applies a softmax in this very module."""
    own_code = not isinstance(module, ScriptModule) and not type(module).forward.__module__.startswith(
        "torch."
    )
    children = (isinstance(child, nn.Softmax) for child in module.children())
    return own_code and ("softmax" in names_used(module) or any(children))


def _attends(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention) or "scaled_dot_product_attention" in names_used(module):
        return True
    has_heads = any("head" in name and type(value) is int for name, value in vars(module).items())
    projects = any(map(_has_a_matrix, module.children()))
    return (has_heads and projects) or (has_softmax(module) and bool(_PRODUCTS & names_used(module)))


def _has_a_matrix(module: nn.Module) -> bool:
    """To read a parametrized weight is to compute it, which moves a spectral norm's state on."""
    if is_parametrized(module, "weight"):
        return any(weight.ndim >= 2 for weight in module.parameters())
    return getattr(getattr(module, "weight", None), "ndim", 0) >= 2


def _innermost(modules: set[nn.Module]) -> set[nn.Module]:
    return {m for m in modules if not any(inner in modules for inner in m.modules() if inner is not m)}


def names_used(module: nn.Module) -> set[str]:
    """The globals and attributes that ``forward`` names, and the helpers in its file that it calls."""
    names: set[str] = set()
    if isinstance(module, ScriptModule):
        return names
    pending = [forward := inspect.unwrap(type(module).forward)]
    while pending:
        function = inspect.unwrap(pending.pop())
        if inspect.isfunction(function) and function.__module__ == forward.__module__:
            new = _names_in(function.__code__) - names
            names |= new
            found = (function.__globals__.get(name, getattr(type(module), name, None)) for name in new)
            pending += filter(inspect.isfunction, found)
    return names


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(c) for c in code.co_consts if isinstance(c, CodeType)))
