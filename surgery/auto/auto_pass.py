"""``auto``: choose the components, the passes and the meshes."""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from surgery._names import unknown
from surgery.analysis.planning.hardware import Hardware
from surgery.auto import machine
from surgery.auto.choice import Choice
from surgery.auto.components import Component, find_components
from surgery.auto.example import record, without_trace
from surgery.auto.given import is_binding
from surgery.auto.strategies import Strategy
from surgery.mesh.mesh import Mesh
from surgery.mesh.topology import Topology
from surgery.registry import register_pass
from surgery.registry.choosing import Assignment, ChoosingPass, Chosen
from surgery.registry.compose import resolve
from surgery.registry.names import name_of
from surgery.rewrite import history, paths
from surgery.rewrite.matching import Selectors, listed, matches


@register_pass("auto")
@dataclass(frozen=True)
class AutoPass(ChoosingPass):
    """Finds the models in a module or a pipeline, and picks exact passes and a mesh for each.

    It splits weights only if they don't fit. ``include`` and ``exclude`` select whole components.

    Args:
        example: A typical request: the inputs, as for ``verify``, or a function that makes it on the model
            that it is given. It runs on shapes alone, and ``plan`` then prices the ways to spread each call.
        hardware: In place of the memory that is found, and the speeds that are assumed.
    """

    example: Any = None
    hardware: Hardware | None = None

    def on(self, hardware: Hardware | None) -> "AutoPass":
        return replace(self, hardware=self.hardware or hardware)

    def choose(self, root: Any, path: str, mesh: Mesh | Topology) -> dict[str, Assignment]:
        ranks = mesh.ranks if isinstance(mesh, Mesh) else mesh.ranks()
        components = self._components(paths.resolve(root, path), path)
        choice = Choice(root, components, len(ranks), self.hardware or machine.detect(ranks))
        if isinstance(mesh, Topology) or not mesh.automatic:
            choice.follow(mesh)
        if self.example is not None:
            with without_trace(root, self.example):
                choice.price(record(root, path, [component.path for component in components], self.example))
        choice.fit()
        return {
            component.path: _assignment(component, strategy, choice.reasons(component), mesh)
            for component, strategy in choice.strategies.items()
        }

    def _components(self, holder: Any, path: str) -> list[Component]:
        """Those that are selected, and that no pass has spread yet."""
        if not (found := find_components(holder, path)):
            raise ValueError(
                f"auto found no module with parameters in the {type(holder).__name__}. "
                "If its modules are lazy, run it once first"
            )
        included = found if self.include is None else _selected(found, self.include)
        excluded = _selected(found, self.exclude or ())
        if not (found := [component for component in included if component not in excluded]):
            raise ValueError("auto has no component left: include and exclude rule them all out")
        if not (fresh := [component for component in found if not _is_decided(component.module)]):
            raise ValueError("the model is rewritten already: call surgery.undo(model) before auto")
        return fresh


def _selected(components: list[Component], selectors: Selectors) -> list[Component]:
    selected = []
    for selector in listed(selectors):
        if not (found := [each for each in components if matches(selector, each.path, each.module)]):
            names = [component.path for component in components]
            raise unknown("component", selector, names, " for auto, which selects whole components")
        selected += found
    return [component for component in components if component in selected]


def _is_decided(module: nn.Module) -> bool:
    return any(step.applied.axes or isinstance(step.applied, Chosen) for _, step in history.all_steps(module))


def _assignment(
    component: Component, strategy: Strategy, reasons: tuple[str, ...], given: Mesh | Topology
) -> Assignment:
    """Without the passes that the component has already."""
    names, earlier = strategy.passes, {step.report.name for step in history.own_steps(component.module)}
    if names and not earlier.isdisjoint(members := [name_of(instance) for instance in resolve(names)]):
        names = tuple(name for name in members if name not in earlier)
    sizes = dict(strategy.sizes) or None
    mesh = given if is_binding(given) else Mesh.of(sizes)
    chosen = Chosen("auto", reasons, names, mesh if isinstance(mesh, Topology) else sizes)
    return Assignment([chosen, *(resolve(names) if names else ())], mesh)
