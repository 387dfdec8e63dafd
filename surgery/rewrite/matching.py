"""Choosing modules by type, by a glob on the dotted path, or by a predicate."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from surgery._names import unknown

Selector = type | str | Callable[[str, nn.Module], bool]
Selectors = Selector | Sequence[Selector]


def select(model: nn.Module, selectors: Selectors) -> dict[str, nn.Module]:
    """The modules that any selector matches, each under the first of its paths that does."""
    found: dict[nn.Module, str] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if any(matches(selector, path, module) for selector in listed(selectors)):
            found.setdefault(module, path)
    return {path: module for module, path in found.items()}


def select_subtrees(model: nn.Module, selectors: Selectors) -> set[nn.Module]:
    """The matching modules and all inside them. A glob that matches nothing is taken for a typo."""
    for selector in listed(selectors):
        if isinstance(selector, str) and not select(model, selector):
            paths = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
            raise unknown("module path", selector, paths, f" in {type(model).__name__}")
    return {inner for module in select(model, selectors).values() for inner in module.modules()}


def listed(selectors: Selectors) -> Sequence[Selector]:
    return selectors if isinstance(selectors, Sequence) and not isinstance(selectors, str) else [selectors]


def matches(selector: Selector, path: str, module: nn.Module) -> bool:
    if isinstance(selector, type):
        return isinstance(module, selector)
    if isinstance(selector, str):
        return fnmatchcase(path, selector)
    return bool(selector(path, module))
