"""The two sides of a rewrite rule, each a function or a module, as functions and as graphs."""

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import fx, nn

from surgery._torch import CALL_OVERRIDE, children, tensor_tables
from surgery.rewrite.paths import join
from surgery.rewrite.tracing import outline, own_forward, running_tracer, trace_graph

#: By name, what a pattern leaves open: the classes of a module, or none for a tensor or a constant.
Variables = dict[str, tuple[type, ...]]


def variables_of(pattern: Callable[..., Any]) -> Variables:
    """Its required parameters. For a module, its layers that have weights, and its other weights, follow."""
    found = {name: _classes(pattern, name, hint) for name, hint in _parameters(pattern).items()}
    members = _members(pattern) if isinstance(pattern, nn.Module) else ()
    return found | {f"self.{path}": (type(x),) if isinstance(x, nn.Module) else () for path, x in members}


def _code(fragment: Callable[..., Any]) -> Any:
    return fragment.forward if isinstance(fragment, nn.Module) else fragment


def _parameters(fragment: Callable[..., Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(_code(fragment)).parameters.values()
    except ValueError:  # one of torch's built-in functions
        return {"input": None}
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return {p.name: p.annotation for p in parameters if p.kind in kinds and p.default is p.empty}


def _classes(pattern: Callable[..., Any], name: str, hint: Any) -> tuple[type, ...]:
    if isinstance(hint, str):
        try:
            hint = typing.get_type_hints(_code(pattern))[name]
        except NameError as error:
            raise ValueError(f"the annotations of the pattern can't be evaluated: {error}") from None
    options = typing.get_args(hint) or (hint,)
    return tuple(cls for cls in options if inspect.isclass(cls) and issubclass(cls, nn.Module))


def _members(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for table in tensor_tables(module):
        yield from ((join(prefix, name), x) for name, x in table.items() if x is not None)
    for name, child in module.named_children():
        if type(child).__module__.startswith("torch.nn.") and any(tensor_tables(child)):
            yield join(prefix, name), child
        else:
            yield from _members(child, join(prefix, name))


def check_replacement(replacement: Callable[..., Any], variables: Variables) -> None:
    """Raise unless it can be called with what the pattern has matched."""
    names = list(variables)
    if isinstance(replacement, nn.Module):
        names = [name for name in names if not name.startswith("self.")]
        for path, member in _members(replacement):
            kind = (type(member),) if isinstance(member, nn.Module) else ()
            if variables.get(f"self.{path}") != kind:
                raise ValueError(
                    f"the replacement's {path!r} ({type(member).__name__}) is not in the pattern, "
                    "so its weights would be outside the model. To add weights, use plan.replace"
                )
    try:
        inspect.signature(_code(replacement)).bind(*names)
    except ValueError:  # one of torch's built-in functions
        pass
    except TypeError as error:
        raise TypeError(f"the replacement must take ({', '.join(names)}): {error}") from None


@dataclass(frozen=True, eq=False)
class _ModuleAsFunction:
    """Takes the values of the variables, and runs a module's code with those members in place of its own."""

    module: nn.Module
    names: tuple[str, ...]
    training: bool

    @property
    def __name__(self) -> str:
        return type(self.module).__name__

    def __call__(self, *values: Any) -> Any:
        given = dict(zip(self.names, values))
        inputs = [value for name, value in given.items() if not name.startswith("self.")]
        return self._with_members(self.module, "self", given).forward(*inputs)

    def _with_members(self, module: nn.Module, path: str, given: Mapping[str, Any]) -> Any:
        if path in given:
            return given[path]
        twin = object.__new__(type(module))
        copies = {name: x.copy() if isinstance(x, dict) else x for name, x in vars(module).items()}
        vars(twin).update(copies, training=self.training)
        vars(twin)[CALL_OVERRIDE] = partial(own_forward(type(module)), twin)
        for table in tensor_tables(twin):
            table.update({name: given.get(f"{path}.{name}") for name in table})
        for name, child in module.named_children():
            children(twin)[name] = self._with_members(child, f"{path}.{name}", given)
        return twin


def as_function(fragment: Callable[..., Any], variables: Variables, training: bool) -> Callable[..., Any]:
    """A function of the variables. A module's layers run in the given mode."""
    if isinstance(fragment, nn.Module):
        return _ModuleAsFunction(fragment, tuple(variables), training)
    if hasattr(fragment, "__name__"):
        return fragment
    return lambda *values: fragment(*values)  # fx names a node after its function


def graph_of(function: Callable[..., Any], values: Sequence[Any], inputs: list[Any]) -> fx.Graph:
    """Trace a call. The module at ``values[i]`` is ``module.i`` in the graph, and nodes go to ``inputs``."""
    modules = nn.ModuleDict({str(index): x for index, x in enumerate(values) if isinstance(x, nn.Module)})

    def in_place_of(_: Any, *args: Any) -> Any:
        twins = running_tracer().twins  # type: ignore[union-attr]
        pairs = zip(values, args)
        return twins.function(function)(*(twins.of(x) if isinstance(x, nn.Module) else y for x, y in pairs))

    plain = tuple(None if isinstance(x, nn.Module) else x for x in values)
    return trace_graph(modules, outline(plain, {}, inputs), [in_place_of])
