"""Finding a pattern's graph in another, however the calls are spelled.

torch.fx's ``SubgraphMatcher`` compares targets and positions, and can't bind a variable to a module.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from torch import fx, nn

from surgery._torch.tracers import call_hooks
from surgery.rewrite.graphs import operation
from surgery.rewrite.inlining import deviation
from surgery.rewrite.spelling import Spelling, allocates, is_size, spelling, writes

#: For each node of the pattern, the node or the constant that it stands for. For a module, its path.
Bound = dict[Any, Any]

_ABSENT = object()
_ALLOCATING_LAYERS = tuple(
    cls
    for name, cls in vars(nn).items()
    if name.startswith(("Conv", "Linear", "BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm"))
)


@dataclass(frozen=True)
class Pattern:
    """Its variables are numbered. A tensor is one of the ``inputs``, and a module is called ``module.i``."""

    result: fx.Node
    inputs: Mapping[fx.Node, int]
    classes: Mapping[int, tuple[type, ...]]

    def matches(self, graph: fx.Graph, root: nn.Module) -> Iterator["Match"]:
        """In order. The caller may replace each before it asks for the next."""
        for node in list(graph.nodes):
            if (bound := next(self._unify(self.result, node, {}, root), None)) is not None:
                nodes = sorted({x for key, x in bound.items() if isinstance(key, fx.Node)})
                values = [bound[index] for index in range(len(self.inputs) + len(self.classes))]
                yield Match(self, root, nodes, values)

    def _unify(self, wanted: Any, found: Any, bound: Bound, root: nn.Module) -> Iterator[Bound]:
        """Each way to extend ``bound`` so that the two are the same."""
        if isinstance(wanted, fx.Node):
            key = self.inputs.get(wanted, wanted)
            if key in bound:
                yield from [bound] * _is_same(bound[key], found)
            elif wanted in self.inputs:
                yield from [bound | {key: found}] * (found is not _ABSENT)
            elif isinstance(found, fx.Node):
                yield from self._unify_calls(wanted, found, bound | {key: found}, root)
        elif isinstance(wanted, slice) and isinstance(found, slice):
            ours, theirs = ([x.start, x.stop, x.step] for x in (wanted, found))
            yield from self._unify(ours, theirs, bound, root)
        elif isinstance(wanted, (list, tuple)) and isinstance(found, (list, tuple)):
            if wanted and len(wanted) == len(found):
                for more in self._unify(wanted[0], found[0], bound, root):
                    yield from self._unify(wanted[1:], found[1:], more, root)
            elif not wanted and not found:
                yield bound
        elif _is_same(wanted, found):
            yield bound

    def _unify_calls(self, wanted: fx.Node, found: fx.Node, bound: Bound, root: nn.Module) -> Iterator[Bound]:
        if wanted.op == found.op == "call_module":
            index, module = int(str(wanted.target).split(".")[1]), root.get_submodule(str(found.target))
            if isinstance(module, self.classes[index]) and bound.get(index, found.target) == found.target:
                yield from self._unify(
                    _operands(wanted), _operands(found), bound | {index: found.target}, root
                )
        elif {wanted.op, found.op} <= {"call_function", "call_method"} and is_size(wanted) == is_size(found):
            ours, theirs = spelling(wanted), spelling(found)
            for variant in theirs.variants() if ours.name == theirs.name else ():
                names = [*ours.given | variant.given]
                yield from self._unify(_values(ours, names), _values(variant, names), bound, root)


def _values(call: Spelling, names: list[Any]) -> list[Any]:
    return [call.given.get(name, call.defaults.get(name, _ABSENT)) for name in names]


def _operands(call: fx.Node) -> list[Any]:
    """The layers of torch.nn name their first argument ``input``."""
    if not call.args and call.kwargs.keys() == {"input"}:
        return [call.kwargs["input"]]
    return [*call.args, *sorted(call.kwargs.items(), key=lambda item: item[0])]


def _is_same(a: Any, b: Any) -> bool:
    return isinstance(a, bool) == isinstance(b, bool) and bool(a == b)


@dataclass(frozen=True)
class Match:
    pattern: Pattern
    root: nn.Module
    #: In the order of the graph. The last gives the result.
    nodes: list[fx.Node]
    #: By variable, a node, a constant, or a module's path.
    values: list[Any]

    def modules(self) -> dict[int, nn.Module]:
        return {index: self.root.get_submodule(self.values[index]) for index in self.pattern.classes}

    def inputs(self) -> list[fx.Node]:
        found: list[fx.Node] = []
        fx.map_arg(self.values, found.append)
        return found

    def span(self) -> list[fx.Node]:
        """The nodes that ``obstacle`` looks at: those from the first to the last, and what these write to."""
        first, last = self.nodes[0], self.nodes[-1]
        nodes = list(takewhile(lambda node: node is not last.next, _from(first)))
        for node in nodes:
            nodes += filter(None, [_target(node)])
        return nodes

    def overwritten(self) -> fx.Node | None:
        """The input that the last node writes its result to, if other code may see that."""
        last = self.nodes[-1]
        return _target(last) if writes(last) and not self._goes_unseen(last) else None

    def obstacle(self) -> str | None:
        """Why one call in place of the last node might not do what the nodes do."""
        for index, module in self.modules().items():
            if reason := deviation(module, self.pattern.classes[index]):
                return f"its {type(module).__name__} {reason}"
        *inner, last = self.nodes
        if any(node in self.inputs() or not set(node.users) <= set(self.nodes) for node in inner):
            return "a value inside the pattern is used elsewhere too"
        lost = inner if _target(last) in self.inputs() else self.nodes  # see `overwritten`
        if any(writes(node) and not self._goes_unseen(node) for node in lost):
            return "it modifies a tensor that may be used elsewhere"
        between = takewhile(lambda node: node is not last, _from(self.nodes[0]))
        if any(node not in inner and self._may_write(node) for node in between):
            return "a tensor may be modified in the middle of the pattern"
        return None

    def _goes_unseen(self, write: fx.Node) -> bool:
        """Whether it writes to a new tensor, which nothing else reads afterwards or has a view of."""
        if (target := _target(write)) is None:
            return False
        others = [user for user in target.users if user is not write and not is_size(user)]
        is_new = self._goes_unseen(target) if writes(target) else self._allocates(target)
        return is_new and all(user < write and self._allocates(user) for user in others)

    def _allocates(self, node: fx.Node) -> bool:
        if node.op != "call_module":
            return allocates(node)
        module = self.root.get_submodule(str(node.target))
        return isinstance(module, _ALLOCATING_LAYERS) and deviation(module, _ALLOCATING_LAYERS) is None

    def _may_write(self, node: fx.Node) -> bool:
        if node.op == "call_module":
            module = self.root.get_submodule(str(node.target))
            is_layer = type(module).__module__.startswith("torch.nn.") and not any(module.children())
            is_plain = is_layer and not any(call_hooks([module])) and "forward" not in vars(module)
            return not self._allocates(node) and (not is_plain or getattr(module, "inplace", False))
        if node.op == "call_function" and operation(node) is None:
            return node.target is not getattr and not is_size(node)
        return writes(node)


def _from(node: fx.Node) -> Iterator[fx.Node]:
    while True:
        yield node
        node = node.next


def _target(node: fx.Node) -> fx.Node | None:
    """The tensor that a node modifies in place."""
    target = spelling(node).given.get("input") if writes(node) and "out" not in node.kwargs else None
    return target if isinstance(target, fx.Node) else None
