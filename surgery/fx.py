"""torch.fx helpers for passes that change what a module's ``forward`` computes."""

from surgery.rewrite.graphs import argument, operation, rewrite_forward
from surgery.rewrite.tracing import TraceError, trace

__all__ = ["TraceError", "argument", "operation", "rewrite_forward", "trace"]
