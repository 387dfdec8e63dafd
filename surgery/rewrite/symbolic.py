"""Tracing a model as it runs after its passes, with ``surgery.fx.trace`` or with torch.fx's own tracer."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from functools import wraps
from typing import Any

from torch import fx, nn

from surgery._torch.tracers import call_hooks, extend_tracer
from surgery.rewrite.drawn import DrawnGraphModule
from surgery.rewrite.edits import Wrap, has_foreign_wrapper, wraps_on
from surgery.rewrite.graphs import is_graph_rewrite
from surgery.rewrite.history import Step, all_steps, step_behind
from surgery.rewrite.tracing import Holder, TraceError, outline, outside_tracing, trace_graph, trial_call


def trace(module: nn.Module, /, *args: Any, **kwargs: Any) -> fx.GraphModule:
    """Trace ``module.forward``, as passes have left it, for a call like this one.

    Its children are called, not entered, unless a rewrite has reached into them.
    Tensor arguments become inputs, and only that they are tensors matters. Everything else, ``None``
    and the module's settings included, is fixed in the graph. The result takes a list of the tensors,
    has the module's members under ``module``, and draws itself in a notebook.

    Raises:
        TraceError: If the code branches on a tensor, changes state, draws random numbers that the graph would
            freeze, or switches autograd or autocast; or if a pass does what only ``surgery.export`` can show.
    """
    return DrawnGraphModule(Holder(module), _graph_as_it_runs(module, outline(args, kwargs, [])))


def install() -> None:
    """torch.fx takes the root's ``forward`` from its class, and does not look into the layers of torch.nn."""
    extend_tracer("create_args_for_root", _create_args_for_root)
    extend_tracer("is_leaf_module", _is_leaf_module)


def _graph_as_it_runs(module: nn.Module, call: Any) -> fx.Graph:
    if has_foreign_wrapper(module):
        raise TraceError("another library has replaced its forward")
    _refuse_engine(module, _steps_on(module, ["forward"]))
    return trace_graph(module, call, _wrappers_to_show(module))


def _is_engines(wrap: Wrap) -> bool:
    """Whether it works through tensor subclasses and collectives, which a proxy does not meet."""
    return step_behind(wrap) is not None and not is_graph_rewrite(wrap) and wrap.__name__ != "extra_repr"


def _wrappers_to_show(module: nn.Module) -> list[Any]:
    return [wrap.wrapper for wrap in wraps_on(module) if not _is_engines(wrap)]


def _steps_on(module: nn.Module, methods: Iterable[str]) -> list[Step]:
    """The built-in passes that have put the engine into these methods."""
    parts = [module, *(wrap for name in methods for wrap in wraps_on(module, name) if _is_engines(wrap))]
    return list(filter(None, map(step_behind, parts)))


def _refuse_engine(module: nn.Module, steps: Iterable[Step]) -> None:
    """A pass that spreads work has nothing to show on one rank."""
    for step in steps:
        axes = step.applied.axes
        if not axes or step.mesh.apart or len(step.mesh.partition(*axes)[0]) > 1:
            raise TraceError(
                f"a symbolic trace of {type(module).__name__} can't show what {step.report.name} does"
                f"{' on several ranks' * bool(axes)}. Use surgery.export(model, inputs), "
                "or call surgery.undo(model) first"
            )


def _create_args_for_root(
    tracer: fx.Tracer, original: Any, root_fn: Any, is_module: bool, concrete_args: Any = None
) -> Any:
    if not is_module:
        return original(tracer, root_fn, is_module, concrete_args)
    root, name = tracer.root, tracer.traced_func_name
    _refuse_engine(root, [step for _, step in all_steps(root) if step.is_built_in and step.applied.axes])
    for module in root.modules():
        _refuse_engine(root, _steps_on(module, [k for k, x in vars(module).items() if isinstance(x, Wrap)]))
    if all(map(_is_engines, wraps_on(root, name))):
        return original(tracer, root_fn, is_module, concrete_args)

    spec = inspect.getfullargspec(inspect.unwrap(root_fn))
    if spec.varargs or spec.varkw:
        raise TraceError(
            f"{type(root).__name__}.{name} is rewritten and takes *args or **kwargs, so it needs example "
            "inputs to be traced. Use surgery.export(model, inputs)"
        )

    @wraps(root_fn)
    def as_it_runs(module: nn.Module, *values: Any) -> Any:
        """fx passes the keyword-only arguments by position too."""
        count = len(spec.args) - 1
        return getattr(module, name)(
            *values[:count], **dict(zip(spec.kwonlyargs, values[count:], strict=True))
        )

    if spec.kwonlyargs:  # fx would recompile the function that it is given
        return as_it_runs, original(tracer, root_fn, is_module, concrete_args)[1]
    return original(tracer, as_it_runs, is_module, concrete_args)


def _is_leaf_module(tracer: fx.Tracer, original: Any, m: nn.Module, module_qualified_name: str) -> bool:
    """A rewritten layer that can't be traced stays a call of that layer, which runs its wrappers."""
    is_leaf: bool = original(tracer, m, module_qualified_name)
    if is_leaf and _wrappers_to_show(m) and not any(call_hooks([m])):
        with suppress(TraceError), outside_tracing():
            _graph_as_it_runs(m, trial_call(m))
            return False
    return is_leaf
