"""Torch's functional collectives, and what keeps them in step when the ranks compile different graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surgery._torch import backward_id


def start_collective(name: str, outbox: Tensor, *arguments: Any) -> Callable[[], Tensor]:
    """Start the operator with that name. What is returned waits for its result."""
    from torch.distributed import _functional_collectives  # noqa: F401  (the kernels for fake tensors)

    operators = torch.ops._c10d_functional
    inbox = _pinned(getattr(operators, name).default, outbox, *arguments)
    return partial(_pinned, operators.wait_tensor.default, inbox)


def _pinned(operator: Any, *args: Any) -> Tensor:
    """Call it so that the compiler neither repeats it, nor merges it with another, nor moves it to the other
    pass. It would take for granted that all ranks do the same, which they don't with uneven shards.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.utils.checkpoint import CheckpointPolicy

    result: Tensor = operator(*args)
    if mode := get_proxy_mode():
        node = next(node for node in reversed(mode.tracer.graph.nodes) if node.target is operator)
        node.args = tuple(_Unmerged(arg) if type(arg) is str else arg for arg in node.args)
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        node.meta["partitioner_tag"] = "must_be_in_forward" if backward_id() == -1 else "must_be_in_backward"
        if backward_id() != -1:
            _keep_order_from(node)
    return result


def _keep_order_from(node: torch.fx.Node) -> None:
    """The compiler puts off whatever a backward pass does before it first reads a gradient. An idle rank may
    read none until the end, so it is given a reader that costs nothing.
    """
    graph, reader = node.graph, torch.ops.aten._assert_tensor_metadata.default
    gradient = next((x for x in graph.find_nodes(op="placeholder") if "tangents" in x.name), None)
    if gradient is not None and not any(user.target is reader for user in gradient.users):
        with graph.inserting_before(node):
            graph.call_function(reader, (gradient,)).meta.update(
                val=None, partitioner_tag="must_be_in_backward"
            )


class _Unmerged(str):
    """The compiler finds common subexpressions by the hashes of their arguments."""

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)
