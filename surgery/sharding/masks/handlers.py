"""What a torch function does with a lazy mask, or with tensors that are thin enough to start one."""

from dataclasses import replace
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.backends import cuda

from surgery._meta import Geometry, dense_like, infer
from surgery._torch import opened, saved_tensor_hooks, without_any_torch_function, without_dispatch_modes
from surgery._torch.compiler import uncompiled
from surgery._torch.transforms import active_transform
from surgery._tree import map_operands, operands
from surgery.comm.redistribute import tracks_grad
from surgery.local.blockwise import attend_in_blocks
from surgery.local.formula import Formula
from surgery.sharding.dispatch import QUERIES
from surgery.sharding.foreign import writes_first_argument
from surgery.sharding.masks.filling import Fill, assigned, region_of
from surgery.sharding.masks.operations import BUILDERS, OUT_OF_PLACE, VIEWS
from surgery.sharding.masks.tensor import UNSEEN_WRITE, LazyMask, written_out
from surgery.sharding.plan import spellings
from surgery.sharding.subclass import DistributedTensor, ForeignView

# Beyond this many steps, evaluating a block costs more than it saves.
_MOST_STEPS = 128

_PLAIN = frozenset({Tensor, nn.Parameter})
_PROPERTIES = "is_sparse is_leaf grad_fn is_quantized is_mkldnn itemsize nbytes is_mps is_xpu is_xla"
_QUERIES = QUERIES | spellings(
    "__hash__ is_inference get_device is_floating_point is_complex numel ndimension"
)
_QUERIES |= {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()}
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]
_INDICES = (int, slice, type(None), type(...))
CASTS = spellings("to type_as float half bfloat16 double bool int long cuda cpu")


class _Dense(Exception):
    """The call needs the mask's memory."""


def is_thin(x: Any) -> bool:
    """Whether it is a plain tensor that varies along at most one of its last two dims."""
    if type(x) not in _PLAIN or x.layout is not torch.strided or x.is_nested:
        return False
    return x.ndim < 2 or 1 in x.shape[-2:] or 0 in x.stride()[-2:]


