"""Finding hand-written attention in an fx graph."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from surgery._torch import has_hooks
from surgery.layers.fused_attention import fused_attention
from surgery.rewrite.graphs import argument, operation
from surgery.rewrite.spelling import writes
from surgery.rewrite.tracing import TraceError

_CASTS = ("to", "float", "type", "type_as", "contiguous", "clone")
_PRODUCTS = ("matmul", "bmm", "mm")


def fuse(graph: fx.Graph, root: nn.Module) -> bool:
    """Replace each attention by one call. If there is a softmax and none is replaced, raise the reason."""
    _follow_writes(graph)
    fused, reasons = False, []
    for node in list(graph.nodes):
        if operation(node) == "softmax" or type(_module(node, root)) is nn.Softmax:
            try:
                _Attention.around(node, root).replace()
                fused = True
            except TraceError as reason:
                reasons.append(reason)
    if reasons and not fused:
        raise reasons[0]
    return fused


@dataclass
class _Attention:
    """A chain of nodes from the product of queries and keys to the product with the values.

    An operand is a node, a constant, or a tuple of a function and operands, for a node still to be added.
    """

    chain: list[fx.Node]
    query: Any
    key: Any
    steps: list[tuple[Any, ...]] = field(default_factory=list)
    dim: Any = -1
    dropout_p: Any = 0.0
    value: Any = None
    #: The subscripts of SDPA's result, and those that the code wants.
    subscripts: tuple[str, str] = ("", "")

    @staticmethod
    def around(softmax: fx.Node, root: nn.Module) -> "_Attention":
        if (found := _scores(argument(softmax, 0, "input"))) is None:
            raise TraceError("the input of its softmax is not a scaled and masked matrix product")
        module = _module(softmax, root)
        found.dim = argument(softmax, 1, "dim") if module is None else module.dim
        if found.dim is None:
            raise TraceError("its softmax names no dim")
        found.chain.append(softmax)
        while found.value is None:
            found._follow_weights(root)
        found._check_isolated(root)
        return found

    def _follow_weights(self, root: nn.Module) -> None:
        weights = self.chain[-1]
        users = [user for user in weights.users if not _asks_about(user, weights)]
        if len(users) != 1:
            raise TraceError("its attention weights are used elsewhere too")
        self.chain.append(node := users[0])
        name, module, first = operation(node), _module(node, root), argument(node, 0, "input") is weights
        if (name in _CASTS and first) or type(module) is nn.Identity:
            return
        if type(module) is nn.Dropout and not self.dropout_p:
            self.dropout_p = module.p * module.training
        elif name in ("dropout", "dropout_") and not self.dropout_p:
            self.dropout_p = (
                operator.mul,
                argument(node, 1, "p", 0.5),
                argument(node, 2, "training", node.kwargs.get("train", True)),
            )
        elif name in _PRODUCTS and first and len(node.args) == 2:
            self.value = node.args[1]
        elif name == "einsum":
            (scores, other), out = _einsum(node)
            values = node.args[2]
            if values is weights:
                scores, other, values = other, scores, node.args[1]
            features = "".join(letter for letter in other if letter not in scores)
            if len(features) != 1 or "." in scores[-2:] + features:
                raise TraceError(f"the einsum {node.args[0]!r} is not a weighted sum over the keys")
            self.value = _reordered(values, other, scores[:-2] + scores[-1] + features)
            self.subscripts = scores[:-1] + features, out
            _reordered(None, *self.subscripts)
        else:
            raise TraceError("its attention weights do not go straight to a product with the values")

    def _check_isolated(self, root: nn.Module) -> None:
        """The new call goes where the last product was, so nothing before may see or change its operands."""
        first, last = self.chain[0], self.chain[-1]
        for node in self.chain[:-1]:
            if any(user not in self.chain and not _asks_about(user, node) for user in node.users):
                raise TraceError("its attention scores are used elsewhere too")
        for node in first.graph.nodes:
            if first < node < last and node not in self.chain:
                child = root.get_submodule(str(node.target)) if node.op == "call_module" else None
                if writes(node) or getattr(child, "inplace", False):
                    raise TraceError("a tensor is modified in place in the middle of its attention")
                if self.dropout_p and (isinstance(child, nn.Dropout) or "drop" in (operation(node) or "")):
                    raise TraceError("another dropout uses the RNG in the middle of its attention")

    def replace(self) -> None:
        first, last, graph = self.chain[0], self.chain[-1], self.chain[0].graph

        def add(operand: Any) -> Any:
            return (
                graph.call_function(operand[0], tuple(map(add, operand[1:])))
                if type(operand) is tuple
                else operand
            )

        with graph.inserting_before(first):
            query, key = add(self.query), add(self.key)
            blank = graph.call_function(_blank_scores, (query, key))
        with graph.inserting_before(last):
            steps = [(kind, *map(add, operands)) for kind, *operands in self.steps]
            out = graph.call_function(
                fused_attention, (query, key, add(self.value), steps, self.dim, add(self.dropout_p))
            )
            last.replace_all_uses_with(add(_reordered(out, *self.subscripts)))
        for node in reversed(self.chain):
            node.replace_all_uses_with(blank)
            graph.erase_node(node)
        if not blank.users:
            graph.erase_node(blank)


def _blank_scores(query: Tensor, key: Tensor) -> Tensor:
    """Answers the code's questions about the scores' shape, dtype and device, and takes no memory."""
    batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    return torch.zeros((), dtype=query.dtype, device=query.device).expand(
        *batch, query.size(-2), key.size(-2)
    )


def _scores(node: Any) -> _Attention | None:
    """The chain that ends in ``node``, if that is a product of queries and keys after some steps."""
    if not isinstance(node, fx.Node) or (name := operation(node)) is None:
        return None
    name, args = name.removesuffix("_"), node.args
    if name in _PRODUCTS and len(args) == 2:
        return _Attention([node], args[0], (torch.transpose, args[1], -1, -2))
    if name == "baddbmm" and len(args) == 3:
        alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
        steps = [("mul", alpha), *([] if beta == 0 else [("add", (operator.mul, args[0], beta))])]
        return _Attention([node], args[1], (torch.transpose, args[2], -1, -2), steps)
    if name == "einsum":
        (left, right), out = _einsum(node)
        query, key = args[1:]
        if out[-1:] in left:
            left, right, query, key = right, left, key, query
        features = "".join(letter for letter in left if letter not in out)
        if len(features) != 1 or len(out) < 2 or "." in out[-2:] + features:
            return None
        return _Attention(
            [node],
            _reordered(query, left, out[:-1] + features),
            _reordered(key, right, out[:-2] + out[-1] + features),
        )

    for scores, step in _readings(node, name):
        if (found := _scores(scores)) is not None:
            found.chain.append(node)
            found.steps += [step] if step else []
            return found
    return None


def _readings(node: fx.Node, name: str) -> list[tuple[Any, tuple[Any, ...] | None]]:
    """The ways to read ``node`` as one step on some scores."""
    if name in _CASTS:
        return [(node.args[0], None)]
    if name == "masked_fill":
        return [(argument(node, 0, "input"), ("fill", argument(node, 1, "mask"), argument(node, 2, "value")))]
    if node.kwargs:
        return []
    if name == "where" and len(node.args) == 3:
        mask, a, b = node.args
        if node.op == "call_method":
            mask, a = a, mask
        return [(a, ("fill", (operator.invert, mask), b)), (b, ("fill", mask, a))]
    if len(node.args) != 2:
        return []
    a, b = node.args
    readings: dict[str, list[Any]] = {
        "mul": [(a, ("mul", b)), (b, ("mul", a))],
        "add": [(a, ("add", b)), (b, ("add", a))],
        "div": [(a, ("mul", (operator.truediv, 1, b)))],
        "sub": [(a, ("add", (operator.neg, b)))],
    }
    return readings.get(name, [])


def _einsum(node: fx.Node) -> tuple[list[str], str]:
    """The subscripts of the two operands and of the result, with an ellipsis as the one letter ``.``."""
    equation = node.args[0]
    if len(node.args) != 3 or not isinstance(equation, str) or "->" not in equation:
        raise TraceError("an einsum is not an explicit product of two tensors")
    operands, out = equation.replace(" ", "").replace("...", ".").split("->")
    return operands.split(","), out


def _reordered(tensor: Any, source: str, target: str) -> Any:
    if sorted(source) != sorted(target) or len(set(source)) < len(source):
        raise TraceError(f"the einsum subscripts {source!r} are not those of an attention")
    return tensor if source == target else (torch.einsum, f"{source}->{target}".replace(".", "..."), tensor)


def _module(node: fx.Node, root: nn.Module) -> Any:
    """The module that a node calls, unless it has hooks, which would stop running."""
    module = root.get_submodule(str(node.target)) if node.op == "call_module" else None
    return None if module is None or has_hooks(module) else module


def _asks_about(user: fx.Node, node: fx.Node) -> bool:
    """Whether ``user`` needs nothing of ``node`` but its shape, dtype or device."""
    if user.target is getattr:
        return user.args[1] in ("shape", "ndim", "dtype", "device")
    name = operation(user)
    return name in ("size", "dim") or (name in ("to", "type_as") and user.args[0] is not node)


def _follow_writes(graph: fx.Graph) -> None:
    """After ``x.mul_(2)``, have later uses of ``x`` name that node, so that the data flow shows it."""
    for node in graph.nodes:
        if node.op == "call_method" and writes(node):
            target = node.args[0]
            for user in [user for user in target.users if user > node]:
                user.replace_input_with(target, node)
