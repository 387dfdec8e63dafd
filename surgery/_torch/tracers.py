"""The private API with which a rewritten ``forward`` shows itself to torch.fx and to the compiler."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partialmethod
from itertools import chain, count
from operator import attrgetter
from typing import Any

from torch import fx, nn
from torch.fx import _symbolic_trace
from torch.nn.modules import module as modules

from surgery._classes import patched
from surgery._torch import constant_in_graph

_HOOKS = "forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"
_own_hooks = attrgetter(*(f"_{name}" for name in _HOOKS))
_global_hooks = attrgetter(*(f"_global_{name}" for name in _HOOKS))


class _Results:
    """The compiler takes a function only from a place that it can guard. Each attribute here is one."""


_results, _numbers, _latest = _Results(), count(), threading.local()


def extend_tracer(name: str, function: Callable[..., Any]) -> None:
    """Have a method of every ``torch.fx.Tracer`` run as ``function(tracer, method, ...)``."""
    setattr(fx.Tracer, name, partialmethod(function, getattr(fx.Tracer, name)))


def without_fx_patches() -> AbstractContextManager[None]:
    """Inside, calls of modules and reads of their weights do not reach the fx tracer that is running."""
    originals = {
        "__call__": _symbolic_trace._orig_module_call,
        "__getattr__": _symbolic_trace._orig_module_getattr,
    }
    return patched(nn.Module, originals) if _symbolic_trace.CURRENT_PATCHER else nullcontext()


def call_hooks(inside: Iterable[nn.Module]) -> Iterator[dict[int, Any]]:
    """The tables of the hooks that run around the calls of these modules, after those of the global ones."""
    return chain(_global_hooks(modules), chain.from_iterable(map(_own_hooks, inside)))


def at_compile_time(owner: Any, method: str, argument: Any, guarded: str) -> Any:
    """From code that is being compiled, run a method of ``owner`` on a constant, and return its result.

    The graph is not tied to ``owner``. It serves any whose attribute ``guarded`` is the same object.
    """
    from torch._dynamo.comptime import comptime

    comptime(_evaluate)
    return getattr(_results, _latest_name())


def _evaluate(context: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    method, argument, guarded = (
        context.get_local(name).as_python_constant() for name in ("method", "argument", "guarded")
    )
    owner = context.get_local("owner")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    result = getattr(owner.value, method)(argument)
    _latest.name = f"result_{next(_numbers)}"
    setattr(_results, _latest.name, result)
    weakref.finalize(getattr(owner.value, guarded), delattr, _results, _latest.name)
    install_guard(AttrSource(owner.source, guarded).make_guard(GuardBuilder.ID_MATCH))


@constant_in_graph
def _latest_name() -> Any:
    return _latest.name
