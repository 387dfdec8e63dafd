"""Torch's functional collectives, and what keeps them in step when the ranks compile different graphs."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from surgery._torch import backward_id


def start_collective(name: str, outbox: Tensor, *arguments: Any) -> Callable[[], Tensor]:
    """Start the operator with that name. What is returned waits for its result."""
    import torch.distributed._functional_collectives

    operators = torch.ops._c10d_functional
    inbox = _pinned(getattr(operators, name).default, outbox, *arguments)
    return partial(_pinned, operators.wait_tensor.default, inbox)


def _pinned(operator: Any, *args: Any) -> Tensor:
    """Call it so that the compiler neither repeats it, nor merges it with another, nor moves it to the other
    pass. It would take for granted that all ranks do the same, which they don't with uneven shards.
    """
    result: Tensor = operator(*args)
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if mode := proxies and proxies.get_proxy_mode():
        from torch.utils.checkpoint import CheckpointPolicy

        node = next(node for node in reversed(mode.tracer.graph.nodes) if node.target is operator)
        node.args = tuple(_Unmerged(arg) if type(arg) is str else arg for arg in node.args)
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        node.meta["partitioner_tag"] = "must_be_in_forward" if backward_id() == -1 else "must_be_in_backward"
    return result


class _Unmerged(str):
    """The compiler finds common subexpressions by the hashes of their arguments."""

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)
