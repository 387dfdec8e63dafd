"""Unit tests for passes.

``pytest_plugins = ["surgery.testing"]`` in a ``conftest.py`` adds the fixture ``pool`` and the marker
``ranks``. The assertion needs no pytest.
"""

from surgery.testing.contract import assert_pass_contract

__all__ = ["assert_pass_contract"]

pytest_plugins = ["surgery.testing.plugin"]
