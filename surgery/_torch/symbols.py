"""The private API of the symbols that ``torch.compile`` uses for sizes."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch._guards import CompileContext, TracingContext
from torch._subclasses.functional_tensor import FunctionalTensor

from surgery._torch import without_dispatch_modes
from surgery._torch.compiler import TRACED_TYPES

#: Tells the compiler of a relation between sizes, which it would otherwise not use.
require: Callable[[Any], None] = torch._check
#: Inside, operators on meta tensors take symbols.
with_symbols: Callable[[], AbstractContextManager[Any]] = torch._C._EnablePythonDispatcher

_EARLY = "surgery_fixed_early"
#: By the graph's id.
_late: dict[object, set[Any]] = {}
_traced = SimpleNamespace(has_symbols=False)


def takes_symbols() -> bool:
    """Whether ``dynamic=True`` was given. Otherwise each shape gets its own graph, on all ranks alike."""
    return not torch._dynamo.config.assume_static_by_default


def simplest(size: SymInt) -> SymInt | int:
    """The number, if it has become one. Or else the size without the ``max(1, n)`` that strides have in them.

    A tensor that is empty gets a graph of its own anyway, and torch 2.11 can't record such a formula.
    """
    from torch.utils._sympy.functions import Max

    node, formula = size.node, size.node.expr
    for maximum in formula.atoms(Max):
        if (
            len(maximum.args) == 2
            and maximum.args[0] == 1
            and node.shape_env.evaluate_expr(maximum.args[1] >= 1)
        ):
            formula = formula.xreplace({maximum: maximum.args[1]})
    if formula.is_number:
        return int(formula)
    simpler: SymInt = (
        size if formula == node.expr else node.shape_env.create_symintnode(formula, hint=node.hint)
    )
    return simpler


def mark_sizes(whole: Tensor, local: Tensor, dim: int | None) -> None:
    """For a sharded input and its shard, of which ``dim`` is to be left open if any is."""
    if isinstance(local, TRACED_TYPES):
        return
    if dim is not None and takes_symbols():  # or it would be taken to equal any size that it now equals
        torch._dynamo.maybe_mark_dynamic(local, dim)
    elif not takes_symbols():
        for tensor in whole, local:
            tensor._dynamo_static_indices = set(range(tensor.ndim))  # type: ignore[attr-defined]


def without_fallback() -> AbstractContextManager[Any]:
    """Inside, no graph gives way to eager code for being compiled too often, once any has open sizes.

    A rank's own sizes can then cost it a graph more than the others, and eager code has other collectives.
    """
    if not _traced.has_symbols:
        return nullcontext()
    config = torch._dynamo.config
    limit = max(config.recompile_limit, config.accumulated_recompile_limit)
    patch: AbstractContextManager[Any] = config.patch(recompile_limit=limit, fail_on_recompile_limit_hit=True)
    return patch


def put_in_graph(sizes: Iterable[Any]) -> None:
    """Compute these now. Later the compiler might derive a forward result's size from a gradient's."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    _traced.has_symbols = True
    if (mode := get_proxy_mode()) is not None:
        for size in sizes:
            _forced(size, mode)


def is_unguarded(sizes: Iterable[Any]) -> bool:
    """Whether they are those of an input's ``.grad``. No condition of a graph may involve these."""
    symbols = [size.node for size in sizes if type(size) is SymInt]
    sources = (node.shape_env.var_to_sources.get(node.expr, [None])[0] for node in symbols)
    return any("member='grad'" in repr(source) for source in sources)


def shorten_arithmetic() -> None:
    """Have the graph that is being recorded compute each size once, and none that is a constant.

    Planning derives sizes from one another in chains of thousands of steps, which the recorder would follow
    by recursion.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if (mode := get_proxy_mode()) is not None and "__sym_dispatch__" not in vars(mode):
        vars(mode)["__sym_dispatch__"] = partial(_computed_once, mode, mode.__sym_dispatch__, {})
        vars(mode.tracer)["create_node"] = partial(_with_two_factors, mode.tracer.create_node)


def _with_two_factors(create: Any, kind: str, target: Any, args: Any, *rest: Any, **options: Any) -> Any:
    """Torch records a size that is a longer product as one ``mul``, whose code drops all further factors."""
    while target is operator.mul and len(args) > 2:
        product = create(kind, target, args[:2], {})
        with without_dispatch_modes():
            product.meta["val"] = math.prod(x.meta["val"] if isinstance(x, fx.Node) else x for x in args[:2])
        args = product, *args[2:]
    return create(kind, target, args, *rest, **options)


def _computed_once(
    mode: Any, record: Any, known: dict[Any, SymInt], func: Any, types: Any, args: Any, kwargs: Any
) -> Any:
    args = tuple(simplest(x) if type(x) is SymInt else x for x in args)
    if type(result := func(*args, **kwargs)) is not SymInt:
        return record(func, types, args, kwargs)
    if (formula := result.node.expr).is_number:
        return int(formula)
    for size in args:  # as in ``size - 0``, where the recorder might derive it from the result
        if type(size) is SymInt and size.node.expr == formula:
            return size
    if formula not in known:
        known[formula] = _forced(record(func, types, args, kwargs), mode)
    return known[formula]


def _forced(size: Any, mode: Any) -> Any:
    from torch.fx.experimental.proxy_tensor import get_proxy_slot

    if type(size) is SymInt and not size.node.expr.is_number:
        get_proxy_slot(size, mode.tracer).force()
    return size


@contextmanager
def sizes_stay_open(tensor: Tensor) -> Iterator[None]:
    """Start the graph anew if, by the end of the block, a symbol has become a number too late.

    The compiler runs a graph several times, and counts on the same sizes of its results being symbols. Only
    the later runs include the backward pass, and ask for the layouts of the results.
    """
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis

    if (sizes := _sizes()) is not None and isinstance(tensor, FunctionalTensor):
        vars(sizes).setdefault(_EARLY, _fixed(sizes))
    yield
    if sizes is not None and _EARLY in vars(sizes) and (late := _fixed(sizes) - vars(sizes)[_EARLY]):
        _late.setdefault(CompileContext.current_compile_id(), set()).update(late)
        raise TensorifyScalarRestartAnalysis  # the one kind of restart that a backend may ask for


def fix_sizes_early() -> None:
    """After such a restart, make numbers of those symbols at once."""
    if (
        (context := CompileContext.try_get()) is not None
        and context.attempt
        and (sizes := _sizes()) is not None
    ):
        for symbol in _late.get(context.compile_id, ()):
            if symbol in sizes.var_to_range and symbol not in sizes.replacements:
                sizes.evaluate_expr(symbol)


def _sizes() -> Any:
    context = TracingContext.try_get()
    return context and context.fake_mode and context.fake_mode.shape_env


def _fixed(sizes: Any) -> set[Any]:
    return {symbol for symbol, value in sizes.replacements.items() if value.is_Integer}
