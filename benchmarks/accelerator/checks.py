"""The checks. Each runs on ranks, returns the cells of its row, and raises if it fails."""

import gc
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from harness import distance
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity, profile

import surgery
from accelerator.models import Builder, Workload, build
from surgery._device import peak_memory, reset_peak_memory, synchronize, use_full_precision
from surgery.comm.simulation import Simulation
from surgery.comm.world import backends_of, position
from surgery.local.convolution import ALGORITHMS

#: The simulated rank has a neighbour on each side.
RANK, WORLD_SIZE = 3, 8
_WARM_UP_CALLS = _TIMED_CALLS = 3


class CheckFailed(Exception):
    pass


def agreement(builder: Builder, passes: list[str], dtype: torch.dtype) -> list[str]:
    """The largest errors against the untouched model, without autograd and with it."""
    use_full_precision()
    workload, differences = build(builder, surgery.init(), dtype), []
    for gradients in (False,) if "place_output" in passes else (False, True):
        verdict = surgery.verify(
            workload.model, passes, workload.inputs, method=workload.method, gradients=gradients, strict=True
        )
        if not verdict:
            raise CheckFailed(str(verdict))
        differences += verdict.differences
    errors = [[d.error for d in differences if d.kind == kind] for kind in ("output", "gradient")]
    return [_error(max(found)) if found else "" for found in errors]


def capture(builder: Builder, passes: list[str]) -> list[str]:
    """A graph of a warm call must follow a change of its inputs as the call itself does."""
    device = surgery.init()
    with _simulated_rank(builder, passes, full_size=False) as (workload, _):
        call = _until_last_layer(workload)
        replay = call if device.type == "cpu" else _captured(call, device)
        before = replay().clone()
        for tensor in filter(Tensor.is_floating_point, workload.inputs.values()):
            tensor.normal_()
        replayed = replay().clone()
        error = distance(replayed, call())
    if error > 1e-2:
        raise CheckFailed(f"the replay differs from the call by {error:.1e}")
    if replayed.equal(before):
        raise CheckFailed("the result did not change with the input")
    return ["no: a CPU has no graphs" if device.type == "cpu" else "yes", _error(error)]


def export(builder: Builder, passes: list[str], dtype: torch.dtype) -> list[str]:
    """An exported graph, and its capture with the real collectives, must follow a change of the inputs."""
    device = surgery.init()
    workload = build(builder, device, dtype)
    surgery.apply_passes(workload.model, passes, strict=True)
    graph = surgery.export(workload.model, workload.inputs, method=workload.method)
    call = replace(workload, model=graph, method="forward")
    is_alone = position()[1] == 1
    can_capture = device.type != "cpu" and (is_alone or backends_of(None).get(device.type, "gloo") != "gloo")
    replay = _captured(call, device) if can_capture else call
    for tensor in filter(Tensor.is_floating_point, workload.inputs.values()):
        tensor.mul_(-0.5)
    with torch.no_grad():
        error = distance(replay(), workload())
    if error > max(1e-2, 8 * torch.finfo(dtype).eps):
        raise CheckFailed(f"the graph differs from the model by {error:.1e}")
    reason = "no: a CPU has no graphs" if device.type == "cpu" else "no: the ranks share a device"
    return ["yes" if can_capture else reason, _error(error)]


def timing(builder: Builder, passes: list[str]) -> list[str]:
    """The host's time, the device's, that of its kernels alone, the peak memory and the bytes sent."""
    device = surgery.init()
    with _simulated_rank(builder, passes, full_size=device.type != "cpu") as (workload, counts):
        for _ in range(_WARM_UP_CALLS):
            counts.clear()
            if not workload().isfinite().all():
                raise CheckFailed("the result is not finite")
        sent = counts["bytes_sent"]
        reset_peak_memory(device)
        host, total = map(statistics.median, zip(*(_timed(workload, device) for _ in range(_TIMED_CALLS))))
        peak = peak_memory(device)
        kernels = _kernel_seconds(workload) if device.type == "cuda" else 0
    times = [f"{1e3 * seconds:,.0f}" if seconds else "" for seconds in (host, total, kernels)]
    return [*times, f"{peak / 1e9:.1f}", f"{sent / 1e6:,.1f}"]


