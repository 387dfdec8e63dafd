"""What ``pytest --device`` does."""

import gc
from contextlib import contextmanager

import torch.distributed as dist

from surgery._device import select_device, use_full_precision

# Or the collector keeps walking everything that torch and the model libraries define.
gc.set_threshold(50_000)


def collect_earlier_jobs():
    """Their models keep process groups alive, each with a thread that polls. Survivors are left alone."""
    gc.collect()
    gc.freeze()


@contextmanager
def running_on(device):
    """Tensors are made on this rank's ``device``. Without one, nothing changes."""
    collect_earlier_jobs()
    if device is None:
        yield
        return
    use_full_precision()
    with select_device(device, dist.get_rank() if dist.is_initialized() else 0):
        yield
