"""An accelerator for machines that have none: a device named "npu", and a backend named "hccl".

``device`` is what every accelerator has, ``operators`` is where an Ascend NPU differs from the rest, and
``hccl`` moves the device's tensors between ranks. They follow torch_npu's source and documentation.
A process can't unregister a device, so only the ranks of a pool that is kept for this may call ``job``.
"""

from contextlib import contextmanager
from functools import cache

from standin import device, hccl, operators
from standin.counts import counting
from standin.device import SUPPORTED

__all__ = ["SUPPORTED", "counting", "job"]


@cache
def _install():
    device.register()
    operators.register()


@contextmanager
def job(backend):
    """Run this rank on the device, in a job that was started with ``backend``."""
    _install()
    device.module.manual_seed_all(0)
    with hccl.job(backend):
        yield
