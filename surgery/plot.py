"""Pictures. Each function returns a matplotlib figure, and needs the ``plot`` extra."""

from surgery.analysis.pictures.errors import errors
from surgery.analysis.pictures.mesh import mesh
from surgery.analysis.pictures.shards import shards
from surgery.analysis.pictures.tiles import tiles

__all__ = ["errors", "mesh", "shards", "tiles"]
