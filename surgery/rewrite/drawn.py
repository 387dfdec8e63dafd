"""A graph module that shows its graph in a notebook."""

from torch import fx

from surgery.display.graph import draw


class DrawnGraphModule(fx.GraphModule):
    """A ``torch.fx.GraphModule`` that a notebook draws, with its collectives marked."""

    def _repr_html_(self) -> str:
        return draw(self.graph)

    def __copy__(self) -> "DrawnGraphModule":
        twin = DrawnGraphModule(self, self.graph, type(self).__name__)
        twin.meta = self.meta
        return twin
