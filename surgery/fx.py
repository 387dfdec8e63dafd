"""torch.fx helpers for passes that change what a module's ``forward`` computes."""

from surgery.rewrite import symbolic
from surgery.rewrite.graphs import argument, operation, rewrite_forward
from surgery.rewrite.patterns import replace_pattern
from surgery.rewrite.symbolic import trace
from surgery.rewrite.tracing import TraceError

__all__ = ["TraceError", "argument", "operation", "replace_pattern", "rewrite_forward", "trace"]

symbolic.install()
