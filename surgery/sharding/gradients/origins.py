"""Finding the weight behind a tensor, and the backward pass that would sum its gradient later."""

from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from surgery._torch import without_torch_function
from surgery._torch.backward import SIMPLE_NODES, fills_all_leaves, is_observed, leaf_beneath
from surgery.comm.group import Group

#: The attribute in which a model keeps its reducer.
REDUCER = "_surgery_reducer"


def reducer_of(model: Any) -> Any:
    return getattr(model, "__dict__", {}).get(REDUCER)


def begin_backward(model: Any) -> None:
    """Bring the model's reducer into the running backward pass."""
    if (reducer := reducer_of(model)) is not None:
        reducer.begin()


@unserializable_hook
class Entry(NamedTuple):
    """``begin_backward`` as a hook, on a weight or on the node of a result."""

    model: "ref[nn.Module]"

    def __call__(self, _: Any) -> None:
        begin_backward(self.model())


class Collector(Protocol):
    """A backward pass that takes terms."""

    def takes(self, weight: Tensor, group: Group) -> bool: ...

    def add(self, weight: Tensor, term: Tensor, scale: int) -> None: ...

    def expect(self, weight: Tensor) -> None: ...

    def expects(self, weight: Tensor) -> bool: ...


#: By id.
collectors: WeakValueDictionary[int, Any] = WeakValueDictionary()


class Origin(NamedTuple):
    """A weight that is all that a tensor depends on. The engine's autograd nodes keep that of their input."""

    weight: Tensor
    #: Whether the tensor is the weight itself, or all of a fully sharded one.
    is_direct: bool = True
    #: A cast or a view on the way, which the model has made, and whose gradient it could look at.
    derived: Tensor | None = None

    def collector(self, group: Group) -> Collector | None:
        """The one to which a sum over ``group`` can be left, in the running backward pass."""
        if (
            not collectors
            or torch.is_grad_enabled()
            or group.size == 1
            or group.takes_turns
            or not fills_all_leaves()
        ):
            return None
        with without_torch_function():
            if self.derived is not None and is_observed(self.derived):
                return None
        return next((each for each in collectors.values() if each.takes(self.weight, group)), None)

    def leave(self, collector: Collector, grad: Tensor, ranks: int) -> Tensor | None:
        """Leave it a sum over that many ``ranks``. It returns what autograd still has to carry."""
        if self.is_direct:
            collector.add(self.weight, grad, ranks)
            return None
        collector.expect(self.weight)
        return grad * ranks


def origin_of(tensor: Tensor) -> Origin | None:
    with without_torch_function():
        if (node := tensor.grad_fn) is None:
            return Origin(tensor) if isinstance(tensor, nn.Parameter) and tensor.requires_grad else None
    if (origin := getattr(node, "origin", None)) is not None:
        return (
            origin if getattr(node, "gathered_from", None) else Origin(origin.weight, False, origin.derived)
        )
    leaf = leaf_beneath(node) if type(node).__name__ in SIMPLE_NODES else None
    return Origin(leaf, False, tensor) if isinstance(leaf, nn.Parameter) else None
