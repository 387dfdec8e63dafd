"""Passes that stand for others."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from surgery.mesh.mesh import Mesh
from surgery.mesh.topology import Topology
from surgery.registry.base import Pass
from surgery.rewrite.plan import Plan


class Assignment(NamedTuple):
    """What ``apply_passes`` is to do with one module."""

    passes: list[Pass]
    mesh: Mesh | Topology


@dataclass(frozen=True)
class ChoosingPass(Pass):
    """Looks at any object, and picks passes and a mesh for the modules in it. It stands alone in its list."""

    @abstractmethod
    def choose(self, root: Any, path: str, mesh: Mesh | Topology) -> dict[str, Assignment]:
        """By their paths in ``root``, what to do with the modules in the object at ``path``.

        All ranks of ``mesh`` call it together. Each list starts with a ``Chosen``.
        """

    def on(self, hardware: Any) -> "ChoosingPass":
        """The pass as it would choose on other hardware than this machine's."""
        return self

    def plan(self, plan: Plan) -> None:
        raise TypeError(f"{plan.report.name} chooses other passes, and has no edits of its own")


@dataclass(frozen=True)
class Chosen(Pass):
    """Changes nothing. It keeps a choice in the model's history, for the report.

    Args:
        name: That of the pass that chose.
        passes: The names of those that it chose for this module, if any.
        mesh: Their mesh, as ``apply_passes`` takes it.
    """

    name: str
    reasons: tuple[str, ...]
    passes: tuple[str, ...] = ()
    mesh: Mapping[str, int] | Topology | None = None

    def plan(self, plan: Plan) -> None:
        plan.report.name = self.name
        plan.report.notes += self.reasons
