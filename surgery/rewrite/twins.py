"""A copy of a module for tracing. fx's own tracer patches ``nn.Module`` and ``math`` for all threads."""

import inspect
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.proxy import TraceError

from surgery._torch import CALL_OVERRIDE, HOOK_ATTRIBUTES, tensor_tables
from surgery._tree import ATOMS, contents, replace

_LIBRARIES = ("torch", "surgery")


class Twins:
    """Makes copies whose children are recorded when called, and whose weights are read as proxies.

    They share the tensors and the settings' objects with the originals.
    """

    def __init__(self, tracer: fx.Tracer) -> None:
        self._tracer = tracer
        self._copies: dict[int, Any] = {}
        self._originals: dict[int, nn.Module] = {}
        self._proxies: dict[int, fx.Proxy] = {}

    def original(self, value: Any) -> Any:
        return self._originals.get(id(value), value)

    def of(self, module: nn.Module) -> Any:
        if id(module) in self._copies:
            return self._copies[id(module)]
        twin = self._copies[id(module)] = object.__new__(type(module))
        self._originals[id(twin)] = module
        tables = set(map(id, tensor_tables(module)))
        for name, value in vars(module).items():
            if id(value) in tables:
                value = _Weights(value, self._proxy)
            elif name not in HOOK_ATTRIBUTES:
                value = value.copy() if type(value) in (list, dict) else value
                value = replace((nn.Module, MethodType), self._counterpart, value)
            vars(twin)[name] = value
        for cls in type(module).__mro__:
            for name, method in vars(cls).items() if _is_users(cls) else ():
                if inspect.getattr_static(type(module), name) is not method:
                    continue
                if isinstance(method, FunctionType):
                    vars(twin).setdefault(name, MethodType(self.function(method), twin))
                elif isinstance(method, staticmethod):
                    vars(twin).setdefault(name, self.function(method.__func__))
        vars(twin)[CALL_OVERRIDE] = partial(self._record_call, module)
        return twin

    def function(self, function: Any) -> Any:
        """A copy in which ``math`` takes proxies, as it does in the functions that the copy names."""
        if function is math or (isinstance(function, BuiltinFunctionType) and function.__self__ is math):
            return _MATH if function is math else getattr(_MATH, function.__name__)
        if not isinstance(function, FunctionType) or not _is_users(function):
            return function
        if id(function) in self._copies:
            return self._copies[id(function)]
        scope, cells = dict(function.__globals__), function.__closure__ or ()
        own_cells = tuple(CellType() if _held(cell) is not None else cell for cell in cells)
        twin = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, own_cells)
        twin.__kwdefaults__, self._copies[id(function)] = function.__kwdefaults__, twin
        vars(twin).update(vars(function))
        scope.update({name: self.function(scope[name]) for name in _names(function.__code__) & scope.keys()})
        if "__class__" in function.__code__.co_freevars:
            scope.setdefault("super", partial(_Super, self.function))
        for own, cell in zip(own_cells, cells):
            if own is not cell:
                own.cell_contents = self.function(cell.cell_contents)
        return twin

    def _counterpart(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return self.of(value)
        if not isinstance(value.__self__, nn.Module):
            return value
        return MethodType(self.function(value.__func__), self.of(value.__self__))

    def _record_call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> fx.Proxy:
        if type(module).__call__ is not nn.Module.__call__ and not isinstance(module, fx.GraphModule):
            raise TraceError(f"forward calls a {type(module).__name__}, which has a __call__ of its own")
        tables = tensor_tables(module), tensor_tables(self.of(module))
        if len({tuple(id(x) for table in each for x in table.values()) for each in tables}) > 1:
            raise TraceError("forward calls a child with other weights than its own")
        if any(map(_is_mutable, (*args, *kwargs.values()))):
            raise TraceError("forward passes a list or a dict of tensors to a child, which may change it")
        return self._tracer.create_proxy("call_module", self._tracer.path_of_module(module), args, kwargs)

    def _proxy(self, weight: Tensor) -> fx.Proxy:
        if id(weight) not in self._proxies:
            node: Any = self._tracer.create_arg(weight)
            self._proxies[id(weight)] = self._tracer.proxy(node)
        return self._proxies[id(weight)]


class _Super:
    """``super``, whose methods are copies too."""

    def __init__(self, copy: Callable[[Any], Any], *args: Any) -> None:
        frame = sys._getframe(1)
        args = args or (frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]])
        object.__setattr__(self, "state", (copy, super(*args)))

    def __getattribute__(self, name: str) -> Any:
        copy, parent = object.__getattribute__(self, "state")
        value = getattr(parent, name)
        return MethodType(copy(value.__func__), value.__self__) if isinstance(value, MethodType) else value


class _Weights(dict[str, Any]):
    """A module's parameters or buffers. One that is read as an attribute is a proxy."""

    def __init__(self, table: dict[str, Any], proxy: Callable[[Tensor], fx.Proxy]) -> None:
        super().__init__(table)
        self.proxy = proxy

    def __getitem__(self, name: str) -> Any:
        return self.proxy(value) if isinstance(value := super().__getitem__(name), Tensor) else value


def _is_mutable(value: Any) -> bool:
    """One that has only constants is taken for a setting."""
    if not isinstance(value, (list, dict)):
        return False
    return not value or not all(isinstance(item, ATOMS) for _, item in contents(value))


def _is_users(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in _LIBRARIES


def _held(cell: CellType) -> Any:
    """The function in a closure's cell, as a decorator has one, or the module ``math``."""
    with suppress(ValueError):  # it is empty
        if isinstance(value := cell.cell_contents, (FunctionType, BuiltinFunctionType)) or value is math:
            return value
    return None


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(x) for x in code.co_consts if isinstance(x, CodeType)))


def _recorded(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    leaves: list[Any] = []
    fx.node.map_aggregate((args, kwargs), leaves.append)
    if proxies := [leaf for leaf in leaves if isinstance(leaf, fx.Proxy)]:
        return proxies[0].tracer.create_proxy("call_function", function, args, kwargs)
    return function(*args, **kwargs)


_MATH = SimpleNamespace(
    **{
        name: partial(_recorded, x) if isinstance(x, BuiltinFunctionType) else x
        for name, x in vars(math).items()
    }
)
