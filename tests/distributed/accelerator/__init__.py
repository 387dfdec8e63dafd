"""Tests on the stand-in accelerator of ``tests/standin``. No real device is involved."""
