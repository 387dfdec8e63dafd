"""What a job would cost, from shapes alone.

``simulate`` plays one rank: it applies the passes to a ``twin`` of the model inside a simulated world,
and calls it under the ``meter``. ``api`` does that for each mesh, and returns a ``forecast``.
"""

from surgery.analysis.planning.api import plan
from surgery.analysis.planning.hardware import Hardware

__all__ = ["Hardware", "plan"]
