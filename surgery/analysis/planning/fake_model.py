"""A copy of the model and its inputs that has no weights."""

from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from surgery._meta import dense_like
from surgery._snapshot import Snapshot
from surgery._tree import find
from surgery.analysis.planning.closures import captured_by, closures_in, deepcopy
from surgery.analysis.planning.memory import Ledger, is_small

T = TypeVar("T")


class Original(Generic[T]):
    """A model or its inputs, from which fake copies are made."""

    def __init__(self, tree: T) -> None:
        self._tree, self._closures = tree, closures_in(tree)
        self._tensors = tensors_in([tree, *map(captured_by, self._closures)])

    def fake_copy(self, ledger: Ledger, *, gradients: bool = False) -> T:
        """A deep copy on the host, in which parameters and large tensors are fake.

        With ``gradients``, not only parameters require one if their originals do.
        """
        ledger.original_weights.update(id(x) for x in self._tensors if isinstance(x, nn.Parameter))
        stand_ins = {id(tensor): _stand_in(tensor, ledger) for tensor in self._tensors}
        for tensor in self._tensors if gradients else ():
            stand_ins[id(tensor)].requires_grad_(tensor.requires_grad)
        try:
            return deepcopy(self._tree, self._closures, stand_ins)
        except (TypeError, RuntimeError) as error:
            raise TypeError(
                f"plan works on a copy of the model and the inputs, but copying failed: {error}"
            ) from error


def tensors_in(tree: Any) -> list[Tensor]:
    if any(nn.parameter.is_lazy(p) for module in find(nn.Module, tree) for p in module.parameters()):
        raise ValueError("the model has a lazy module, whose size is not known yet: run it once first")
    tensors = Snapshot(tree).tensors
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(
                f"plan takes plain dense tensors, not a {type(tensor).__name__} ({tensor.layout})"
            )
    return tensors


def _stand_in(tensor: Tensor, ledger: Ledger) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(ledger.fake(dense_like(tensor)), tensor.requires_grad)
    if tensor.is_meta or not is_small(tensor):
        return ledger.fake(dense_like(tensor))
    return ledger.admit(tensor.detach().to("cpu", copy=True))
