"""Acting on a library's module once it has been imported, whether that was earlier or is still to come."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """A finder for ``sys.meta_path`` that leaves the finding to the others. It imports nothing itself."""

    def __init__(self, actions: Mapping[str, Callable[[ModuleType], None]]) -> None:
        self._actions = actions
        self._seen: dict[str, ModuleType] = {}

    def start(self) -> None:
        """Act on the modules that are there, and from now on as each is imported. It may be called again."""
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        for name in sys.modules.keys() & self._actions.keys():
            if (module := sys.modules[name]) is not None and module is not self._seen.get(name):
                self._imported(name, module)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)) is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec, self._imported)  # type: ignore[assignment]
                return spec
        return None

    def _imported(self, name: str, module: ModuleType) -> None:
        self._seen[name] = module
        self._actions[name](module)


class _Loader:
    """Stands in for the loader of ``spec`` until the module runs."""

    def __init__(self, spec: ModuleSpec, then: Callable[[str, ModuleType], None]) -> None:
        self._spec, self._then = spec, then
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._then(self._spec.name, module)
