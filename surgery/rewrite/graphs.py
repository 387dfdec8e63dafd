"""Reading fx graphs, and running a rewritten one in place of a ``forward``."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.immutable_collections import immutable_dict, immutable_list

from surgery._snapshot import Snapshot
from surgery._torch import has_hooks, write_count
from surgery._torch.transforms import active_transform
from surgery._tree import map_operands
from surgery.rewrite.paths import join, resolve
from surgery.rewrite.plan import Plan
from surgery.rewrite.tracing import Holder, TraceError, is_traceable, modes, trace_graph

#: Edits a graph in place, and returns whether it changed anything. It is also given the graph's root.
Transform = Callable[[fx.Graph, nn.Module], bool]

_MOST_GRAPHS = 32
_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "iadd": "add_",
    "isub": "sub_",
    "imul": "mul_",
    "itruediv": "div_",
    "iand": "and_",
    "ior": "or_",
    "setitem": "setitem_",
    "and_": "and",
    "or_": "or",
    "not_": "not",
}


def operation(node: fx.Node) -> str | None:
    """What a node computes, however it is spelled: ``a / b``, ``a.div(b)`` and ``torch.div(a, b)`` are "div".

    A name ends with an underscore if the node works in place. None for a node that is not a call of a
    method, an operator or a torch function.
    """
    if node.op == "call_method":
        name = str(node.target)
    elif node.op == "call_function" and (node.target.__module__ or "torch").startswith(
        ("torch", "_operator")
    ):
        name = getattr(node.target, "__name__", "")
    else:
        return None
    return _SYNONYMS.get(name, name) + "_" * (node.kwargs.get("inplace") is True)


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    """An argument that may be given by position or by name. A method's ``self`` is at position 0."""
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def rewrite_forward(plan: Plan, path: str, transform: Transform, description: str = "rewritten") -> bool:
    """Have the module at ``path`` run its ``forward`` as a graph that ``transform(graph, root)`` edited.

    It is traced anew for each kind of call, such as with and without a mask, and whenever its settings
    change. Where that fails, or ``transform`` returns False, the call runs the original code.

    Returns:
        Whether ``transform`` changed a trial graph, traced with a tensor for each required argument.

    Raises:
        TraceError: If no trial graph could be traced.
    """
    module = resolve(plan.model, path)
    if "forward" in vars(module):
        raise TraceError("its forward is already wrapped")
    parameters = inspect.signature(module.forward).parameters.values()
    required = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    args = tuple(torch.empty(0) for p in required if p.kind is not p.KEYWORD_ONLY)
    kwargs = {p.name: torch.empty(0) for p in required if p.kind is p.KEYWORD_ONLY}
    if not transform(trace_graph(module, args, kwargs), Holder(module)):
        return False
    plan.wrap(join(path, "forward"), _GraphForward(module, transform, plan.report.skipped, path), description)
    return True


class _GraphForward:
    def __init__(self, module: nn.Module, transform: Transform, skipped: dict[str, str], path: str) -> None:
        self.root, self.transform, self.skipped, self.path = Holder(module), transform, skipped, path
        self._graphs: dict[Hashable, fx.Graph | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_graphs": {}}

    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Tensor] = []

        def collect(tensor: Tensor) -> tuple[type, int]:
            """Code may ask whether two arguments are the same tensor."""
            tensors.append(tensor)
            return Tensor, next(index for index, other in enumerate(tensors) if other is tensor)

        if active_transform():  # a rewritten graph may have kernels that it does not take
            return method(*args, **kwargs)
        if not all(map(is_traceable, (*args, *kwargs.values()))):
            self.skipped[self.path] = (
                "in some calls an argument is not a tensor, a constant or a tuple of these"
            )
            return method(*args, **kwargs)
        key = repr(map_operands(collect, args, kwargs)), modes(), _settings(self.root.module)
        if key not in self._graphs:
            if len(self._graphs) >= _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = self._build(args, kwargs)
        if (graph := self._graphs[key]) is None:
            return method(*args, **kwargs)
        # Interpreted, so that it looks up the module's current members, which hooks and adapters swap.
        interpreter = fx.Interpreter(self.root, graph=graph)
        interpreter.extra_traceback = False
        return _thawed(interpreter.run(tensors))

    def _build(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Graph | None:
        try:
            graph = trace_graph(self.root.module, args, kwargs)
            if self.transform(graph, self.root):
                return graph
            self.skipped[self.path] = "in some calls there is nothing to rewrite"
        except TraceError as error:
            self.skipped[self.path] = f"in some calls: {error}"
        return None


def _settings(module: nn.Module) -> Hashable:
    """All that a trace may have fixed: attributes, hooks, and which tensors are plain attributes."""
    attributes = tuple((id(t), write_count(t)) for t in vars(module).values() if isinstance(t, Tensor))
    return Snapshot(module).signature, attributes, tuple(map(has_hooks, module.modules()))


def _thawed(value: Any) -> Any:
    """fx gives lists and dicts as immutable subclasses."""
    if type(value) is tuple:
        return tuple(map(_thawed, value))
    if isinstance(value, immutable_list):
        return list(map(_thawed, value))
    return {key: _thawed(item) for key, item in value.items()} if isinstance(value, immutable_dict) else value
