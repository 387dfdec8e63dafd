"""Reading fx graphs, and running a rewritten one in place of a ``forward``."""

import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple

import torch
from torch import fx, nn
from torch.fx.immutable_collections import immutable_dict, immutable_list

from surgery._torch.compiler import inlined_or_eager, only_inlined
from surgery._torch.tracers import at_compile_time
from surgery._torch.transforms import active_transform
from surgery.rewrite.edits import Wrap, has_foreign_wrapper, wraps_in, wraps_on
from surgery.rewrite.paths import join, resolve
from surgery.rewrite.plan import Plan
from surgery.rewrite.settings import Settings
from surgery.rewrite.tracing import (
    Holder,
    Outline,
    TraceError,
    has_only_real_constants,
    modes,
    outline,
    outside_tracing,
    own_forward,
    running_tracer,
    trace_graph,
    trial_call,
)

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
    The graph has the edits of earlier calls of this function, and runs inside any other wrappers.

    Returns:
        Whether ``transform`` changed a trial graph, traced with a tensor for each required argument.

    Raises:
        TraceError: If no trial graph could be traced.
    """
    module = resolve(plan.model, path)
    if own_forward(type(module)) is not type(module).forward or has_foreign_wrapper(module):
        raise TraceError("its forward is already wrapped")
    planned = [x for x in plan.edits if isinstance(x, Wrap) and x.owner is module and x.__name__ == "forward"]
    earlier = transforms_of([*reversed(planned), *wraps_on(module)])
    if not transform(graph_after(earlier, module, trial_call(module)), Holder(module)):
        return False
    wrapper = _GraphForward(module, transform, plan.report.skipped, path)
    wrapper.edit = Wrap(module, "forward", wrapper)
    plan.edit(join(path, "forward"), wrapper.edit, description)
    return True


def is_graph_rewrite(wrap: Wrap) -> bool:
    return isinstance(wrap.wrapper, _GraphForward)


def transforms_of(wraps: Sequence[Wrap]) -> tuple[Transform, ...]:
    """Those among the edits of one ``forward``, which are listed from the outermost in, oldest first."""
    return tuple(x.wrapper.transform for x in reversed(wraps) if isinstance(x.wrapper, _GraphForward))


def graph_after(transforms: Sequence[Transform], module: nn.Module, call: Outline) -> fx.Graph:
    """The module's graph, with the edits of those transforms that accept it."""
    graph = trace_graph(module, call)
    for transform in transforms:
        with suppress(TraceError):
            graph = attempt if transform(attempt := copied(graph), Holder(module)) else graph
    return graph


def copied(graph: fx.Graph) -> fx.Graph:
    """The nodes keep their names, and share their targets."""
    twin, nodes = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        nodes[node] = twin.node_copy(node, nodes.__getitem__)
    return twin


class _Program(NamedTuple):
    graph: fx.Graph
    #: Takes the root and the list of tensors. So it finds the current members, which hooks and adapters swap.
    function: Callable[[nn.Module, list[Any]], Any]


class _GraphForward:
    #: It replaces the code of ``forward``, so all other wrappers go around it.
    wrap_priority: ClassVar[int] = -2
    #: Its own, which leads to the rewrites under it.
    edit: Wrap | None = None

    def __init__(self, module: nn.Module, transform: Transform, skipped: dict[str, str], path: str) -> None:
        self.root, self.transform = Holder(module), transform
        self.skipped, self.path = skipped, path
        self._graphs: dict[Hashable, _Program | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_graphs": {}}

    @property
    def earlier(self) -> tuple[Transform, ...]:
        return transforms_of(wraps_in(self.edit)[1:])

    @property
    def settings(self) -> Settings:
        return Settings.of(self.root.module, (*self.earlier, self.transform))

    @only_inlined
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Any] = []
        if torch.compiler.is_dynamo_compiling():
            function = at_compile_time(self, "function_for", outline(args, kwargs, tensors), "settings")
        else:
            function = self._prepare(args, kwargs, tensors)
        return method(*args, **kwargs) if function is None else function(self.root, tensors)

    def function_for(self, call: Outline) -> Any:
        return program.function if (program := self._program(call)) else None

    @inlined_or_eager
    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Any]) -> Any:
        call = outline(args, kwargs, tensors)
        tracer = running_tracer() or next((x.tracer for x in tensors if isinstance(x, fx.Proxy)), None)
        if tracer is None:
            return self.function_for(call)
        with outside_tracing():
            program = self._program(call)
        return program and partial(_replay, program.graph, tracer)

    def _program(self, call: Outline) -> _Program | None:
        is_transformed = active_transform()  # a rewritten graph may have kernels that it does not take
        key = repr(call), modes(), is_transformed, torch.compiler.is_compiling(), self.settings
        if key in self._graphs:
            return self._graphs[key]
        with outside_tracing():
            program = None if is_transformed else self._build(call)
        if program is None or has_only_real_constants(program.graph):
            if len(self._graphs) >= _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = program
        return program

    def _build(self, call: Outline) -> _Program | None:
        try:
            graph = graph_after(self.earlier, self.root.module, call)
            if self.transform(graph, self.root):
                return _Program(graph, type(fx.GraphModule(self.root, copied(graph))).forward)
            self.skipped[self.path] = "in some calls there is nothing to rewrite"
        except TraceError as error:
            self.skipped[self.path] = f"in some calls: {error}"
        return None


def _replay(graph: fx.Graph, tracer: Any, root: Holder, tensors: list[Any]) -> Any:
    """Add a graph to another tracer's. That one decides which children it enters."""
    module: Any = root.module if running_tracer() is None else tracer.twins.of(root.module)
    values: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        args, kwargs = _thawed(fx.map_arg((node.args, node.kwargs), values.__getitem__))
        if node.op == "placeholder":
            values[node] = tensors
        elif node.op in ("get_attr", "call_module"):
            member = reduce(getattr, str(node.target).split(".")[1:], module)
            values[node] = member if node.op == "get_attr" else member(*args, **kwargs)
        elif node.target is operator.getitem and args[0] is tensors:
            values[node] = tensors[args[1]]
        elif node.op != "output":
            values[node] = tracer.create_proxy(node.op, node.target, args, kwargs)
            if inspect.isfunction(node.target) and operation(node) is None:
                values[node].node.meta["is_wrapped"] = True  # as by fx.wrap: unpickling traces the code again
    return args[0]


def _thawed(value: Any) -> Any:
    """fx gives lists and dicts as immutable subclasses."""
    if type(value) is tuple:
        return tuple(map(_thawed, value))
    if isinstance(value, immutable_list):
        return list(map(_thawed, value))
    return {key: _thawed(item) for key, item in value.items()} if isinstance(value, immutable_dict) else value
