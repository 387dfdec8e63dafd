"""Where the program is, read from the call stack, so that only an error or a fallback pays for it."""

import inspect
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any

from torch import nn


def callers() -> Iterator[tuple[Any, str]]:
    """For each method on the call stack, from the innermost: its object and its Python module."""
    for frame in _frames():
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self"), frame.f_globals.get("__name__", "")


def is_called_from_inside(model: nn.Module, owner: Any) -> bool:
    """Whether the call of a method of ``owner`` comes from ``model``.

    ``nn.Module.__call__`` of the owner does not count.
    """
    running = {
        id(caller)
        for caller, source in callers()
        if isinstance(caller, nn.Module) and not (caller is owner and source.startswith("torch."))
    }
    return bool(running) and not running.isdisjoint(map(id, model.modules()))


def is_called_from(modules: Collection[str]) -> bool:
    """Whether code of one of these Python modules is on the call stack."""
    return any(frame.f_globals.get("__name__") in modules for frame in _frames())


def is_running(function: Any) -> bool:
    return any(frame.f_code is function.__code__ for frame in _frames())


def running_module(model: nn.Module | None = None) -> str | None:
    """The path of the innermost running module of ``model``: by default, of the outermost one."""
    running = [owner for owner, _ in callers() if isinstance(owner, nn.Module)]
    if not running:
        return None
    paths = {id(module): path for path, module in (running[-1] if model is None else model).named_modules()}
    return next(
        (paths[id(module)] or type(module).__name__ for module in running if id(module) in paths), None
    )


def running_operation() -> str | None:
    """The outermost torch operation that a tensor subclass is handling."""
    handlers = ("__torch_function__", "__torch_dispatch__")
    functions = [frame.f_locals.get("func") for frame in _frames() if frame.f_code.co_name in handlers]
    return getattr(functions[-1], "__name__", None) if functions else None


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
