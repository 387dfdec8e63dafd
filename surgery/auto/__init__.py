"""The pass ``"auto"``.

``components`` finds the models in an object, and ``strategies`` the ways to spread each. A ``choice`` starts
from their structure. It then follows a ``given`` mesh, takes the ``pricing`` of an ``example``, and splits
weights until they fit in the ``memory`` of the ``machine``.
"""

from surgery.auto.auto_pass import AutoPass

__all__ = ["AutoPass"]
