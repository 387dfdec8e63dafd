"""What all the passes did to a model: the result of ``surgery.report``."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from surgery.display import html
from surgery.rewrite.rendering import as_html, as_text
from surgery.rewrite.replicated import WholeTensor
from surgery.rewrite.report import PassReport


@dataclass(frozen=True, repr=False)
class Report:
    """What matched, what was skipped and why, and which operations had to gather so far."""

    passes: tuple[PassReport, ...]
    #: What ``"auto"`` chose, as a ``Recipe``. None if it was not used, or found nothing to do.
    recipe: Any = None

    @property
    def gathers(self) -> Counter[tuple[str, str]]:
        return sum((entry.gathers for entry in self.passes), Counter())

    @property
    def replicated(self) -> list[WholeTensor]:
        """The largest tensors that were whole on every rank, the largest first."""
        return sorted({tensor for entry in self.passes for tensor in entry.replicated}, reverse=True)

    def __repr__(self) -> str:
        if not self.passes:
            return "no passes applied"
        return "\n".join([*map(str, self.passes), f"fallback gathers: {self.gathers.total()}"])

    def tree(self) -> str:
        """The module tree, with each module's class before and after, and what was done or why not."""
        return as_text(self.passes) or str(self)

    def _repr_html_(self) -> str:
        return as_html(self.passes) if self.passes else html.panel(self)
