"""What ``pytest --device`` does."""

import gc
from contextlib import contextmanager, nullcontext

import torch.distributed as dist
from hccl import hccl_limits

from surgery.comm.device import select_device, use_full_precision

# Or the collector keeps walking everything that torch and the model libraries define.
gc.set_threshold(50_000)


@contextmanager
def running_on(device):
    """Tensors are made on this rank's ``device``. Without one, collectives keep to the limits of HCCL."""
    if device is None:
        with hccl_limits() if dist.is_initialized() else nullcontext():
            yield
        return
    use_full_precision()
    with select_device(device, dist.get_rank() if dist.is_initialized() else 0):
        yield
