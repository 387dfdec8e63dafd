"""The tensor that stands for a formula. A use that needs its memory turns it into a plain one, in place."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from surgery._meta import blank, dense_meta
from surgery._torch import become, make_wrapper, without_any_torch_function, write_count
from surgery._torch.compiler import uncompiled
from surgery._tree import map_operands
from surgery.local.formula import Formula
from surgery.sharding.masks.filling import Fill
from surgery.sharding.subclass import Link, Proxy

aten = torch.ops.aten

UNSEEN_WRITE = (
    "autograd can't follow this write to a lazy mask, which something else holds or views. "
    "clone() the mask first, or name its module in the exclude= of lazy_masks"
)
_ATTRIBUTES = frozenset({"contents", "parent", "of_formula", "of_values", "is_recomputed", "_views", "_copy"})


class LazyMask(Proxy):
    """``handlers`` gives it its behaviour above autograd.

    Attributes:
        parent: The mask that it is a view of. ``of_formula`` and ``of_values`` then take the view.
        written: Its values, if it was written out while torch held it, and so could not become them.
        is_recomputed: Whether a checkpoint will attend with it again, and must then save the same tensors.
    """

    parent: "LazyMask | None" = None
    of_formula: Callable[[Formula], Formula]
    of_values: Callable[[Tensor], Tensor]
    written: Tensor | None = None
    is_recomputed = False
    #: The node that ``written`` was last given as its history.
    _linked: object = None

    def __new__(cls, formula: Formula, like: Tensor | None = None) -> "LazyMask":
        like = dense_meta(formula.shape, formula.dtype) if like is None else like
        return make_wrapper(cls, like, formula.dtype, formula.device)

    def __init__(self, formula: Formula, like: Tensor | None = None) -> None:
        self.contents: Formula | Fill = formula
        self._views: list[ref[LazyMask]] = []
        self._copy: tuple[Formula, Tensor] | None = None

    @property
    def root(self) -> "LazyMask":
        return self if self.parent is None else self.parent.root

    @property
    def formula(self) -> Formula:
        if self.parent is not None:
            return self.of_formula(self.parent.formula)
        if isinstance(self.contents, Fill):
            self.contents = self.contents.formula()
        return self.contents

    @property
    def has_history(self) -> bool:
        """Whether an ``autograd.Function`` or TorchScript has returned or changed it, unseen by the class."""
        with without_any_torch_function():
            return self.requires_grad or (isinstance(self.parent, LazyMask) and self.parent.has_history)

    def viewed(
        self, derive: Callable[[Formula], Any], take: Callable[[Tensor], Tensor], like: Tensor
    ) -> "LazyMask":
        with without_any_torch_function(), torch.inference_mode(self.is_inference()):
            view = LazyMask(derive(self.formula), like)
        view.parent, view.of_formula, view.of_values, root = self, derive, take, self.root
        root._views = [each for each in root._views if each() is not None] + [ref(view)]
        return view

    def evaluated(self) -> Tensor:
        """A new tensor with its values."""
        with without_any_torch_function():
            return self.formula.write_to(blank(self, self.device))

    def snapshot(self) -> Tensor:
        """A copy for reading, which it keeps."""
        root = self.root
        if root._copy is None or root._copy[0] is not root.formula:
            root._copy = root.formula, root.evaluated()
        return root._copy[1] if self.parent is None else self.of_values(self.parent.snapshot())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what has gone past the torch functions, such as autograd's copy of a saved tensor."""
        if func is aten.detach.default and args[0].written is None:
            return args[0].viewed(lambda formula: formula, Tensor.detach, args[0])
        args, kwargs = map_operands(_values, args, kwargs or {})
        return func(*args, **kwargs)


def written_out(tensor: Tensor) -> Tensor:
    """Any tensor as one that is no lazy mask. A mask and all its views get memory, which they share."""
    if isinstance(tensor, LazyMask) and tensor.has_history:
        return _with_history(tensor)
    return _values(tensor, in_place=True)


def _values(tensor: Tensor, in_place: bool = False) -> Tensor:
    if isinstance(tensor, LazyMask) and tensor.written is None:
        _write_out(tensor.root, in_place)
    return vars(tensor).get("written", tensor) if isinstance(tensor, LazyMask) else tensor


def _write_out(root: LazyMask, in_place: bool) -> None:
    views = [view for each in root._views if (view := each()) is not None]
    root._views = []  # torch can't replace a tensor that has weak references
    with without_any_torch_function(), torch.inference_mode(root.is_inference()), torch.enable_grad():
        for mask in root, *views:
            values = root.evaluated() if mask.parent is None else mask.of_values(_values(mask.parent))
            if in_place and not mask.has_history:
                vars(values).update({name: x for name, x in vars(mask).items() if name not in _ATTRIBUTES})
                with suppress(RuntimeError):
                    become(mask, values)
            if isinstance(mask, LazyMask):
                mask.written = values


def _with_history(mask: LazyMask) -> Tensor:
    values = _values(mask)
    with without_any_torch_function(), torch.enable_grad():
        if not mask.requires_grad:
            return mask.of_values(written_out(mask.parent))  # type: ignore[arg-type]
        if mask._linked is not mask.grad_fn:
            if values.requires_grad or (mask.parent is not None and write_count(mask)):
                raise RuntimeError(UNSEEN_WRITE)
            mask.written, mask._linked = Link.apply(mask, [values]), mask.grad_fn
    return _values(mask)
