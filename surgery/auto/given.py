"""Passes for a mesh that the user has chosen."""

import math

from surgery.auto.components import Component, Kind
from surgery.auto.strategies import BATCH_AXES, INNER_AXES, Strategy, by_structure
from surgery.comm.world import position, ranks_per_node
from surgery.mesh.mesh import Mesh
from surgery.mesh.topology import Topology, mesh_for


def is_binding(given: Mesh | Topology) -> bool:
    """Whether it has process groups or sets ranks apart, so that no component can have another mesh."""
    return given.separate_vae if isinstance(given, Topology) else bool(given.given_groups)


def on_given_mesh(component: Component, given: Mesh | Topology, is_helper: bool) -> Strategy | None:
    """The passes for the axes that suit ``component``. If none shares out a sample, others may stand in.

    Args:
        is_helper: It is a text encoder or an autoencoder beside other models, and has no guidance.
    """
    sizes = _mesh(component, given).sizes
    if sizes.get("tile", 1) > 1:
        raise ValueError("auto never picks vae_tile, since tiles approximate: use width in place of tile")
    inner, outer = INNER_AXES[component.kind], BATCH_AXES * (not is_helper)
    if is_binding(given) or any(sizes.get(axis, 1) > 1 for axis in inner):
        return Strategy.on(sizes, "follows the given mesh", (*outer, *inner))
    kept = {axis: sizes[axis] for axis in outer if axis in sizes}
    return (
        by_structure(component, position()[1], ranks_per_node(), kept)
        if math.prod(kept.values()) > 1
        else None
    )


def _mesh(component: Component, given: Mesh | Topology) -> Mesh:
    if isinstance(given, Mesh):
        return given
    is_vae = component.kind is Kind.CONVOLUTIONAL and (component.is_autoencoder or given.size("cfg") == 1)
    return mesh_for(given, [["width" if is_vae else "ulysses"]])
