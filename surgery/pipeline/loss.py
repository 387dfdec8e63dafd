"""One micro-batch's term of the whole batch's loss.

The loss function gets tensors of the whole batch's shape, of which one micro-batch is there. Where it sums
over the batch, it gets that micro-batch's term of the sum. That is right as long as all it does with a term
is linear, so anything else is declined.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from inspect import Signature, signature
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from surgery._tree import map_operands, operands
from surgery.comm.collectives import widened
from surgery.comm.failure import Declined
from surgery.sharding.dispatch import QUERIES
from surgery.sharding.subclass import ShardedTensor
from surgery.sharding.tensor import own_shard

_CLASS_LOSSES = (F.cross_entropy, F.nll_loss)
_WEIGHTED_MEANS = (F.mse_loss, F.l1_loss, F.huber_loss)
_LOSSES = (
    *_CLASS_LOSSES,
    *_WEIGHTED_MEANS,
    F.smooth_l1_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.soft_margin_loss,
    F.kl_div,
    F.poisson_nll_loss,
)
# Names of functions that are linear in: their first argument; either factor; all their operands together.
_LINEAR = {
    "div",
    "truediv",
    "itruediv",
    "neg",
    "sum",
    "mean",
    "squeeze",
    "reshape",
    "view",
    "float",
    "double",
}
_PRODUCTS = {"mul", "rmul", "imul"}
_SUMS = {"add", "radd", "iadd", "sub", "rsub", "isub", "stack"}


class NoLoss(TypeError):
    """What the loss function returned is no loss."""


def term_of(loss: Callable[[], Tensor], count: int) -> Tensor:
    """The running micro-batch's term of ``loss()``. There are ``count``.

    Raises:
        Declined: If the loss is no such sum. Any error may have that cause, and shows again if it has not.
    """
    if count == 1:
        return widened(loss()).reshape(())
    try:
        with (terms := _Terms(count)):
            total = loss()
    except (Declined, NoLoss):
        raise
    except Exception as error:
        raise Declined(f"loss_fn can't take one micro-batch at a time ({error})") from error
    if terms.refusal is not None:  # the loss function has caught it
        raise terms.refusal
    return widened(terms.share_of(total)).reshape(())


class _Terms(TorchFunctionMode):
    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count
        self._terms: dict[int, Tensor] = {}
        self.refusal: Declined | None = None

    def share_of(self, value: Any) -> Any:
        """A term as it is, and of what all micro-batches have alike, an equal share."""
        return value if id(value) in self._terms else value / self._count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        tensors = list(operands(args, kwargs))
        if func not in QUERIES and any(id(x) in self._terms for x in tensors):
            term = self._combined(func, name, args, kwargs, tensors)
        elif not any(isinstance(x, ShardedTensor) for x in tensors):
            term = None
        elif name in ("sum", "mean"):
            term = _reduced(name, *args, **kwargs)
        else:
            term = _loss_term(func, args, kwargs) if func in _LOSSES else None
        return func(*args, **kwargs) if term is None else self._terms.setdefault(id(term), term)

    def _combined(
        self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Tensor:
        terms = [x for x in tensors if id(x) in self._terms]
        is_first = bool(args) and id(args[0]) in self._terms
        in_place = func.__name__.startswith("__i") or func.__name__ == f"{name}_"
        is_simple = kwargs.keys() <= {"dim", "keepdim", "alpha"} and (is_first or not in_place)
        if is_simple and not any(isinstance(x, ShardedTensor) for x in tensors):
            if name in _SUMS:
                shares = (
                    map_operands(self.share_of, args, {})[0] if name == "stack" else map(self.share_of, args)
                )
                return func(*shares, **kwargs)
            if len(terms) == 1 and (name in _PRODUCTS or (name in _LINEAR and is_first)):
                return func(*args, **kwargs)
        self.refusal = Declined(f"loss_fn applies {name} to a sum over the batch")
        raise self.refusal


def _reduced(
    name: str, input: Tensor, dim: int | Iterable[int] | None = None, keepdim: bool = False, **options: Any
) -> Tensor | None:
    """The term of a sum or a mean, if that is over the batch."""
    given = [dim] if isinstance(dim, int) else list(dim or range(input.ndim))
    dims = [each % input.ndim for each in given]
    if not isinstance(input, ShardedTensor) or input.spec.layout.dim not in dims:
        return None
    total = torch.sum(widened(own_shard(input)), dims, keepdim, **options)
    return total / prod(input.size(each) for each in dims) if name == "mean" else total


def _loss_term(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The term of one of torch's losses. A mean is over as many elements as the whole batch's."""
    given = _signature(func).bind(*args, **kwargs).arguments
    reduction, target, weight = given.get("reduction", "mean"), given["target"], given.get("weight")
    is_legacy = given.get("size_average") is not None or given.get("reduce") is not None
    if reduction == "none" or is_legacy or (func in _WEIGHTED_MEANS and weight is not None):
        return None
    each = func(**given | {"reduction": "none"})
    if (total := _reduced("sum", each)) is None or reduction == "sum":
        return total
    if reduction == "batchmean":
        return total / len(given["input"])
    if func not in _CLASS_LOSSES or target.is_floating_point():
        return total / int(each.numel())
    counts = target != given.get("ignore_index", -100)
    return total / (counts if weight is None else widened(weight)[target.long() * counts] * counts).sum()


@lru_cache
def _signature(func: Callable[..., Any]) -> Signature:
    return signature(func)
