"""Replacing a computation wherever it occurs, also where it spans several modules."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from surgery.rewrite.fragments import Variables, as_function, check_replacement, graph_of, variables_of
from surgery.rewrite.graphs import copied, rewrite_forward
from surgery.rewrite.inlining import calls_around, inline, splice, substitute
from surgery.rewrite.matcher import Match, Pattern
from surgery.rewrite.plan import Plan
from surgery.rewrite.tracing import TraceError


def replace_pattern(
    plan: Plan,
    pattern: Callable[..., Any],
    replacement: Callable[..., Any],
    description: str = "rewritten",
    *,
    when: Callable[..., bool] | None = None,
) -> list[str]:
    """Wherever the model computes ``pattern``, have it compute ``replacement`` from the same arguments.

    A match may span child modules, and may be spelled in any way. The innermost module around it is
    rewritten as by ``rewrite_forward``, so the model keeps its modules and its ``state_dict``.

    Args:
        pattern: A function or a module with one result. A parameter that is annotated with module classes
            matches a module of one of them, and any other matches a tensor or a constant. In a module, each
            layer that has weights matches any layer of its class, and each other weight any tensor.
        replacement: A function, which gets what the parameters have matched, and then what those layers and
            weights have. Or a module, whose layers and weights stand for the pattern's of the same names.
        when: Gets the arguments of such a function, with fx nodes for tensors, and may turn a match down.

    Returns:
        The paths of the rewritten modules.
    """
    for name, fragment in ("pattern", pattern), ("replacement", replacement):
        if not callable(fragment) or isinstance(fragment, type):
            raise TypeError(f"the {name} must be a function or a module, not {fragment!r}")
    check_replacement(replacement, variables := variables_of(pattern))
    ruled_out = tuple(filter(plan.ruled_out, plan.model.modules()))
    rule = _Rule(pattern, replacement, when, variables, ruled_out)
    rule.traced(plan.model.training)

    rewritten = []
    for path, module in plan.find(lambda _, module: rule.may_match_in(module)).items():
        try:
            if rewrite_forward(plan, path, rule, description):
                rewritten.append(path)
        except TraceError as reason:
            if any(module.children()) or not type(module).__module__.startswith("torch.nn."):
                plan.skip(path, str(reason))
    return rewritten


@dataclass(eq=False)
class _Rule:
    """The transform that replaces, in a module's graph, the matches which no single child holds."""

    pattern: Callable[..., Any]
    replacement: Callable[..., Any]
    when: Callable[..., bool] | None
    variables: Variables
    ruled_out: tuple[nn.Module, ...]
    _traced: dict[bool, Pattern] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_traced": {}}

    def may_match_in(self, module: nn.Module) -> bool:
        inside = [*module.modules()][1:]
        has_layers = (any(isinstance(x, kind) for x in inside) for kind in self.variables.values() if kind)
        return inspect.getattr_static(type(module), "forward") is not nn.Module.forward and all(has_layers)

    def traced(self, training: bool) -> Pattern:
        """The pattern, with its own layers in that mode."""
        if training not in self._traced:
            self._traced[training] = _trace_pattern(self.pattern, self.variables, training)
        return self._traced[training]

    def __call__(self, graph: fx.Graph, root: Any) -> bool:
        """Look with all children entered. Then enter only those that the matches need."""
        layers, ruled_out = sum(self.variables.values(), ()), set(self.ruled_out)
        inline(flat := copied(graph), root, lambda _, x: not isinstance(x, layers) and x not in ruled_out)
        obstacles: list[str] = []
        if not (matches := list(self._matches(flat, root, obstacles, _spans_children))):
            if obstacles:
                raise TraceError(obstacles[0])
            return False
        needed = {path for match in matches for node in match.span() for path in calls_around(node).values()}
        inline(graph, root, lambda path, _: path in needed)
        replaced = False
        for match in self._matches(graph, root, obstacles, lambda _: True):
            self._replace(match, root.module.training)
            replaced = True
        return replaced

    def _matches(
        self, graph: fx.Graph, root: Any, obstacles: list[str], wanted: Callable[[Match], bool]
    ) -> Iterator[Match]:
        original = set(graph.nodes)  # what a replacement computes is not matched again
        for match in filter(wanted, self.traced(root.module.training).matches(graph, root)):
            if not original.issuperset(match.nodes):
                continue
            if any(module in self.ruled_out for module in match.modules().values()):
                obstacles.append("a module in the pattern is excluded")
            elif obstacle := match.obstacle():
                obstacles.append(obstacle)
            elif self.when is None or self.when(*_arguments(match)):
                yield match
            else:
                obstacles.append("the pass has turned its match down")

    def _replace(self, match: Match, training: bool) -> None:
        """The replacement is traced into the graph if it can be, and else becomes one node."""
        last, values, overwritten = match.nodes[-1], _arguments(match), match.overwritten()
        graph, function = last.graph, as_function(self.replacement, self.variables, training)
        with graph.inserting_before(last):
            if overwritten is not None:  # the replacement may save its input for the backward pass
                copy = graph.call_method("clone", (overwritten,))
                values = [copy if value is overwritten else value for value in values]
            try:
                body = graph_of(function, values, inputs := list[fx.Node]())
                result, _ = splice(body, inputs, last, partial(_matched_path, match))
            except TraceError:
                for index in match.modules():
                    values[index] = graph.create_node("get_attr", match.values[index])
                result = graph.call_function(function, tuple(values))
            if overwritten is not None:
                result = graph.call_method("copy_", (overwritten, result))
        substitute(last, result)
        for node in reversed(match.nodes[:-1]):
            graph.erase_node(node)


def _trace_pattern(pattern: Callable[..., Any], variables: Variables, training: bool) -> Pattern:
    values = [nn.Module() if kind else torch.empty(0) for kind in variables.values()]
    try:
        graph = graph_of(as_function(pattern, variables, training), values, [])
    except TraceError as error:
        raise ValueError(
            f"the pattern can't be traced: {error}. It may compute with its arguments, "
            "and call those that are annotated with a module class"
        ) from error
    tensors, *_, output = graph.nodes
    numbers = [index for index, kind in enumerate(variables.values()) if not kind]
    inputs = {node: numbers[node.args[1]] for node in tensors.users}
    if not isinstance(result := output.args[0], fx.Node) or result in inputs:
        raise ValueError("the pattern must compute and return one value")

    used = [result]
    for node in used:
        used += [source for source in node.all_input_nodes if source not in used]
    seen = {inputs[node] for node in used if node in inputs}
    seen |= {int(str(node.target).split(".")[1]) for node in used if node.op == "call_module"}
    if unused := [name for index, name in enumerate(variables) if index not in seen]:
        raise ValueError(
            f"the result of the pattern does not depend on {unused[0]!r}, so nothing can match it"
        )
    return Pattern(result, inputs, {index: kind for index, kind in enumerate(variables.values()) if kind})


def _spans_children(match: Match) -> bool:
    """Else it is left to the child that it is in."""
    return not set.intersection(*(set(calls_around(node)) for node in match.nodes))


def _arguments(match: Match) -> list[Any]:
    modules = match.modules()
    return [modules.get(index, value) for index, value in enumerate(match.values)]


def _matched_path(match: Match, target: str) -> str:
    _, index, *rest = target.split(".")
    return ".".join([match.values[int(index)], *rest])
