"""Where in the model's code an operation comes from."""

import inspect
import linecache
from collections.abc import Mapping
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn

from surgery._torch import MODULE_CALL


class Origin(NamedTuple):
    """The lines of the model and the modules that are running, from the outermost in."""

    lines: tuple[tuple[CodeType, int], ...]
    modules: tuple[tuple[str, type], ...]

    def meta(self) -> dict[str, Any]:
        """As fx has it."""
        stack = {path: (path, kind) for path, kind in self.modules}
        return {"nn_module_stack": stack, "stack_trace": "".join(_formatted(*line) for line in self.lines)}

    def __str__(self) -> str:
        """The innermost module, and the innermost line that is not torch's."""
        text = next((f" in {path or kind.__name__}" for path, kind in self.modules[-1:]), "")
        own = [line for line in self.lines if not _is_torchs(line[0])] or self.lines
        return f"{text}\n{_formatted(*own[-1]).rstrip()}" if own else text


class Origins:
    """Reads the call stack, up to the frame ``top``.

    Attributes:
        called: The modules that it has seen running.
    """

    def __init__(self, paths: Mapping[nn.Module, str]) -> None:
        self.paths, self.called = paths, set[nn.Module]()
        self.top: FrameType | None = None

    def current(self) -> Origin:
        lines, modules, frame = [], [], inspect.currentframe()
        while frame is not None and frame is not self.top:
            if frame.f_code is MODULE_CALL and (module := frame.f_locals["self"]) in self.paths:
                self.called.add(module)
                modules.append((self.paths[module], type(module)))
            elif _is_the_models(frame.f_globals.get("__name__")):
                lines.append((frame.f_code, frame.f_lineno))
            frame = frame.f_back
        return Origin(tuple(reversed(lines)), tuple(reversed(modules)))


@lru_cache(maxsize=1024)
def _is_the_models(module: Any) -> bool:
    if module == nn.Module.__module__:
        return False
    return str(module).startswith("torch.nn.modules.") or not f"{module}.".startswith(("torch.", "surgery."))


def _is_torchs(code: CodeType) -> bool:
    """One of its layers, or what fx has generated."""
    return code.co_filename.startswith((nn.__path__[0], "<eval_with_key>"))


@lru_cache(maxsize=4096)
def _formatted(code: CodeType, line: int) -> str:
    text = linecache.getline(code.co_filename, line).strip()
    return f'  File "{code.co_filename}", line {line}, in {code.co_name}\n    {text}\n'
