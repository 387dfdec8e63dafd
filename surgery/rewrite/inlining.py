"""Putting the graphs of child modules in place of their calls."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx, nn
from torch.fx.immutable_collections import immutable_dict
from torch.nn.utils.parametrize import type_before_parametrizations

from surgery._torch import CALL_OVERRIDE
from surgery._torch.tracers import call_hooks
from surgery.rewrite.edits import has_foreign_wrapper, wraps_on
from surgery.rewrite.graphs import graph_after, is_graph_rewrite, transforms_of
from surgery.rewrite.history import step_behind
from surgery.rewrite.tracing import TraceError, is_ours, outline

_STACK = "nn_module_stack"
#: What a subclass may override and still compute what its base does.
_HARMLESS = ("__init__", "__repr__", "extra_repr", "reset_parameters", "_load_from_state_dict")


def inline(graph: fx.Graph, root: nn.Module, wanted: Callable[[str, nn.Module], bool]) -> None:
    """Enter the children, at any depth, that are ``wanted`` by path and module.

    One that can't be traced, or that does more when called than run its ``forward``, stays a call.
    """
    calls = list(graph.find_nodes(op="call_module"))
    for node in calls:
        child = root.get_submodule(path := str(node.target))
        stack = node.meta.get(_STACK, {})
        is_recursive = any(root.get_submodule(outer) is child for outer, _ in stack.values())
        if is_recursive or not wanted(path, child) or not _is_only_code(child):
            continue
        inputs: list[fx.Node] = []
        try:
            body = graph_after(transforms_of(wraps_on(child)), child, outline(node.args, node.kwargs, inputs))
        except TraceError:
            continue
        for inner in body.nodes:
            own = inner.meta.get(_STACK, {}).items()
            inner.meta[_STACK] = {**stack, node.name: (path, type(child))} | {
                f"{node.name}.{key}": (_below(path, inside), cls) for key, (inside, cls) in own
            }
        result, added = splice(body, inputs, node, partial(_below, path))
        substitute(node, result)
        calls += [new for new in added if new.op == "call_module"]


def calls_around(node: fx.Node) -> dict[str, str]:
    """The paths of the inlined modules that a node comes from, from the outermost, by a key for each call."""
    return {key: path for key, (path, _) in node.meta.get(_STACK, {}).items()}


def splice(
    body: fx.Graph, inputs: list[Any], before: fx.Node, rename: Callable[[str], str]
) -> tuple[Any, list[fx.Node]]:
    """Copy a traced graph into another, renaming its members. Returns its result, and the new nodes."""
    tensors, *nodes, output = body.nodes
    values: dict[fx.Node, Any] = {user: inputs[user.args[1]] for user in tensors.users}
    added = []
    with before.graph.inserting_before(before):
        for node in nodes:
            if node not in values:
                added.append(values.setdefault(node, before.graph.node_copy(node, values.__getitem__)))
                if node.op in ("get_attr", "call_module"):
                    values[node].target = rename(node.target)
    return fx.map_arg(output.args[0], values.__getitem__), added


def substitute(node: fx.Node, value: Any) -> None:
    """Erase ``node``, and give its users ``value``, which may be a tuple or a dict of nodes."""
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda x: value if x is node else x)
        if user.target is operator.getitem and isinstance(value, (tuple, immutable_dict)):
            container, key = user.args
            keys = value if isinstance(value, dict) else range(-len(value), len(value))
            if container == value and isinstance(key, (int, str)) and key in keys:
                substitute(user, value[key])  # type: ignore[index]
    node.graph.erase_node(node)


def _below(path: str, target: str) -> str:
    """A target in the graph of the module at ``path``, as the graph around it names it."""
    return path + target.removeprefix("module")


def _is_only_code(module: nn.Module) -> bool:
    is_wrapped = not all(map(is_graph_rewrite, wraps_on(module))) or any(map(is_ours, type(module).__mro__))
    return not is_wrapped and _addition(module) is None


def _addition(module: nn.Module) -> str | None:
    """What a call of the module does beside running its ``forward`` and the wrappers of passes."""
    if any(call_hooks([module])):
        return "has hooks"
    if has_foreign_wrapper(module) or vars(module).get(CALL_OVERRIDE) is not None:
        return "is wrapped"
    return None


def deviation(module: nn.Module, classes: tuple[type, ...]) -> str | None:
    """Why a call of ``module`` may not compute what these classes do with its weights and settings."""
    if addition := _addition(module):
        return addition
    for wrap in wraps_on(module):  # a built-in pass without axes only chooses kernels
        if (step := step_behind(wrap)) is None or step.applied.axes or is_graph_rewrite(wrap):
            return "is wrapped"
    lineage = type_before_parametrizations(module).__mro__
    base = next(cls for cls in lineage if cls in classes)
    if base.forward is nn.Module.forward:  # type: ignore[attr-defined]
        return None
    for cls in lineage:
        for name, member in () if cls in base.__mro__ or is_ours(cls) else vars(cls).items():
            if callable(member) and hasattr(base, name) and name not in _HARMLESS:
                return f"has its own {name}"
    return None
