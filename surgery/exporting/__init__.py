"""One rank's share of a call, as a ``torch.fx`` graph of plain operators."""

from surgery.exporting.api import export

__all__ = ["export"]
