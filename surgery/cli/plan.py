"""Count what each rank would compute, hold and send, and rank the meshes. It needs no weights or ranks."""

import json
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import redirect_stdout
from dataclasses import fields
from functools import partial
from typing import Literal, get_args

import torch
from torch import nn

from surgery.analysis.planning import Hardware, plan
from surgery.analysis.planning.simulate import SimulationError
from surgery.cli import loading, syntax
from surgery.demo import InputError
from surgery.pipeline.call import PipelineSchedule

_NUMBER = r"(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)"
# In transformers, in its earlier releases, and in diffusers.
_CHECKPOINTING = (
    "activation_checkpointing_enable",
    "gradient_checkpointing_enable",
    "enable_gradient_checkpointing",
)
_PREFIXES = "kmgtp"
_TIME_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ns": 1e-9}


def add_arguments(parser: ArgumentParser) -> None:
    loading.add_arguments(parser)
    add = parser.add_argument
    add("-n", "--world-size", "--ranks", type=_numbers, nargs="+", help="the number of ranks, or several")
    add("--simulate", type=_sample, metavar="RANKS", help="which ranks, such as 0,1,-1 or all")
    add("--autocast", type=syntax.dtype, metavar="DTYPE", help="compute in this type, such as bfloat16")
    add = parser.add_argument_group("training").add_argument
    add("--train", nargs="?", const=True, default=False, metavar="OPTIMIZER", help="a step (default: AdamW)")
    add("--checkpointing", action="store_true", help="turn on the model's own activation checkpointing")
    add("--schedule", choices=get_args(PipelineSchedule), help="take the step with pipeline_step")
    add = parser.add_argument_group("hardware", "give the first three to rank the meshes").add_argument
    add("--memory", type=partial(_amount, "B", "80GB"), help="of one device, such as 80GB")
    add("--speed", type=partial(_amount, "FLOP", "400TFLOPS"), help="of one device, such as 400TFLOPS")
    add("--bandwidth", type=partial(_amount, "B", "50GB/s"), help="of its link, such as 50GB/s or 400Gbit/s")
    add("--latency", type=_duration, help="of a message (default: 5us)")
    add("--call-time", type=_duration, help="of the host, for one torch call (default: 15us)")
    add("--collective-time", type=_duration, help="of the host, to start a collective (default: 50us)")
    add(
        "--communicator-memory",
        type=partial(_amount, "B", "400MB"),
        help="of a process group (default: 400MB)",
    )


def run(options: Namespace) -> bool:
    """False if hardware is given and nothing fits on it."""
    if options.world_size is None and options.mesh is None:
        raise InputError("give --world-size, such as 64, or --mesh")
    hardware = _hardware(options)
    if not options.train and (options.checkpointing or options.schedule):
        raise InputError("--checkpointing and --schedule are for a training step: give --train too")
    if options.autocast not in (None, torch.bfloat16, torch.float16):
        raise InputError(f"--autocast takes bfloat16 or float16, not {options.autocast}")
    workload = loading.load(options, weights=False)
    autocast = torch.autocast("cpu", options.autocast, enabled=options.autocast is not None)
    try:
        with loading.blaming_the_input(), redirect_stdout(sys.stderr), autocast:
            if options.checkpointing:
                _enable_checkpointing(workload.model)
            forecast = plan(
                workload.model,
                workload.passes,
                workload.call.args,
                options.world_size and [size for sizes in options.world_size for size in sizes],
                kwargs=workload.call.kwargs,
                method=workload.call.method,
                mesh=options.mesh,
                hardware=hardware,
                ranks=options.simulate,
                train=options.train,
                schedule=options.schedule,
            )
    except SimulationError as error:
        raise InputError(str(error)) from error
    ok = hardware is None or forecast.best is not None
    print(json.dumps({"ok": ok, **forecast.to_dict()}, indent=2) if options.json else forecast)
    return ok


def _enable_checkpointing(model: nn.Module) -> None:
    for name in _CHECKPOINTING:
        if enable := getattr(model, name, None):
            enable()
            return
    raise InputError(f"--checkpointing needs a model that has {' or '.join(_CHECKPOINTING)}")


def _hardware(options: Namespace) -> Hardware | None:
    names = "memory", "speed", "bandwidth"
    given = {f.name: value for f in fields(Hardware) if (value := getattr(options, f.name)) is not None}
    if not given:
        return None
    if missing := [f"--{name}" for name in names if name not in given]:
        raise InputError(f"the hardware also needs {' and '.join(missing)}")
    with loading.blaming_the_input():
        return Hardware(**given)


def _numbers(text: str) -> list[int]:
    items = text.strip().strip("[](),").split(",")
    if not all(re.fullmatch(r"\s*(0|-?[1-9]\d*)\s*", item) for item in items):
        raise ArgumentTypeError(f"expected whole numbers, such as 64 or 8,64,512, not {text!r}")
    return list(map(int, items))


def _sample(text: str) -> list[int] | Literal["all"]:
    return "all" if text.strip().lower() == "all" else _numbers(text)


def _amount(unit: str, example: str, text: str) -> float:
    """``80e9``, ``80GB``, ``80 GiB``, ``400Gbit/s`` or ``400 TFLOP/s``."""
    units = "b|bytes?|bits?" if unit == "B" else "flop"
    found = re.fullmatch(rf"{_NUMBER}\s*(?:([{_PREFIXES}])(i?))?({units})?(?:/s|ps|s)?", text.strip(), re.I)
    if not found:
        raise ArgumentTypeError(f"expected an amount such as {example}, not {text!r}")
    number, prefix, binary, name = found.groups("")
    if name == "b":
        raise ArgumentTypeError(f"{text!r} may mean bits or bytes: write B or bit, as in {example}")
    scale = (1024 if binary else 1000) ** (_PREFIXES.index(prefix.lower()) + 1) if prefix else 1
    return float(number) * scale / (8 if name.lower().startswith("bit") else 1)


def _duration(text: str) -> float:
    if not (found := re.fullmatch(rf"{_NUMBER}\s*({'|'.join(_TIME_UNITS)})?", text.strip().lower())):
        raise ArgumentTypeError(f"expected a time such as 5us, not {text!r}")
    return float(found[1]) * _TIME_UNITS[found[2] or "s"]
