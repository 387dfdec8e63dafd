"""The picture of a mesh."""

import pytest
from support.rendering import drawn, labels

from surgery import plot


def test_the_mesh():
    for axes, same, other in zip(drawn(plot.mesh({"tile": 2, "width": 3})).axes, (3, 1), (1, 3)):
        colors = axes.collections[0].get_array().reshape(6, -1)
        assert labels(axes) == list("012345")
        assert (colors[0] == colors[same]).all() and (colors[0] != colors[other]).any()
    with pytest.raises(ValueError, match="axis 'tile' must be a whole number"):
        plot.mesh({"tile": 0})
