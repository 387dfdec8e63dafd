"""What a pass works with."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from surgery.mesh.mesh import Mesh
from surgery.rewrite.edits import Configure, Edit, Replace, Retype, Wrap, Wrapper
from surgery.rewrite.matching import Selectors, select, select_subtrees
from surgery.rewrite.paths import resolve, resolve_method
from surgery.rewrite.report import PassReport


class Plan:
    """Finds modules for a pass and collects its edits, which are made only after the pass has returned.

    Attributes:
        model: The model, with the edits of earlier passes in place.
        earlier: Those passes, in order.
    """

    def __init__(
        self,
        model: nn.Module,
        name: str,
        mesh: Mesh,
        *,
        include: Selectors | None,
        exclude: Selectors | None,
        strict: bool,
        earlier: Sequence[Any],
    ) -> None:
        self.model, self.mesh, self.strict, self.earlier = model, mesh, strict, earlier
        self.report = PassReport(name, str(mesh), strict=strict)
        self.edits: list[Edit] = []
        self._replacements: dict[str, nn.Module] = {}
        self._included = None if include is None else select_subtrees(model, include)
        self._excluded = set() if exclude is None else select_subtrees(model, exclude)

    def find(self, selectors: Selectors) -> dict[str, nn.Module]:
        """The modules, by path, that match a type, a glob or a predicate of path and module.

        A shared module is listed once. Those that ``include`` or ``exclude`` rule out are reported.
        """
        found = {}
        for path, module in select(self.model, selectors).items():
            if reason := self.ruled_out(module):
                self.skip(path, reason)
            else:
                found[path] = module
        return found

    def ruled_out(self, module: nn.Module) -> str | None:
        """Which of ``include`` and ``exclude`` keeps the pass away from a module, if either does."""
        if module in self._excluded:
            return "excluded"
        return "not included" if self._included is not None and module not in self._included else None

    def replace(self, path: str, module: nn.Module) -> None:
        """Swap in ``module`` wherever the one at ``path`` is used. Hooks and train/eval mode carry over."""
        old = self._module_at(path)
        if not isinstance(module, nn.Module):
            raise TypeError(f"{path!r} can be replaced by an nn.Module, not by a {type(module).__name__}")
        if old is self.model and old in set(module.modules()):
            raise ValueError("the model can't be replaced by a module that contains it: wrap 'forward'")
        self._replacements[path] = module
        self.edit(path, Replace(self.model, old, module), f"{type(old).__name__} -> {type(module).__name__}")

    def retype(self, path: str, new_class: type[nn.Module], **attributes: Any) -> None:
        """Turn the module at ``path`` into a ``new_class`` in place, with some new plain attributes."""
        module = self._module_at(path)
        if taken := [name for name in attributes if hasattr(module, name)]:
            raise ValueError(f"{path!r} ({type(module).__name__}) already has an attribute {taken[0]!r}")
        self.edit(
            path, Retype(module, new_class, attributes), f"{type(module).__name__} -> {new_class.__name__}"
        )

    def wrap(self, path: str, wrapper: Wrapper, description: str = "wrapped") -> None:
        """Have calls of the method at ``path`` go to ``wrapper(method, *args, **kwargs)``."""
        self.edit(path, Wrap(*resolve_method(*self._locate(path)), wrapper), description)

    def configure(self, path: str, function: Callable[[], object], description: str = "configured") -> None:
        """Call ``function``, which may set plain attributes on the module at ``path`` and inside it."""
        self.edit(path, Configure(self._module_at(path), function), description)

    def edit(self, path: str, edit: Edit, description: str) -> None:
        """Add a change of your own: an object with the methods ``apply`` and ``revert``."""
        self.edits.append(edit)
        earlier = self.report.matched.get(path)
        is_new = earlier and earlier != description
        self.report.matched[path] = f"{earlier}; {description}" if is_new else description

    def label(self, path: str, text: str) -> None:
        """Show ``text`` at the module at ``path``, in ``print(model)`` and in the report."""
        self.edit(path, Wrap(self._module_at(path), "extra_repr", partial(_with_line, text)), text)

    def skip(self, path: str, reason: str) -> None:
        """Say in the report why a module was left alone."""
        self.report.skipped[path] = reason

    def note(self, text: str) -> None:
        """Add a line to the report."""
        self.report.notes.append(text)

    def _locate(self, path: str) -> tuple[nn.Module, str]:
        """A path through a module that this plan replaces leads into the new one."""
        for prefix, module in reversed(self._replacements.items()):
            if prefix and f"{path}.".startswith(f"{prefix}."):
                return module, path[len(prefix) + 1 :]
        return self.model, path

    def _module_at(self, path: str) -> nn.Module:
        if not isinstance(module := resolve(*self._locate(path)), nn.Module):
            raise ValueError(f"{path!r} is a {type(module).__name__}, not a module")
        return module


def _with_line(text: str, extra_repr: Callable[[], str]) -> str:
    return "\n".join(filter(None, [extra_repr(), text]))
