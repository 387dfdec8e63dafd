"""What a pass is, and how names, options and lists turn into passes. Knows nothing of sharding."""

from surgery.registry.base import Pass
from surgery.registry.names import list_passes, register_pass

__all__ = ["Pass", "list_passes", "register_pass"]
