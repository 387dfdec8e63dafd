"""Running rivals in turn in the same processes, so that a drift in the machine's speed meets them all."""

import copy
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

import surgery
from surgery._device import peak_memory, reset_peak_memory, synchronize, use_full_precision
from surgery.comm.collectives import all_gather, broadcast
from surgery.comm.group import Group
from surgery.launch.pool import RankPool


@dataclass(frozen=True)
class Options:
    device: str
    dtype: torch.dtype
    ranks: int
    repeats: int


@dataclass(frozen=True)
class Rival:
    """``prepare`` changes a copy of the model in place."""

    name: str
    prepare: Callable[[Any], object] = lambda _: None
    #: Whether it runs on the first rank only.
    alone: bool = False
    #: Whether each run is the first call of a new copy.
    fresh: bool = False
    #: A control does other work than the benchmark's, so its output is not compared.
    control: "Call | None" = None
    #: Whether it tunes itself to its input, and so warms up on the real one.
    tunes: bool = False


#: Runs a model on the inputs of a benchmark.
Call = Callable[[Any], Tensor]

UNTOUCHED = Rival("untouched", alone=True)


def with_passes(*passes: str, **options: Any) -> Rival:
    """Each of the passes gets the ``options``."""
    name = ", ".join(["+".join(passes), *(f"{option}={value}" for option, value in options.items())])
    apply = partial(surgery.apply_passes, passes=[(each, options) for each in passes], strict=True)
    return Rival(name, apply, tunes=not {"fast_conv", "vae_fast"}.isdisjoint(passes))


def then(rival: Rival, name: str, step: Callable[[Any], object]) -> Rival:
    """``rival`` with one more step, such as compiling. It warms up on the real input."""
    return Rival(f"{rival.name}, {name}", lambda model: (rival.prepare(model), step(model)), tunes=True)


def run(function: Callable[..., Any], options: Options, *args: Any, ranks: int | None = None) -> Any:
    """What ``function(options, *args)`` returns on the first of some new one-thread ranks."""
    with RankPool(ranks or options.ranks, device=options.device, timeout=3600) as pool:
        return pool.run(_on_rank, function, options, *args)[0]


def run_for_memory(function: Callable[..., Any], options: Options, *args: Any, ranks: int) -> Any:
    """As ``run``, with glibc returning freed tensors at once, so that resident bytes are live bytes."""
    with patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"):
        return run(function, options, *args, ranks=ranks)


def _on_rank(function: Callable[..., Any], options: Options, *args: Any) -> Any:
    use_full_precision()
    torch.manual_seed(0)
    with torch.no_grad():
        return function(options, *args)


def placed(value: Any, options: Options) -> Any:
    kind = Tensor if isinstance(value, Tensor) else nn.Module  # diffusers' own `to` warns
    return kind.to(value, surgery.init(device=options.device), options.dtype)


def prepared(model: nn.Module, rival: Rival) -> nn.Module | None:
    """The rival's model, on the same weights, if this rank takes part."""
    if rival.alone and Group.world().rank:
        return None
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    rival.prepare(twin)
    return twin


def largest(value: float) -> float:
    """Over the ranks, which it also makes wait for each other."""
    return all_gather(torch.tensor(float(value)), Group.world()).max().item()


def race(
    model: nn.Module,
    call: Call,
    rivals: Sequence[Rival],
    repeats: int,
    warm_up: Call,
    expected: Tensor | None = None,
) -> dict[str, list[float]]:
    """Each rival's seconds on its slowest rank. Each output must be ``expected``, or else the first one."""
    device = next(model.parameters()).device
    twins = {rival: prepared(model, rival) for rival in rivals}
    for rival, twin in twins.items():
        if twin is not None and not rival.fresh:
            (call if rival.tunes else warm_up)(twin)
    times: dict[str, list[float]] = {rival.name: [] for rival in rivals}
    for repeat in range(repeats):
        for rival in reversed(rivals) if repeat % 2 else rivals:
            twin = prepared(model, rival) if rival.fresh else twins[rival]
            synchronize(device)
            largest(0)
            start = time.perf_counter()
            out = None if twin is None else (rival.control or call)(twin)
            synchronize(device)
            seconds = largest(time.perf_counter() - start)
            expected = _from_first_rank(out, model) if expected is None else expected
            error = largest(0 if out is None or rival.control else distance(out, expected))
            if error > max(1e-4, 8 * torch.finfo(expected.dtype).eps):
                raise AssertionError(f"{rival.name} gives a wrong result: its relative error is {error:.1e}")
            times[rival.name].append(seconds)
    return times


def peaks(model: nn.Module, call: Call, warm_up: Call, rivals: Sequence[Rival]) -> dict[str, float]:
    """Each rival's peak bytes above the loaded model, on its worst rank."""
    device, found = next(model.parameters()).device, {}
    for rival in rivals:
        used = 0
        if (twin := prepared(model, rival)) is not None:
            (call if rival.tunes else warm_up)(twin)  # so that code that loads on first use does not count
            before = reset_peak_memory(device)
            call(twin)
            used = peak_memory(device) - before
        found[rival.name] = largest(used)
    return found


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """The median over the rounds, within each of which the two ran close in time."""
    return statistics.median(a / b for a, b in zip(numerators, denominators))


def show_times(title: str, times: dict[str, list[float]]) -> None:
    print(f"\n{title}")
    for name, seconds in times.items():
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"  {name:52}{statistics.median(seconds):7.2f} s   ({spread}, {len(seconds)} runs)")


def show_target(what: str, value: float, *, least: float | None = None, most: float | None = None) -> None:
    met = (least is None or value >= least) and (most is None or value <= most)
    target = f"at least {least}" if most is None else f"at most {most}"
    print(f"  {what:52}{value:7.2f}     ({target}: {'met' if met else 'MISSED'})", flush=True)


def _from_first_rank(out: Tensor | None, model: nn.Module) -> Tensor:
    shapes = [None if out is None else out.shape]
    torch.distributed.broadcast_object_list(shapes, 0)
    blank = next(model.parameters()).new_empty(shapes[0])
    return broadcast(blank if out is None else out, 0, Group.world())


def distance(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).float().norm() / expected.float().norm()).nan_to_num(float("inf")).item()
