"""What differs between CPU, CUDA and NPU."""

import os
import socket
import sys
from collections.abc import Iterable, Sequence

import torch

# NPU comes first: torch_npu can be told to answer for torch.cuda too.
_BACKENDS = {"npu": "hccl", "cuda": "nccl"}
_VISIBLE_DEVICES = {"npu": "ASCEND_RT_VISIBLE_DEVICES", "cuda": "CUDA_VISIBLE_DEVICES"}
_SUMMED_BY_HCCL = (
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.half,
    torch.bfloat16,
    torch.float32,
)


def accelerator_type() -> str:
    """``"cuda"`` or ``"npu"`` if one is usable, else ``"cpu"``. torch_npu adds ``torch.npu`` by itself."""
    for name in _BACKENDS:
        if hasattr(torch, name) and getattr(torch, name).is_available():
            return name
    return "cpu"


def device_count() -> int:
    """The accelerators on this machine."""
    name = accelerator_type()
    return 0 if name == "cpu" else int(torch.get_device_module(name).device_count())


def use_full_precision() -> None:
    """Keep float32 convolutions from rounding to TF32 or HF32, which would hide a small difference."""
    torch.backends.cudnn.allow_tf32 = False
    if npu := getattr(torch, "npu", None):
        npu.conv.allow_hf32 = False


def select_device(device: torch.device | str | None, local_rank: int) -> torch.device:
    """Make this rank's device the current one. Ranks share devices if there are too few."""
    if isinstance(device, str) and device.partition(":")[0] == "npu" and not hasattr(torch, "npu"):
        raise RuntimeError(
            f"device {device!r} was asked for, but torch_npu is not loaded: install it and CANN, "
            "and import it first if TORCH_DEVICE_BACKEND_AUTOLOAD is 0"
        )
    chosen = torch.device(accelerator_type() if device is None else device)
    if chosen.type == "cpu":
        return chosen
    module = torch.get_device_module(chosen.type)
    if not module.is_available():
        raise RuntimeError(f"device {str(chosen)!r} was asked for, but this machine has none")
    if chosen.index is None:
        chosen = torch.device(chosen.type, local_rank % module.device_count())
    module.set_device(chosen)
    return chosen


def current_device(device_type: str) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    return torch.device(device_type, torch.get_device_module(device_type).current_device())


def backend_for(device: torch.device) -> str:
    """The backend string for ``init_process_group``. Host tensors always have gloo."""
    return f"cpu:gloo,{device.type}:{_BACKENDS[device.type]}" if device.type in _BACKENDS else "gloo"


def device_identity(device: torch.device) -> str:
    """A text that is equal in two processes if they use the same accelerator, whatever index each sees."""
    describe = getattr(torch.get_device_module(device.type), "get_device_properties", None)
    uuid = str(getattr(describe(device), "uuid", "")) if describe else ""
    if uuid.strip("0-"):
        return uuid
    visible = os.environ.get(_VISIBLE_DEVICES.get(device.type, ""), "")
    return f"{socket.gethostname()} {visible.split(',')[device.index].strip() if visible else device.index}"


def backend_sums(backend: str, dtype: torch.dtype) -> bool:
    """Whether a backend's all-reduce takes ``dtype``. Complex numbers go as pairs of real ones."""
    if backend == "hccl":
        return (dtype.to_real() if dtype.is_complex else dtype) in _SUMMED_BY_HCCL
    return dtype is not torch.int16


def default_generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """The generators behind ``torch.randn`` on the host and on ``devices``."""
    accelerators = dict.fromkeys(device for device in devices if device.type in _BACKENDS)
    return [
        torch.default_generator,
        *(torch.get_device_module(d.type).default_generators[d.index] for d in accelerators),
    ]


def is_capturing(device: torch.device) -> bool:
    """Whether the device is recording a graph, during which the host must not wait for it."""
    ask = getattr(torch.get_device_module(device.type), "is_current_stream_capturing", None)
    return device.type in _BACKENDS and ask is not None and bool(ask())


class HostCopies:
    """Copies of tensors on the host, which hold their values after ``wait``. Host tensors are not copied.

    That waits only for the work that was queued before them, so a device with later work does not run dry.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = [x if x.is_cpu else x.to("cpu", non_blocking=True) for x in tensors]
        self._events = []
        for device in {x.device for x in tensors if not x.is_cpu}:
            module = torch.get_device_module(device.type)
            self._events.append(module.Event())
            self._events[-1].record(module.current_stream(device))

    def wait(self) -> None:
        while self._events:
            self._events.pop().synchronize()


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device.type).synchronize(device)


def reset_peak_memory(device: torch.device) -> int:
    """Start a measurement of peak memory, and return the bytes in use now."""
    if device.type != "cpu":
        torch.get_device_module(device.type).reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        try:
            with open("/proc/self/clear_refs", "w") as file:
                file.write("5")
        except OSError:
            pass  # the peak then counts from the start of the process
    return peak_memory(device)


def peak_memory(device: torch.device) -> int:
    """Peak bytes: allocated ones on an accelerator, resident ones on the host."""
    if device.type != "cpu":
        return int(torch.get_device_module(device.type).max_memory_allocated(device))
    if sys.platform == "linux":  # getrusage would also count the parent that spawned this process
        with open("/proc/self/status") as file:
            return next(int(line.split()[1]) * 1024 for line in file if line.startswith("VmHWM"))
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
