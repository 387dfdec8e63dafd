"""Pictures. Each function returns a matplotlib figure, and needs the ``plot`` extra."""

from surgery.analysis.pictures.errors import errors
from surgery.analysis.pictures.mesh import mesh
from surgery.analysis.pictures.shards import shards
from surgery.analysis.pictures.tiles import tiles
from surgery.analysis.planning.curves import memory, scaling

__all__ = ["errors", "memory", "mesh", "scaling", "shards", "tiles"]
