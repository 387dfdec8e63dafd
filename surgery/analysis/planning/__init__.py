"""What a job would cost, from shapes alone.

``simulate`` plays one rank: it applies the passes to a ``fake_model`` inside a simulated world,
and calls it under the ``meter`` and the ``host``'s counter. ``api`` does that for each mesh,
and returns a ``forecast``. ``measuring`` makes the call or the ``training`` step. The stages of a
pipeline are played together as a ``cohort``, each with a ``clock``.
"""

from surgery.analysis.planning.api import plan
from surgery.analysis.planning.hardware import Hardware

__all__ = ["Hardware", "plan"]