def lazy_result(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """That of the call, if it needs no mask written out. Or else NotImplemented."""
    handler = _HANDLERS.get(func)
    if handler is None or kwargs.get("out") is not None:
        return NotImplemented
    try:
        with without_any_torch_function():
            return handler(func, *args, **kwargs)
    except (_Dense, RuntimeError, TypeError, IndexError, ValueError):  # torch then raises its own
        return NotImplemented


@uncompiled
def _torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    masks = [x for x in operands(args, kwargs) if isinstance(x, LazyMask)]
    if all(mask.written is None and not mask.has_history for mask in masks):
        if func in _QUERIES or (func == _SET_REQUIRES_GRAD and not args[1]):
            with without_any_torch_function():
                return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            return _multi_head_attention(*args, **kwargs)
        if not active_transform():
            is_attention = func is F.scaled_dot_product_attention
            result = _attention(*args, **kwargs) if is_attention else lazy_result(func, args, kwargs)
            if result is not NotImplemented:
                return result
    if not masks:  # it is nested more deeply than an operand is
        with without_any_torch_function():
            return func(*args, **kwargs)
    target = kwargs.get("out", args[0] if args and writes_first_argument(func) else None)

    def plain(x: Tensor) -> Tensor:
        if isinstance(x, LazyMask) and x.written is None and x.root.is_recomputed and x is not target:
            return written_out(x) if x.has_history else x.snapshot()
        return written_out(x)

    args, kwargs = map_operands(plain, args, kwargs)
    result = func(*args, **kwargs)
    if isinstance(target, LazyMask) and written_out(target).requires_grad and not target.has_history:
        raise RuntimeError(UNSEEN_WRITE)  # an autograd.Function would take it for a constant
    return result


def _formula(x: Tensor) -> Formula:
    if isinstance(x, LazyMask):
        return x.formula
    if not is_thin(x) or tracks_grad(x) or x.is_complex() or x.is_quantized or x.is_meta or not x.numel():
        raise _Dense
    return Formula.of(x)


def _checked(formula: Formula | None) -> Formula:
    if formula is None or formula.root.size > _MOST_STEPS or not formula.shape or formula.dtype.is_complex:
        raise _Dense
    return formula


def _on_meta(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    if not isinstance(out := infer(func, args, kwargs), Tensor):
        raise _Dense
    return out


def _built(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Formula, Tensor]:
    formulas, named = map_operands(_formula, args, kwargs)
    out = _on_meta(func, args, kwargs)
    return _checked(BUILDERS[func](func, out, *formulas, **named)), out


def _new(func: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    if func is Tensor.contiguous and args[0].is_contiguous(**kwargs):
        return args[0]
    return LazyMask(*_built(func, args, kwargs))


def _cast(func: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    args, kwargs = map_operands(lambda y: torch.empty(0, dtype=y.dtype, device=y.device), args, kwargs)
    sample = torch.empty(0, dtype=x.dtype, device=x.device)
    if (result := func(sample, *args, **kwargs)) is sample and "memory_format" not in kwargs:
        return x
    formula = _formula(x).to(result.dtype)
    formula = _checked(formula if result.device == x.device else formula.on(result.device))
    if result.is_meta or "memory_format" in kwargs:
        raise _Dense
    return LazyMask(formula, dense_like(x))


def _view(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    if not isinstance(x, LazyMask) or any(True for _ in operands(args, kwargs)):
        raise _Dense
    items = (args[0] if isinstance(args[0], tuple) else args) if func is Tensor.__getitem__ else ()
    ends = [end for item in items if type(item) is slice for end in (item.start, item.stop, item.step)]
    if not all(type(item) in _INDICES for item in (*items, *ends)):
        raise _Dense
    with without_dispatch_modes():
        out = func(meta := Geometry.of(x).on_meta(), *args, **kwargs)
    if out is meta:
        return x
    key = func, repr((args, kwargs))

    def derive(formula: Formula) -> Formula:
        with without_any_torch_function():
            return formula.remembering(
                key, lambda: _checked(VIEWS[func](func, out, formula, *args, **kwargs))
            )

    if out.untyped_storage() is not meta.untyped_storage():  # a reshape that copies
        return LazyMask(derive(x.formula), out)
    return x.viewed(derive, lambda values: func(values, *args, **kwargs), out)


def _writable(x: Any) -> LazyMask:
    if not isinstance(x, LazyMask) or x.parent is not None or x.ndim < 2:
        raise _Dense
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise _Dense
    return x


def _in_place(func: Any, x: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    formula, _ = _built(OUT_OF_PLACE[func], (_writable(x), *args), kwargs)
    if formula.shape != x.shape or not torch.can_cast(formula.dtype, x.dtype):
        raise _Dense
    x.contents = formula.to(x.dtype)
    return x


def _assign(func: Any, x: Any, key: Any, value: Any) -> None:
    x = _writable(x)
    if isinstance(key, Tensor) and (key.dtype, key.shape) == (torch.bool, x.shape):
        _in_place(Tensor.masked_fill_, x, key, value)
    elif (region := region_of(key, x.shape)) is None or not isinstance(value, (Real, Tensor)):
        raise _Dense
    elif isinstance(value, Tensor):
        x.contents = _checked(assigned(x.formula, region, _formula(value)))
    elif not (isinstance(x.contents, Fill) and x.contents.add(region, value)):
        if not (fill := Fill(_checked(x.formula), region, value)).add(region, value):
            raise _Dense
        x.contents = fill


def _fill(func: Any, x: Any, value: Any = 0) -> Tensor:
    if isinstance(value, Tensor):
        raise _Dense
    element = torch.zeros([1] * _writable(x).ndim, dtype=x.dtype, device=x.device).fill_(value)
    x.contents = Formula.of(element.expand(x.shape))
    return x


def _any_or_all(func: Any, x: Any, dim: Any = None, keepdim: bool = False) -> Tensor:
    if not isinstance(x, LazyMask) or x.ndim < 2 or dim not in (None, -1, x.ndim - 1):
        raise _Dense
    rows = torch.cat([func(values, -1, True) for _, values in x.formula.stripes()], -2)
    return func(rows, dim, keepdim)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    tensors, mask = (query, key, value), attn_mask
    if not isinstance(mask, LazyMask) or any(isinstance(x, LazyMask) for x in tensors):
        return NotImplemented
    if saved_tensor_hooks() is not None and tracks_grad(*tensors):
        mask.root.is_recomputed = True
    options = {"scale": scale, "enable_gqa": enable_gqa}
    is_fused = cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()
    if (
        is_fused
        and not dropout_p
        and not is_causal
        and mask.ndim > 1
        and mask.shape[-2:] == (query.size(-2), key.size(-2))
    ):
        if _PLAIN.issuperset(map(type, tensors)):
            cast = [_autocast(x, query.device) for x in (*tensors, mask.formula)]
            with torch.autocast(query.device.type, enabled=False):
                if (out := attend_in_blocks(*cast, scale, enable_gqa)) is not None:  # type: ignore[call-arg]
                    return out
        elif all(type(x) in _PLAIN or _meets_the_rules(x) for x in tensors):
            arguments = *tensors, mask
            return DistributedTensor.__torch_function__(
                F.scaled_dot_product_attention, (), arguments, options
            )
    return F.scaled_dot_product_attention(*tensors, mask.evaluated(), dropout_p, is_causal, **options)  # type: ignore[arg-type]


def _meets_the_rules(x: Tensor) -> bool:
    return isinstance(x, DistributedTensor) and not isinstance(x, ForeignView)


def _autocast(x: Any, device: torch.device) -> Any:
    if (
        not torch.is_autocast_enabled(device.type)
        or not x.dtype.is_floating_point
        or x.dtype == torch.float64
    ):
        return x
    dtype = torch.get_autocast_dtype(device.type)
    return x.remembering(dtype, lambda: replace(x).to(dtype)) if isinstance(x, Formula) else x.to(dtype)


_multi_head_attention = opened(F.multi_head_attention_forward)
_HANDLERS: dict[Any, Any] = {
    func: handler
    for funcs, handler in [
        (BUILDERS, _new),
        (CASTS, _cast),
        (VIEWS, _view),
        (OUT_OF_PLACE, _in_place),
        (spellings("any all"), _any_or_all),
        ([Tensor.fill_, Tensor.zero_], _fill),
        ([Tensor.__setitem__], _assign),
    ]
    for func in funcs
}
# The class can't name this itself, since the rules for attention are written with it.
LazyMask.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment,method-assign]