def algorithms(builder: Builder, passes: list[str], dtype: torch.dtype) -> list[str]:
    """Each algorithm's milliseconds and error, on the whole device. Then what ``fast_conv`` picks."""
    device, cells = surgery.init(), []
    use_full_precision()
    workload = build(builder, device, dtype, full_size=device.type != "cpu")
    with torch.no_grad():
        expected = workload()
        for name in *ALGORITHMS, "auto":
            surgery.apply_passes(workload.model, [(each, {"algorithm": name}) for each in passes])
            if (error := distance(workload(), expected)) > max(1e-4, 2 * torch.finfo(dtype).eps):
                raise CheckFailed(f"{name} differs from torch's kernel by {error:.1e}")
            seconds = statistics.median(_timed(workload, device)[1] for _ in range(_TIMED_CALLS))
            choices = surgery.report(workload.model).passes[0].choices.values()
            picked = " / ".join(dict.fromkeys(choice.partition(",")[0] for choice in choices)) or "torch"
            cells.append(f"{1e3 * seconds:,.1f} ({_error(error)})" if name in (picked, "auto") else "")
            surgery.undo(workload.model)
    return [*cells, picked]


@contextmanager
def _simulated_rank(
    builder: Builder, passes: list[str], full_size: bool
) -> Iterator[tuple[Workload, Counter[str]]]:
    """One rank in bfloat16, with the counts of its messages. What its peers would send is zeros."""
    device, counts = surgery.init(), Counter[str]()
    gc.collect()  # the last case's model may take much of the device
    if hasattr(module := torch.get_device_module(device), "empty_cache"):
        module.empty_cache()
    workload = build(builder, device, torch.bfloat16, full_size)
    with (
        Simulation(RANK, WORLD_SIZE, counts, Tensor.zero_, device_type=device.type).running(),
        torch.no_grad(),
    ):
        if passes:
            surgery.apply_passes(workload.model, passes, strict=True)
        yield workload, counts


def _until_last_layer(workload: Workload) -> Callable[[], Tensor]:
    """The whole call, which gives this rank's input to the last layer. The output comes from the peers."""
    seen: list[Tensor] = []
    workload.last_layer.register_forward_pre_hook(lambda _, args: seen.append(args[0]))

    def call() -> Tensor:
        seen.clear()
        workload()
        return seen[-1].to_local() if hasattr(seen[-1], "to_local") else seen[-1]

    return call


def _captured(call: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    module = torch.get_device_module(device)
    graph = module.NPUGraph() if device.type == "npu" else module.CUDAGraph()
    synchronize(device)
    with module.stream(stream := module.Stream()):  # libraries set up their workspaces for each stream
        for _ in range(_WARM_UP_CALLS):
            call()
    synchronize(device)
    with module.graph(graph, stream=stream):
        out = call()

    def replay() -> Tensor:
        graph.replay()
        return out

    return replay


def _timed(workload: Workload, device: torch.device) -> tuple[float, float]:
    """The seconds until the call returns, and until the device has finished it."""
    synchronize(device)
    start = time.perf_counter()
    workload()
    returned = time.perf_counter()
    synchronize(device)
    return returned - start, time.perf_counter() - start


def _kernel_seconds(workload: Workload) -> float:
    """Zero where the profiler may not watch the device."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        workload()
        torch.cuda.synchronize()
    return sum(e.time_range.elapsed_us() for e in trace.events() if e.device_type == DeviceType.CUDA) / 1e6


def _error(error: float) -> str:
    return f"{error:.0e}" if error else "0"
